"""A result is the caller's until its last view is dropped, and not a moment longer."""

import sys
import threading
import weakref

import numpy as np
import pytest

import tilewire as tw
from jobs import run_ranks
from reference import Round, as_numpy, assert_same_bits, convert, make_layer


@pytest.mark.ranks(3)
def test_held_results_outlast_later_rounds_and_close(comm, kind):
    ep = make_layer(comm)
    held = []
    for seed in range(50):
        d, out = Round(ep, seed).play(kind)
        for result in (d.rows, d.counts, out):
            view = result[1::2] if seed % 2 else result
            held.append((view, as_numpy(view, kind).copy()))
    later = [Round(ep, seed).own.arguments(kind) for seed in range(50, 55)]
    for index in range(500):
        d = ep.dispatch(*later[index % len(later)])
        ep.combine(d.rows, d)
    comm.close()
    del ep, d
    for view, expected in held:
        assert_same_bits(as_numpy(view, kind), expected)


def test_running_out_of_room_fails_everywhere_and_spares_held_results(monkeypatch):
    monkeypatch.setenv("TILEWIRE_MEMORY_LIMIT", "16M")

    def body(comm):
        r = Round(make_layer(comm, hidden=4096))
        held = []

        def hoard():
            for _ in range(200):
                rows = r.dispatch().rows
                held.extend([rows] if comm.rank == 1 else [])

        with pytest.raises(tw.OutOfMemory, match="rank 1"):
            hoard()
        while held:
            assert_same_bits(held.pop(), r.rows)
        r.play()

    run_ranks(3, body)


def settled_bytes(r):
    """The memory in use once a round's staging exists and its results are gone."""
    for _ in range(4):
        r.play()
    return r.ep.comm.used_bytes


@pytest.mark.ranks(1)
def test_counts_hold_no_shared_memory(comm, kind):
    r = Round(make_layer(comm))
    before = settled_bytes(r)
    counts = r.dispatch(kind).counts
    assert comm.used_bytes == before
    assert_same_bits(as_numpy(counts, kind), r.counts)


@pytest.mark.ranks(2)
def test_taken_rows_can_be_freed_before_combine(comm, kind):
    r = Round(make_layer(comm))
    d = r.dispatch(kind)
    rows = d.take_rows()
    holding = comm.used_bytes
    assert_same_bits(as_numpy(rows, kind), r.rows)
    del rows
    assert comm.used_bytes <= holding - r.rows.nbytes
    with pytest.raises(tw.InvalidArgument, match="take_rows"):
        _ = d.rows
    r.check_out(r.ep.combine(r.y, d))


@pytest.mark.ranks(1)
def test_any_thread_may_drop_a_result(comm, kind):
    r = Round(make_layer(comm))
    before = settled_bytes(r)
    results = [r.play(kind) for _ in range(20)]
    assert comm.used_bytes > before
    thread = threading.Thread(target=results.clear)
    thread.start()
    r.play(kind)
    thread.join()
    assert comm.used_bytes == before


@pytest.mark.ranks(2)
def test_steady_rounds_neither_allocate_nor_leak(comm, kind):
    r = Round(make_layer(comm))
    arguments = [*r.own.arguments(kind), convert(r.y, kind)]

    def rounds():
        for _ in range(500):
            r.ep.combine(arguments[3], r.ep.dispatch(*arguments[:3]))
            with pytest.raises(tw.InvalidArgument):
                r.ep.dispatch(arguments[0], None)
        counts = [sys.getrefcount(held) for held in (*arguments, comm, r.ep, r.own.x.dtype)]
        return counts, comm.grow_count, comm.used_bytes

    assert rounds() == rounds()


@pytest.mark.ranks(1)
def test_empty_gives_aligned_memory_of_any_shape_and_type(comm):
    for shape, dtype in [((3, 5), "bfloat16"), (7, np.uint8), ((2, 0, 4), "f8"), ((), "i4,f2")]:
        array, model = comm.empty(shape, dtype), np.zeros(shape, dtype)
        array[...] = model
        assert_same_bits(array, model)
        assert array.flags.c_contiguous
        assert array.ctypes.data % 64 == 0


@pytest.mark.ranks(1)
def test_empty_refuses_with_the_cause(comm):
    for shape, dtype, cause in [
        ((2, -1), "f4", "an extent of shape is -1"),
        ((2.0,), "f4", "must be an integer"),
        ((2**40, 2**40), "f4", "more bytes than 64 bits can count"),
        (4, object, "dtype holds references"),
        (4, str, "has no size"),
    ]:
        with pytest.raises(tw.InvalidArgument, match=f"empty: .*{cause}"):
            comm.empty(shape, dtype)
    with pytest.raises(tw.OutOfMemory):
        comm.empty(2**60, "u1")


@pytest.mark.ranks(1)
def test_trim_gives_back_what_was_freed(comm):
    comm.empty(8 << 20, "u1")
    cached = comm.cached_bytes
    assert cached >= 8 << 20
    comm.trim()
    assert comm.cached_bytes <= cached - (6 << 20)


@pytest.mark.ranks(1)
def test_layers_and_windows_keep_their_communicator_open(comm):
    for make in (make_layer, lambda part: part.window(8)):
        part = comm.split(0)
        user, alive = make(part), weakref.ref(part)
        del part
        alive().barrier()
        del user
        assert alive() is None
