"""Communicators and windows."""

import array
import threading
import time

import numpy as np
import pytest

import tilewire as tw
from jobs import fork, run_ranks
from reference import Round, as_numpy, assert_same_bits, convert, make_layer, play_rounds


def test_barrier_waits_for_the_last_rank():
    def body(comm):
        time.sleep(0.1 * comm.rank)
        arrived = time.monotonic()
        comm.barrier()
        return comm.rank, comm.size, arrived, time.monotonic()

    ranks, sizes, arrived, left = zip(*run_ranks(3, body), strict=True)
    assert (ranks, sizes) == ((0, 1, 2), (3, 3, 3))
    assert max(arrived) < min(left)


@pytest.mark.ranks(8)
def test_split_groups_by_color_and_orders_by_key(comm):
    part = comm.split({6: None, 7: -1}.get(comm.rank, comm.rank % 2), key=-comm.rank)
    if comm.rank >= 6:
        assert part is None
    else:
        assert (part.rank, part.size) == (2 - comm.rank // 2, 3)
        play_rounds(part, seed=comm.rank % 2)
    play_rounds(comm)


@pytest.mark.ranks(1)
def test_a_closed_communicator_says_so(comm):
    r = Round(make_layer(comm))
    d = r.dispatch()
    with comm as entered:
        assert entered is comm
        assert not comm.closed
    comm.close()
    assert repr(comm) == "<tilewire.Communicator rank 0 of 1, closed>"
    for call in (
        comm.barrier,
        comm.check,
        r.dispatch,
        lambda: r.ep.combine(r.y, d),
        lambda: comm.empty(1, "u1"),
        lambda: comm.used_bytes,
        lambda: make_layer(comm),
    ):
        with pytest.raises(tw.InvalidArgument, match="the communicator is closed"):
            call()


def test_abort_from_another_thread_ends_the_call_on_every_rank():
    aborted = fork.Event()

    def body(comm):
        comm.check()
        comm.barrier()
        if comm.rank == 0:
            threading.Timer(0.1, lambda: (comm.abort(), aborted.set())).start()
        if comm.rank == 2:
            aborted.wait()
        for call in (comm.barrier, comm.check):
            with pytest.raises(tw.Aborted):
                call()

    run_ranks(3, body)


@pytest.mark.ranks(2)
def test_close_from_another_thread_ends_the_call(comm):
    if comm.rank == 0:
        threading.Timer(0.2, comm.close).start()
        with pytest.raises(tw.Aborted):
            comm.barrier()


@pytest.mark.ranks(1, 3)
def test_a_signal_carries_the_put_before_it(comm, kind):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size

    def block(rank):
        return np.random.default_rng(rank).standard_normal((300, 200)).astype("bfloat16")

    size = block(0).nbytes
    with comm.window(8 + size, signals=2) as window:
        assert (window.nbytes, window.signals) == (8 + size, 2)
        assert_same_bits(window.local, np.zeros(8 + size, np.uint8))
        comm.barrier()
        window.put_signal(right, 8, convert(block(comm.rank), kind), signal=1)
        assert window.wait(left, 1, signal=1) == 1
        assert window.local.tobytes() == bytes(8) + block(left).tobytes()
        out = convert(np.zeros_like(block(0)), kind)
        assert window.get(right, 8, out) is out
        assert_same_bits(as_numpy(out, kind), block(comm.rank))


@pytest.mark.ranks(3)
def test_wait_for_no_one_peer_counts_them_all(comm):
    window = comm.window(12)
    window.put(
        0, 4 * comm.rank, [b"zero", bytearray(b"one."), array.array("B", b"two.")][comm.rank]
    )
    window.signal(0)
    if comm.rank == 0:
        assert window.wait(None, 3) == 3
        assert window.local.tobytes() == b"zeroone.two."


@pytest.mark.ranks(1)
def test_strided_arrays_travel_in_c_order(comm, kind):
    window = comm.window(48)
    source = np.arange(48, dtype=np.int16).reshape(6, 8)[::2].T
    window.put(0, 0, convert(source, kind))
    assert window.local.tobytes() == source.tobytes()
    target = np.zeros((8, 6), np.int16)
    window.get(0, 0, convert(target[:, ::2], kind))
    assert_same_bits(target[:, ::2], source)
    assert not target[:, 1::2].any()


@pytest.mark.ranks(2)
def test_a_bad_one_sided_call_fails_on_its_own_rank_only(comm):
    window = comm.window(8)
    broadcast = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (8,), (0,))
    cases = [
        (lambda: window.put(1, 1, bytes(8)), "put"),
        (lambda: window.put(2, 0, bytes(8)), "put"),
        (lambda: window.put(1, -1, b"x"), "put: offset is -1"),
        (lambda: window.put(1, 0, "text"), "put: source must be an array"),
        (lambda: window.get(1, 0, bytes(8)), "get: out is read-only"),
        (lambda: window.get(1, 0, np.array([None])), "get: out holds references"),
        (lambda: window.get(1, 0, broadcast), "get: out is broadcast along axis 0"),
        (lambda: window.put_signal(1, 0, b"x", signal=1), "signal"),
        (lambda: window.signal(1.0), "signal: peer must be an integer"),
        (lambda: window.wait(-1, 0), "wait: peer is -1"),
        (lambda: window.wait(1, 1, timeout=0), "wait: timeout is 0"),
    ]
    for call, cause in cases if comm.rank == 0 else []:
        with pytest.raises(tw.InvalidArgument, match=cause):
            call()
    with pytest.raises(tw.Timeout):
        window.wait(1 - comm.rank, 1, timeout=0.01)
    play_rounds(comm)
    assert not window.local.any()


@pytest.mark.ranks(1)
def test_local_memory_outlives_its_window(comm):
    with comm.window(4096) as window:
        local = window.local
        local[:] = 9
    with pytest.raises(tw.InvalidArgument, match="put: the window is closed"):
        window.put(0, 0, b"x")
    comm.window(4096).local[:] = 1
    comm.close()
    assert (local == 9).all()
