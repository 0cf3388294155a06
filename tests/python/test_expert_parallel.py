"""Dispatch and combine give what the reference gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tilewire as tw
from jobs import run_ranks
from reference import DTYPES, Round, as_numpy, assert_same_bits, convert, make_layer


@pytest.mark.ranks(1, 2, 3, 8)
@pytest.mark.parametrize("dtype", DTYPES)
def test_round_matches_reference_wherever_the_answers_lie(comm, dtype, kind):
    ep = make_layer(comm, dtype=dtype, hidden=130, top_k=3)
    Round(ep, seed=0).play(kind)
    Round(ep, seed=1).play(kind, in_place=True)
    third = Round(ep, seed=2)
    d = third.dispatch(kind)
    y = comm.empty(d.rows.shape, d.rows.dtype)
    as_numpy(y, kind)[...] = third.y
    third.check_out(ep.combine(y, d), kind)


@pytest.mark.parametrize("seed", range(3))
def test_round_matches_reference_on_the_simulator(seed, monkeypatch):
    monkeypatch.setenv("TILEWIRE_DEVICE", "sim")
    monkeypatch.setenv("TILEWIRE_SIM_SEED", str(seed))

    def play(comm):
        ep = make_layer(comm, hidden=130, top_k=3)
        Round(ep, seed=0).play("numpy")
        Round(ep, seed=1).play("numpy", in_place=True)
        assert comm.device == "sim"
        comm.close()  # Or the others would wait for this rank to take its turn.

    run_ranks(3, play)


@st.composite
def layers(draw):
    size = draw(st.sampled_from([1, 2, 3, 8]))
    experts = draw(st.integers(1, 20))
    top_k = draw(st.integers(1, 5))
    options = {
        "num_experts": experts,
        "top_k": top_k,
        "hidden": draw(st.sampled_from([1, 7, 64, 130])),
        "dtype": draw(st.sampled_from(DTYPES)),
        "invariant": draw(st.booleans()),
        "placement": draw(st.none() | arrays(int, experts, elements=st.integers(0, size - 1))),
    }
    ids = arrays(
        st.sampled_from([np.int32, np.int64]),
        st.tuples(st.integers(0, 12), st.just(top_k)),
        elements=st.integers(-1, experts - 1),
    )
    return options, [draw(ids) for _ in range(size)]


@settings(max_examples=40)
@given(layers())
def test_any_routing_matches_reference(layer):
    options, routes = layer

    def body(comm):
        ep = make_layer(comm, **options)
        Round(ep, routes=routes).play()
        Round(ep, seed=1, routes=routes[::-1]).play(in_place=True)

    run_ranks(len(routes), body)


@pytest.mark.ranks(3)
def test_empty_batches_keep_shape_type_and_kind(comm, kind):
    ep = make_layer(comm, num_experts=2)  # Rank 2 has no expert either.
    for tokens in [(9, 0, 5), (0, 0, 0), (0, 4, 0)]:
        Round(ep, tokens=tokens).play(kind)
        Round(ep, tokens=tokens).play(kind, in_place=True)


@pytest.mark.ranks(3)
def test_local_experts_are_blocks_unless_placed(comm):
    assert make_layer(comm, num_experts=7).local_experts == [[0, 1, 2], [3, 4], [5, 6]][comm.rank]
    placed = make_layer(comm, num_experts=4, placement=(2, 0, 2, 0))
    assert placed.local_experts == [[1, 3], [], [0, 2]][comm.rank]


@pytest.mark.ranks(2)
def test_placement_may_be_a_tensor(comm, torch):
    ranks = torch.tensor([1, 0, 0, 1])
    for placement in (ranks, ranks.to(torch.uint8), ranks.repeat_interleave(2)[::2]):
        placed = make_layer(comm, num_experts=4, placement=placement)
        assert placed.local_experts == [[1, 2], [0, 3]][comm.rank]
    freed = ranks.repeat(2)[4:]
    freed.untyped_storage().resize_(0)
    for placement, cause in [
        (ranks.float(), "must be an integer, not float"),
        (ranks[:, None], "must be an integer, not list"),
        (ranks[0], "must be a sequence"),
        (freed, "has a shape but no memory"),
    ]:
        with pytest.raises(tw.InvalidArgument, match=f"placement {cause}"):
            make_layer(comm, num_experts=4, placement=placement)


@pytest.mark.ranks(3)
def test_weights_come_from_combine_then_dispatch_then_are_ones(comm, kind):
    r = Round(make_layer(comm))
    x, ids, weights = r.own.arguments(kind)
    y = convert(r.y, kind)
    unweighted = r.ep.dispatch(x, ids)
    r.check_out(r.ep.combine(y, unweighted), kind, weights=np.ones(r.own.ids.shape))
    r.check_out(r.ep.combine(y, unweighted, weights=weights), kind)
    r.check_out(r.ep.combine(y, r.dispatch(kind), weights * 3), kind, weights=r.own.weights * 3)


@pytest.mark.ranks(2)
def test_weights_may_have_any_float_type(comm, kind):
    r = Round(make_layer(comm, dtype="float32"))
    for dtype in [*DTYPES, "float64"]:
        r.own.weights = r.own.weights.astype(dtype)
        r.play(kind)


@pytest.mark.ranks(2)
def test_combine_fills_and_returns_the_callers_out(comm, kind):
    r = Round(make_layer(comm))
    out = convert(np.full_like(r.own.x, np.nan), kind)
    assert r.ep.combine(r.y, r.dispatch(), out=out) is out
    r.check_out(out, kind)


@pytest.mark.ranks(3)
def test_open_dispatches_combine_in_any_order_after_their_inputs_change(comm):
    ep = make_layer(comm)
    opened = []
    for seed in range(4):
        inputs = Round(ep, seed).own.arguments()
        opened.append(ep.dispatch(*inputs))
        for array in [*inputs, opened[-1].counts]:
            array[...] = 7
    for seed in [2, 0, 3, 1, 2]:
        r = Round(ep, seed)
        r.check_out(ep.combine(r.y, opened[seed]))


def test_invariant_bits_do_not_depend_on_the_rank_count():
    def body(comm):
        ep = make_layer(comm, top_k=6, invariant=True)
        return Round(ep).play()[1]

    alone = run_ranks(1, body)[0]
    for size in (2, 3):
        assert_same_bits(run_ranks(size, body)[0], alone)


@pytest.mark.ranks(1)
def test_dtype_may_be_a_name_or_a_type_of_either_library(comm, torch):
    for name in DTYPES:
        for dtype in (name, np.dtype(name), np.dtype(name).type, getattr(torch, name)):
            assert make_layer(comm, dtype=dtype).dtype == name


@pytest.mark.ranks(1)
def test_a_bad_layer_is_refused_with_the_cause(comm):
    for options, cause in [
        ({"num_experts": 0}, "num_experts"),
        ({"hidden": 2.5}, "hidden must be an integer, not float"),
        ({"top_k": 2**70}, "top_k is 1180591620717411303424, but must be at most"),
        ({"dtype": "float17"}, "dtype is 'float17', which names no type"),
        ({"dtype": None}, "dtype is None"),
        ({"dtype": "int8"}, "dtype is int8"),
        ({"dtype": "float64"}, "float64"),
        ({"dtype": ">f4"}, "byte-swapped"),
        ({"wire": "int4"}, "wire is 'int4', but must be 'native', 'int8' or 'fp8'"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"placement": [0]}, "placement has 1 ranks, but num_experts is 12"),
        ({"placement": [1] * 12}, "placement"),
        ({"placement": dict.fromkeys(range(12), 0)}, "placement must be a sequence"),
    ]:
        with pytest.raises(tw.InvalidArgument, match=cause):
            make_layer(comm, **options)
    with pytest.raises(tw.InvalidArgument, match="comm must be a Communicator, not NoneType"):
        make_layer(None)
