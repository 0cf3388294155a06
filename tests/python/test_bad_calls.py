"""One rank's bad call fails on every rank, and the communicator stays usable."""

import pickle

import numpy as np
import pytest

import tilewire as tw
from jobs import run_ranks
from reference import Round, make_layer, play_rounds


def expect_on_all_ranks(r, good, cases):
    """Each rank in turn makes a bad call from `cases`, while the others make the `good` one."""
    comm = r.ep.comm
    for index, (bad, cause) in enumerate(cases):
        culprit = index % comm.size
        with pytest.raises(tw.InvalidArgument, match=f"rank {culprit}.*{cause}"):
            (bad if comm.rank == culprit else good)()
        r.play()


class Unreadable:
    def __init__(self, error):
        self.error = error

    def __dlpack__(self, **_):
        raise self.error


@pytest.mark.ranks(1, 3)
def test_a_bad_dispatch_fails_everywhere(comm):
    r = Round(make_layer(comm))
    x, ids, weights = r.own.arguments()
    dispatch = r.ep.dispatch
    cases = [
        (lambda: dispatch(x, np.full_like(ids, 12)), "expert 12"),
        (lambda: dispatch(x, np.full_like(ids, -2)), "expert -2"),
        (lambda: dispatch(x, ids, weights[:, :1]), "weights"),
        (lambda: dispatch(x, weights), "expert_ids"),
        (lambda: dispatch(x.astype("float16"), ids), "float16"),
        (lambda: dispatch(x, ids.tolist()), "expert_ids must be an array .* not list"),
        (lambda: dispatch(None, ids), "x must be an array .* not NoneType"),
        (lambda: dispatch(x, ids, "heavy"), "weights must be an array .* not str"),
        (lambda: dispatch(x[0], ids), r"x must have 2 dimensions, but its shape is \[256\]"),
        (lambda: dispatch(x, ids.astype("int16")), "expert_ids has type int16"),
        (lambda: dispatch(Unreadable(OSError("gone \udcff")), ids), "OSError: gone"),
        (lambda: dispatch(Unreadable(OSError("é" * 5000)), ids), "OSError: é"),
        (lambda: dispatch(x), r"must match \(x, expert_ids, weights=None\), but are \(numpy"),
        (lambda: dispatch(x, ids, weight=weights), "weight=numpy.ndarray"),
        (lambda: dispatch(x, ids, weights, None), "must match"),
        (lambda: dispatch(x, ids, x=x), "must match"),
    ]
    expect_on_all_ranks(r, lambda: dispatch(x, ids, weights), cases)


@pytest.mark.ranks(1, 3)
def test_a_bad_combine_fails_everywhere(comm):
    r = Round(make_layer(comm))
    d = r.dispatch()
    foreign = Round(make_layer(comm.split(0))).dispatch()
    combine = r.ep.combine
    cases = [
        (lambda: combine(r.y[1:], d), "y"),
        (lambda: combine(r.y, foreign), "another layer"),
        (lambda: combine(r.y, None), "d must be what dispatch or plan returned, not NoneType"),
        (lambda: combine(d, r.y), "d must be what dispatch or plan returned, not numpy"),
        (lambda: combine(r.y, d, out=r.own.x[1:].copy()), "out"),
        (lambda: combine(r.y, d, out=[]), "out must be an array"),
        (lambda: combine(d.rows, d, out=d.rows[: len(r.own.x)]), "out"),
        (lambda: combine(r.y, d, weights=r.own.ids), "weights"),
        (lambda: combine(r.y), "must match"),
    ]
    expect_on_all_ranks(r, lambda: combine(r.y, d), cases)
    r.check_out(combine(y=r.y, d=d, weights=None, out=None))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("exchange_table", [True, False])
@pytest.mark.parametrize("offset", [0, 1, 1 << 20])
def test_a_tensor_whose_storage_was_freed_fails_everywhere(comm, torch, offset, exchange_table):
    if not exchange_table and hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        del torch.Tensor.__dlpack_c_exchange_api__

    def freed(like):
        view = torch.empty(offset + like.size)[offset:].view(like.shape)
        view.untyped_storage().resize_(0)
        return view

    r = Round(make_layer(comm, dtype="float32"))
    x, ids, weights = r.own.arguments()
    d = r.dispatch()
    dispatches = [
        (lambda: r.ep.dispatch(freed(x), ids), "x has a shape but no memory"),
        (lambda: r.ep.dispatch(x, ids, freed(weights)), "weights has a shape but no memory"),
    ]
    expect_on_all_ranks(r, r.dispatch, dispatches)
    combines = [
        (lambda: r.ep.combine(freed(r.y), d), "y has a shape but no memory"),
        (lambda: r.ep.combine(r.y, d, out=freed(x)), "out has a shape but no memory"),
    ]
    expect_on_all_ranks(r, lambda: r.ep.combine(r.y, d), combines)
    assert len(r.ep.dispatch(freed(x[:0]), ids[:0]).rows) == 0


@pytest.mark.ranks(3)
def test_a_bad_barrier_split_or_window_fails_everywhere(comm):
    r = Round(make_layer(comm))
    expect_on_all_ranks(r, comm.barrier, [(lambda: comm.barrier(timeout=1), "timeout=int")])
    splits = [
        (lambda: comm.split("red"), "color must be an integer, not str"),
        (lambda: comm.split(0, 2**31), "key is 2147483648, but must be at most"),
        (comm.split, "must match"),
    ]
    expect_on_all_ranks(r, lambda: comm.split(0), splits)
    windows = [
        (lambda: comm.window(-1), "nbytes is -1, but must be at least 0"),
        (lambda: comm.window(64.0), "nbytes must be an integer, not float"),
        (lambda: comm.window(64, signals=0), "signals"),
        (lambda: comm.window(size=64), "must match"),
    ]
    expect_on_all_ranks(r, lambda: comm.window(64), windows)


@pytest.mark.ranks(3)
def test_combining_different_dispatches_is_a_mismatch(comm):
    r = Round(make_layer(comm))
    first, second = r.dispatch(), r.dispatch()
    with pytest.raises(tw.Mismatch):
        r.ep.combine(r.y, second if comm.rank == 1 else first)
    r.check_out(r.ep.combine(r.y, second))


@pytest.mark.ranks(3)
def test_different_calls_or_layers_are_a_mismatch(comm):
    r = Round(make_layer(comm))
    with pytest.raises(tw.Mismatch, match="barrier"):
        (comm.barrier if comm.rank == 2 else r.dispatch)()
    with pytest.raises(tw.Mismatch):
        Round(make_layer(comm, hidden=128 if comm.rank == 0 else 256)).dispatch()
    r.play()


def test_no_room_for_out_on_one_rank_fails_everywhere(monkeypatch):
    monkeypatch.setenv("TILEWIRE_MEMORY_LIMIT", "32M")

    def body(comm):
        # Rank 1 has a large batch that goes nowhere, so only its `out` is large.
        ep = make_layer(comm, hidden=8192, dtype="float32")
        tokens = 2048 if comm.rank == 1 else 1
        d = ep.dispatch(np.zeros((tokens, 8192), "float32"), np.full((tokens, 2), -1))
        with pytest.raises(tw.OutOfMemory, match=r"combine: .*rank 1"):
            ep.combine(d.rows, d)
        assert not ep.combine(d.rows, d, out=np.ones((tokens, 8192), "float32")).any()
        play_rounds(comm)

    run_ranks(3, body)


@pytest.mark.ranks(2)
def test_an_interrupt_while_reading_arguments_aborts_the_peers(comm):
    r = Round(make_layer(comm))
    x = Unreadable(KeyboardInterrupt()) if comm.rank == 0 else r.own.x
    with pytest.raises(KeyboardInterrupt if comm.rank == 0 else tw.Aborted):
        r.ep.dispatch(x, r.own.ids)


def test_exceptions_have_their_standard_bases():
    assert issubclass(tw.InvalidArgument, ValueError)
    assert issubclass(tw.OutOfMemory, MemoryError)


@pytest.mark.parametrize(
    "name",
    ["Error", "InvalidArgument", "Mismatch", "OutOfMemory", "Timeout", "Aborted", "PeerLost"],
)
def test_exceptions_survive_pickling(name):
    error = tw.PeerLost("why", 5) if name == "PeerLost" else getattr(tw, name)("why")
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, tw.Error)
    assert (type(copy), str(copy), vars(copy)) == (type(error), "why", vars(error))
