"""Tasks, their exceptions, and deferring."""

import contextlib
import gc
import os
import signal
import threading
import time
import traceback
import weakref
from pathlib import Path

import numpy as np
import pytest

import tilewire as tw
from jobs import ROOT, launched, run, run_python, start_ranks

any_workers = pytest.mark.parametrize("workers", [1, 2])


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


@any_workers
@pytest.mark.ranks(1)
def test_order_follows_from_views_of_arrays(comm, workers):
    def mix(target, source):
        target[...] = target * 3 + source.sum()

    def view(array, rng):
        start, stop = sorted(rng.integers(0, len(array), 2))
        return array[start:stop][:: rng.choice([1, 2, -1, -3])]

    got, expected = np.arange(64, dtype=np.uint64), np.arange(64, dtype=np.uint64)
    with tw.Scheduler(comm, workers) as scheduler:
        for number in range(500):
            rng = np.random.default_rng(number)
            mix(view(expected, rng), view(expected, rng))
            rng = np.random.default_rng(number)
            target, source = view(got, rng), view(got, rng)
            delay = scheduler.submit(int) if number % 3 == 0 else None
            scheduler.submit(mix, target, source, after=delay, reads=[source], writes=target)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.ranks(1)
def test_a_view_with_negative_strides_covers_its_own_bytes_only(comm, kind):
    array = np.zeros(8)
    tail = array[4:] if kind == "numpy" else pytest.importorskip("torch").from_numpy(array[4:])
    with tw.Scheduler(comm) as scheduler:
        held = scheduler.submit(int, writes=array[3:0:-1], manual=True)
        scheduler.wait(scheduler.submit(int, writes=[array[:1], tail]))
        with pytest.raises(tw.Timeout, match="task 3 has not ended"):
            scheduler.wait(scheduler.submit(int, reads=array[1:2]), timeout=0.02)
        scheduler.complete(held)


@any_workers
@pytest.mark.ranks(1)
def test_an_exception_reaches_the_caller_and_cancels_dependants(comm, workers):
    def load():
        raise KeyError("weights")

    with tw.Scheduler(comm, workers) as scheduler:
        bad = scheduler.submit(load)
        child = scheduler.submit(pytest.fail, after=[bad])
        assert scheduler.wait(scheduler.submit(divmod, 7, 2)) == (3, 1)
        with pytest.raises(KeyError, match="weights") as raised:
            scheduler.wait(bad)
        assert "load" in [frame.name for frame in traceback.extract_tb(raised.tb)]
        with pytest.raises(tw.TaskFailed, match=r"task 1 \(load\) failed: KeyError") as cancelled:
            scheduler.wait(child)
        assert cancelled.value.__cause__ is raised.value
        with pytest.raises(KeyError):
            scheduler.wait()

    with pytest.raises(KeyError), tw.Scheduler(comm, workers) as scheduler:
        scheduler.submit(load)
    assert scheduler.closed


@any_workers
@pytest.mark.ranks(1)
def test_a_manual_task_is_completed_once_from_any_thread(comm, workers):
    scheduler = tw.Scheduler(comm, workers)
    task = scheduler.submit(lambda: 5, manual=True)
    threading.Timer(0.02, scheduler.complete, [task]).start()
    assert scheduler.wait(task) == 5
    with pytest.raises(tw.InvalidArgument, match="already"):
        scheduler.complete(task)
    task = scheduler.submit(int, manual=True)
    scheduler.complete(task, OSError("the disk is full"))
    with pytest.raises(OSError, match="disk"):
        scheduler.wait(task)
    with pytest.raises(tw.Timeout, match=r"task 3 \(late\) .* \(0.02 s\) on completion"):
        scheduler.wait(scheduler.submit(int, manual=True, timeout=0.02, name="late"))


@any_workers
@pytest.mark.ranks(1)
def test_a_callback_is_retired_once_however_it_ends(comm, workers):
    retired = []
    event = threading.Event()
    scheduler = tw.Scheduler(comm, workers)

    def submit(poll, name, timeout=None):
        return scheduler.submit(tw.defer, poll, lambda: retired.append(name), timeout)

    submit(bool, "closed")
    threading.Timer(0.02, event.set).start()
    scheduler.wait(submit(event.is_set, "held"))
    assert event.is_set()
    with pytest.raises(ZeroDivisionError):
        scheduler.wait(submit(lambda: 1 / 0, "raised"))
    with pytest.raises(tw.Timeout, match="on callback"):
        scheduler.wait(submit(bool, "late", 0.01))
    scheduler.close()
    assert retired == ["held", "raised", "late", "closed"]


@any_workers
@pytest.mark.ranks(1)
def test_a_task_keeps_its_objects_exactly_until_it_ends(comm, workers):
    with tw.Scheduler(comm, workers) as scheduler:
        argument, buffer = np.zeros(1), np.zeros(1)
        alive = [weakref.ref(argument), weakref.ref(buffer)]
        task = scheduler.submit(len, argument, writes=buffer, manual=True)
        del argument, buffer
        scheduler.wait(scheduler.submit(int))
        assert all(ref() is not None for ref in alive)
        scheduler.complete(task)
        assert scheduler.wait(task) == 1
        assert all(ref() is None for ref in alive)


@pytest.mark.ranks(1)
def test_a_failed_task_keeps_its_buffers_from_newer_arrays_until_it_is_reported(comm):
    with tw.Scheduler(comm, 1) as scheduler:
        buffers = [np.zeros(100) for _ in range(3)]
        alive = [weakref.ref(buffer) for buffer in buffers]
        bad = scheduler.submit(divmod, 1, 0, writes=buffers.pop())
        scheduler.submit(int, after=bad, reads=buffers.pop())
        manual = scheduler.submit(int, writes=buffers.pop(), manual=True)
        scheduler.wait(scheduler.submit(int))
        scheduler.complete(manual, KeyError())
        with pytest.raises(KeyError):
            scheduler.wait(manual)
        assert all(ref() is not None for ref in alive)
        assert scheduler.wait(scheduler.submit(int, writes=np.zeros(100))) == 0
        with pytest.raises(ZeroDivisionError):
            scheduler.wait()
        assert all(ref() is None for ref in alive)


@pytest.mark.ranks(1)
def test_cycles_through_exceptions_and_results_are_collected(comm):
    def make_cycles():
        scheduler, event = tw.Scheduler(comm), threading.Event()
        event.task = scheduler.submit(lambda result: result, event)
        scheduler.wait()
        with contextlib.suppress(ZeroDivisionError):
            scheduler.wait(scheduler.submit(divmod, 1, 0))
        return [weakref.ref(scheduler), weakref.ref(event)]

    alive = make_cycles()
    gc.collect()
    assert [ref() for ref in alive] == [None, None]


@pytest.mark.ranks(1)
def test_a_wait_starts_no_task_after_its_timeout(comm):
    def run_slowly():
        started.append(1)
        time.sleep(0.01)

    for short_tasks in range(200, 204):
        started = []
        with contextlib.closing(tw.Scheduler(comm, 1)) as scheduler:
            for function in [int] * short_tasks + [run_slowly] * 20:
                scheduler.submit(function)
            with pytest.raises(tw.Timeout):
                scheduler.wait(timeout=0.01)
        assert len(started) <= 1


@pytest.mark.ranks(3)
def test_tasks_that_write_the_communicator_make_collective_calls_in_order(comm):
    with tw.Scheduler(comm) as scheduler:
        windows = [scheduler.submit(comm.window, size, writes=comm) for size in range(5)]
        assert [scheduler.wait(task).nbytes for task in windows] == list(range(5))


@pytest.mark.parametrize("busy", [False, True])
def test_ctrl_c_ends_a_wait(busy):
    def body(comm):
        scheduler = tw.Scheduler(comm, 1)
        for _ in range(100 if busy else 0):
            scheduler.submit(time.sleep, 10)
        stuck = scheduler.submit(int, manual=True)
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            scheduler.wait(stuck)
        scheduler.close()
        with pytest.raises(tw.Aborted):
            comm.check()

    with start_ranks(1, body) as job:
        job.results()


@pytest.mark.parametrize("place", ["retire", "block"])
def test_ctrl_c_elsewhere_aborts_too(place):
    def interrupt():
        raise KeyboardInterrupt

    def use(scheduler):
        if place == "block":
            interrupt()
        scheduler.submit(tw.defer, lambda: True, interrupt)

    def body(comm):
        with pytest.raises(KeyboardInterrupt), tw.Scheduler(comm, 1) as scheduler:
            use(scheduler)
        with pytest.raises(tw.Aborted):
            comm.check()

    with start_ranks(1, body) as job:
        job.results()


def test_a_lost_peer_ends_a_deferred_task():
    def body(comm):
        window = comm.window(0)
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tw.PeerLost) as lost, tw.Scheduler(comm) as scheduler:
            scheduler.submit(window.defer, 1, 1)
        return lost.value.rank

    with start_ranks(2, body) as job:
        assert job.results([0]) == [1]


@pytest.mark.ranks(1)
def test_bad_arguments_are_named_and_change_nothing(comm):
    window = comm.window(8)
    scheduler = tw.Scheduler(comm)
    task = scheduler.submit(int, manual=True)
    for call, message in [
        (lambda: tw.Scheduler(None), "comm must be a Communicator"),
        (lambda: tw.Scheduler(comm, 0), "workers"),
        (lambda: scheduler.submit(3), "function must be callable"),
        (lambda: scheduler.submit(int, after=[1]), "after must be a Task"),
        (lambda: scheduler.submit(int, name=1), "name must be a str"),
        (lambda: scheduler.submit(int, reads=window.at(0)), "Window.local"),
        (lambda: scheduler.submit(int, reads=(x for x in [])), "list of arrays, not a generator"),
        (lambda: scheduler.submit(int, writes={}.values()), "list of arrays"),
        (lambda: scheduler.submit(int, timeout=1), "only for a manual task"),
        (lambda: tw.Scheduler(comm).submit(int, after=task), "not one of this scheduler's"),
        (lambda: scheduler.wait(1), "task must be a Task"),
        (lambda: scheduler.complete(task, "text"), "error must be an exception"),
        (lambda: tw.defer(bool), "only a task's function"),
        (lambda: window.defer(0, 1), "only a task's function"),
        (lambda: scheduler.wait(scheduler.submit(scheduler.wait)), "its own scheduler"),
        (lambda: scheduler.wait(scheduler.submit(scheduler.close)), "its own scheduler"),
        (lambda: scheduler.wait(scheduler.submit(tw.defer, 1)), "poll must be callable"),
    ]:
        with pytest.raises(tw.InvalidArgument, match=message):
            call()
    scheduler.complete(task)
    scheduler.wait(task)
    scheduler.close()
    with pytest.raises(tw.InvalidArgument, match="closed"):
        scheduler.submit(int)


@pytest.mark.ranks(1)
def test_a_scheduler_may_be_dropped_by_its_own_task(comm):
    if comm.threads < 2:
        return  # Only a spare worker can outlive the caller's reference.
    threads = thread_count()
    go = threading.Event()
    scheduler = tw.Scheduler(comm)
    alive = weakref.ref(scheduler)
    scheduler.submit(lambda _: go.wait(), scheduler)
    del scheduler
    go.set()
    while alive() is not None or thread_count() > threads:
        tw.Scheduler(comm, 1).close()
        gc.collect()


def test_python_exits_with_tasks_left():
    output = run_python(
        "import time, tilewire as tw\n"
        "scheduler = tw.Scheduler(tw.init())\n"
        "scheduler.wait(scheduler.submit(int, after=scheduler.submit(int)))\n"
        "for _ in range(1000):\n"
        "    scheduler.submit(time.sleep, 0.2)\n"
        "    scheduler.submit(tw.defer, bool)\n"
    )
    assert output == ""


def test_the_example_runs_on_sim():
    command = launched(3, ROOT / "examples" / "micro_batches.py")
    assert run(command, TILEWIRE_DEVICE="sim").count("are right") == 3


def test_a_fault_of_the_device_has_its_own_class():
    lines = (ROOT / "include/tilewire/kernels/conditions.hpp").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "core.write_back" in text)
    program = (
        "import tilewire as tw\n"
        "try:\n"
        "    with tw.init() as comm, tw.Scheduler(comm) as scheduler:\n"
        "        scheduler.submit(tw.defer, bool)\n"
        "except tw.DeviceFault as fault:\n"
        "    print(fault)\n"
    )
    drop = f"write_back@conditions.hpp:{line}"
    output = run(launched(1, "-c", program), TILEWIRE_DEVICE="sim", TILEWIRE_SIM_DROP=drop)
    assert "stale read" in output


def test_the_benchmark_verifies_its_results():
    assert "fan-out" in run(launched(1, ROOT / "bench" / "tasks" / "from_python.py", "--quick"))
