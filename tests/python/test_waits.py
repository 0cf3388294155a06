"""Every wait has a deadline and answers Ctrl-C. A dead peer is lost, and a slow one is not."""

import ctypes
import os
import random
import signal
import threading
import time

import pytest

import tilewire as tw
from jobs import Job, fork, run_ranks, start_ranks
from reference import Round, make_layer, play_rounds

# Far above what a quiet machine needs, and far below the deadlines that a missed wake-up would hit.
LATE_SECONDS = 2
WAITS = ["init", "barrier", "split", "window", "wait", "dispatch", "combine", "refused"]


def wait_for_absent_rank(name, timeout, action):
    """Ranks 0 and 1 run `action(wait)`, where `wait()` needs rank 2, which never comes."""
    unique_id = tw.unique_id()
    ready = fork.Barrier(3)
    kept_open = []

    def body(rank):
        def join():
            return tw.init(timeout, rank=rank, size=3, unique_id=unique_id)

        waits = {"init": join}
        ready.wait()
        if name != "init":
            comm = join()
            r = Round(make_layer(comm))
            d, window = r.dispatch(), comm.window(8)
            kept_open.append(window)
            waits = {
                "barrier": comm.barrier,
                "split": lambda: comm.split(0),
                "window": lambda: comm.window(8),
                "wait": lambda: window.wait(2, 1),
                "dispatch": r.dispatch,
                "combine": lambda: r.ep.combine(r.y, d),
                "refused": lambda: r.ep.dispatch(None, None),
            }
        ready.wait()
        return None if rank == 2 else action(rank, waits[name])

    with Job(3, body) as job:
        return job.results()[:2]


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_for_an_absent_rank_times_out(name):
    def action(_, wait):
        start = time.monotonic()
        with pytest.raises(tw.Timeout):
            wait()
        return start, time.monotonic()

    starts, ends = zip(*wait_for_absent_rank(name, 1, action), strict=True)
    assert min(starts) + 0.99 <= min(ends) <= max(ends) < max(starts) + 1 + LATE_SECONDS


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_ends_a_wait_while_other_threads_run(name):
    def action(rank, wait):
        if rank == 1:
            return
        # The timer is a Python thread, so it fires only if the wait has released the GIL.
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            wait()
        assert time.monotonic() - start < 0.2 + LATE_SECONDS

    wait_for_absent_rank(name, 60, action)


@pytest.mark.ranks(3)
def test_a_wait_raises_what_the_signal_handler_raised_and_aborts_the_peers(comm):
    def handler(*_):
        raise LookupError("from the handler")

    if comm.rank == 0:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(LookupError, match="from the handler"):
            comm.barrier()
    if comm.rank != 2:
        with pytest.raises(tw.Aborted):
            comm.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["abort", "close"])
def test_a_signal_handler_may_end_the_communicator_that_waits(comm, method):
    if comm.rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: getattr(comm, method)())
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(tw.Aborted):
            comm.barrier()


@pytest.mark.ranks(2)
def test_close_waits_for_no_one(comm):
    if comm.rank == 0:
        start = time.monotonic()
        comm.close()
        assert time.monotonic() - start < LATE_SECONDS


@pytest.mark.ranks(3)
def test_rounds_are_right_under_a_fast_timer_signal(comm):
    ticks = []
    rounds = [Round(make_layer(comm, hidden=16), seed) for seed in range(5)]
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    for index in range(1000):
        rounds[index % 5].play(in_place=index % 2 == 1)
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert ticks


@pytest.mark.parametrize("seconds", [1, pytest.param(15, marks=pytest.mark.full)])
def test_ranks_that_sleep_hold_the_gil_or_are_stopped_are_not_lost(seconds):
    stopping = fork.Event()

    def body(comm):
        play_rounds(comm)
        if comm.rank == 1:
            time.sleep(seconds)
        elif comm.rank == 2:
            ctypes.PyDLL(None).sleep(seconds)  # PyDLL keeps the GIL.
        elif comm.rank == 3:
            stopping.set()
        play_rounds(comm, seed=2)

    with start_ranks(4, body) as job:
        assert stopping.wait(60)
        job.send_signal(3, signal.SIGSTOP)
        time.sleep(seconds + 0.2)
        job.send_signal(3, signal.SIGCONT)
        job.results()


def kill_during_traffic(victim, delay):
    running = fork.Barrier(5)

    def body(comm):
        rounds = [Round(make_layer(comm, hidden=16), seed) for seed in range(2)]
        running.wait()
        try:
            while True:
                rounds[0].play()
                rounds[1].play(in_place=True)
        except tw.PeerLost as error:
            noticed = time.monotonic()
            with pytest.raises(tw.PeerLost):
                comm.check()
            return error, noticed

    with start_ranks(4, body) as job:
        running.wait(60)
        time.sleep(delay)
        job.send_signal(victim, signal.SIGKILL)
        killed = time.monotonic()
        for error, noticed in job.results(rank for rank in range(4) if rank != victim):
            assert error.rank == victim
            assert f"rank {victim}" in str(error)
            assert noticed - killed < LATE_SECONDS


@pytest.mark.parametrize("kills", [8, pytest.param(100, marks=pytest.mark.full)])
def test_every_survivor_names_a_killed_rank(kills):
    delays = random.Random(0)
    for index in range(kills):
        kill_during_traffic(victim=index % 4, delay=delays.uniform(0, 0.03))


def test_a_rank_that_leaves_early_is_lost():
    def body(comm):
        if comm.rank == 1:
            return comm.close()
        with pytest.raises(tw.PeerLost) as lost:
            comm.barrier()
        return lost.value.rank

    assert run_ranks(3, body) == [1, None, 1]
