"""Asynchronous copies."""

import array
import gc
import os
import threading
import time
import weakref

import numpy as np
import pytest

import tilewire as tw


@pytest.fixture(params=["thread", "waiter", "none", "sim"])
def engine(request, monkeypatch):
    monkeypatch.setenv("TILEWIRE_THREADS", "2" if request.param == "thread" else "1")
    monkeypatch.setenv("TILEWIRE_COPY_ENGINE", "off" if request.param == "none" else "auto")
    monkeypatch.setenv("TILEWIRE_DEVICE", "sim" if request.param == "sim" else "cpu")
    return request.param


@pytest.fixture
def no_spare_core(monkeypatch):
    """A copy then stays pending until someone looks at it."""
    monkeypatch.setenv("TILEWIRE_THREADS", "1")


def noise(seed, nbytes):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


@pytest.mark.ranks(1)
def test_the_engine_has_a_name_or_a_reason(comm, engine):
    name = "waiter" if engine == "thread" and comm.threads == 1 else engine
    reason = "TILEWIRE_COPY_ENGINE is off" if engine == "none" else ""
    assert comm.start_copy_engine() == (name, reason)


@pytest.mark.ranks(3)
def test_copies_go_to_from_and_between_windows(comm, engine):
    left, right = (comm.rank - 1) % 3, (comm.rank + 1) % 3
    window = comm.window(3000)
    comm.copy(window.at(right, 1), noise(comm.rank, 999)).wait()
    comm.barrier()
    got = np.zeros(999, np.uint8)
    pairs = [(window.at(left, 2000), window.at(right, 1, 999)), (got, window.at(left, 2000))]
    event = comm.copy_batch(iter(pairs))
    while not event.test():
        pass
    comm.barrier()
    comm.close()
    np.testing.assert_array_equal(got, noise(comm.rank, 999))
    np.testing.assert_array_equal(window.local[1:1000], noise(left, 999))


@pytest.mark.ranks(1)
def test_any_contiguous_array_is_copied_as_bytes(comm, torch):
    source = noise(1, 24).tobytes()
    tensor, matrix, buffer = (
        torch.zeros(2, 3),
        np.zeros((3, 4), np.int16),
        array.array("q", [0] * 3),
    )
    comm.copy_batch(
        [(tensor, source), (matrix, tensor), (buffer, matrix), (bytearray(), b"")]
    ).wait()
    assert buffer.tobytes() == source
    comm.copy_batch([]).wait()


@pytest.mark.parametrize("end", ["wait", "stop", "close", "drop"])
@pytest.mark.ranks(1)
def test_dropped_arrays_live_until_their_copies_end(comm, engine, end):
    comm = comm.split(0)
    count = 10_000
    target = np.zeros((count, 8), np.int64)
    sources = []
    for i in range(count):
        source = np.full(8, i)  # Takes the memory of one that was let go too soon.
        sources.append(weakref.ref(source))
        event = comm.copy(target[i], source)
    del source
    if end == "wait":
        event.wait()
    elif end == "stop":
        comm.stop_copy_engine()
    elif end == "close":
        comm.close()
        assert event.test()
    else:
        del comm, event
    assert (target == np.arange(count)[:, None]).all()
    assert not any(source() is not None for source in sources)


@pytest.mark.ranks(1)
def test_a_wait_that_times_out_keeps_the_copy_and_its_memory(comm, no_spare_core):
    source = np.ones(1 << 26, np.uint8)
    target = np.empty_like(source)
    event = comm.copy(target, source)
    kept = weakref.ref(source)
    del source
    gc.collect()
    with pytest.raises(tw.Timeout, match="still in flight"):
        event.wait(0.001)
    assert kept() is not None
    comm.barrier()
    event.wait()
    assert kept() is None
    assert target.all()


@pytest.mark.ranks(1)
def test_other_threads_run_during_a_wait(comm, no_spare_core):
    source = np.ones(1 << 26, np.uint8)
    target = np.zeros(source.shape, np.uint8)
    waiter = threading.Thread(target=comm.copy(target, source).wait)
    waiter.start()
    midway = False
    while waiter.is_alive():
        midway |= bool(target[0] and not target[-1])
    assert midway


@pytest.mark.ranks(1)
def test_a_pending_bytearray_cannot_be_resized(comm, no_spare_core):
    target = bytearray(4)
    event = comm.copy(target, b"abcd")
    with pytest.raises(BufferError):
        target.clear()
    event.wait()
    target += b"e"
    assert target == b"abcde"


@pytest.mark.ranks(1)
def test_a_wait_frees_its_threads_arrays_while_an_older_copy_is_pending(comm, no_spare_core):
    source = np.ones(1 << 26, np.uint8)
    other = threading.Thread(target=comm.copy, args=(np.empty_like(source), source))
    other.start()
    other.join()
    first, second = bytearray(1), bytearray(1)
    comm.copy(first, b"a")
    comm.copy(second, b"b").wait()
    first += b"c"
    second += b"d"
    assert first + second == b"acbd"


@pytest.mark.parametrize("engine", ["sim"], indirect=True)
@pytest.mark.ranks(2)
def test_a_task_may_use_the_engine_while_another_thread_starts_it(comm, engine):
    first, second = bytearray(1), bytearray(1)

    def task():
        comm.stop_copy_engine()
        comm.copy(second, b"b").defer()

    with tw.Scheduler(comm) as scheduler:
        comm.barrier()
        if comm.rank == 0:
            starter = threading.Thread(target=lambda: comm.copy(first, b"a").wait())
            starter.start()
            time.sleep(0.1)  # Its self-test now waits for rank 1 to come into the library.
            scheduler.wait(scheduler.submit(task))
            starter.join()
            assert first + second == b"ab"
        else:
            time.sleep(0.4)
    comm.barrier()


@pytest.mark.ranks(1)
def test_a_forked_child_leaves_pending_copies_to_its_parent(comm, engine):
    target = np.zeros(100, np.uint8)
    event = comm.copy(target, noise(1, 100))
    if (child := os.fork()) == 0:
        try:
            event.wait()
        except tw.InvalidArgument as error:
            comm.close()
            os._exit("forked" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    event.wait()
    np.testing.assert_array_equal(target, noise(1, 100))


@pytest.mark.ranks(1)
def test_bad_copies_are_refused_with_the_cause(comm):
    window = comm.window(8)
    data = np.ones(8, np.uint8)
    good = (window.at(0), data)
    for pair, message in [
        ((data[:4], b"abc"), "target has 4 bytes, but source has 3"),
        ((window.at(0, 0, 4), data), "target has 4 bytes, but source has 8"),
        ((b"abcd", data[:4]), "target is read-only"),
        ((data[::2], b"abcd"), "target must be C-contiguous"),
        ((data, None), "source must be an array"),
        ((np.empty(1, object), data), "target"),
        ((data[1:], data[:-1]), "overlap"),
        ((window.at(0), window.at(0, 4)), "nbytes"),
        ((window.at(0, 1), data), "do not fit"),
        ((window.at(1), data), "peer is 1"),
    ]:
        with pytest.raises(tw.InvalidArgument, match=f"copy: .*{message}"):
            comm.copy(*pair)
        with pytest.raises(tw.InvalidArgument, match=f"transfer 1: .*{message}"):
            comm.copy_batch([good, pair])
    for pairs, message in [(3, "not iterable"), ([good, data], "transfer 1: .* tuple")]:
        with pytest.raises(tw.InvalidArgument, match=message):
            comm.copy_batch(pairs)
    with pytest.raises(tw.InvalidArgument, match="offset"):
        window.at(0, -1)
    comm.stop_copy_engine()
    assert not window.local.any()
    comm.close()
    with pytest.raises(tw.InvalidArgument, match="closed"):
        comm.copy(*good)
