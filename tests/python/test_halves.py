"""Dispatch and combine as a start and a finish, and combine on its own."""

import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import tilewire as tw
from jobs import ROOT, fork, launched, run, run_python, run_ranks
from reference import Round, convert, make_layer, play_rounds


@pytest.mark.ranks(1, 3)
def test_started_calls_match_the_reference_in_any_order_of_finishes(comm, kind):
    ep = make_layer(comm)
    rounds = [Round(ep, seed) for seed in range(3)]
    order = np.roll(range(3), comm.rank)
    pending = [ep.dispatch_start(*r.own.arguments(kind)) for r in rounds]
    dispatched = {i: pending[i].finish() for i in order}
    for i, r in enumerate(rounds):
        r.check_dispatched(dispatched[i], kind)
        assert dispatched[i].scales is None

    out = convert(np.empty_like(rounds[0].own.x), kind)
    pending = [
        ep.combine_start(convert(r.y, kind), dispatched.pop(i), out=None if i else out)
        for i, r in enumerate(rounds)
    ]
    del ep
    results = {i: pending[i].finish() for i in order[::-1]}
    assert results[0] is out
    for i, r in enumerate(rounds):
        r.check_out(results[i], kind)
    with pytest.raises(tw.InvalidArgument, match="called already"):
        pending[0].finish()


def test_a_call_ends_while_its_caller_holds_the_gil():
    started, ended = fork.RawValue("b"), fork.RawValue("b")

    def body(comm):
        r = Round(make_layer(comm))
        if comm.rank == 0:
            pending = r.ep.dispatch_start(*r.own.arguments())
            started.value = 1
            while not ended.value:
                pass
            r.check_dispatched(pending.finish())
        else:
            while not started.value:
                time.sleep(0.001)
            r.dispatch()
            ended.value = 1

    run_ranks(2, body)


@pytest.mark.ranks(2)
def test_a_bad_start_on_one_rank_fails_the_finish_on_all(comm):
    r = Round(make_layer(comm))
    d, (x, ids, _) = r.dispatch(), r.own.arguments()
    cases = [
        (r.ep.dispatch_start, (x, ids), ([1], ids), "dispatch: rank 1: x must be an array"),
        (r.ep.dispatch_start, (x, ids), (x,), "the arguments must match"),
        (r.ep.dispatch_start, (x, ids), (x, ids + 100), "names expert"),
        (r.ep.combine_start, (r.y, d), (r.y, None), "combine: rank 1: d must be"),
        (r.ep.combine_start, (r.y, d), (r.y[1:], d), "y has shape"),
    ]
    pending = [start(*(bad if comm.rank else good)) for start, good, bad, _ in cases]
    play_rounds(comm)
    for p, (*_, message) in zip(pending, cases, strict=True):
        with pytest.raises(tw.InvalidArgument, match=message):
            p.finish()


def test_a_dropped_call_keeps_its_arrays_until_it_has_ended():
    dropped = fork.Event()

    def body(comm):
        r = Round(make_layer(comm))
        if comm.rank == 1:
            dropped.wait()
            r.dispatch()
            comm.barrier()
            return
        x = r.own.x.copy()
        alive = weakref.ref(x)
        r.ep.dispatch_start(x, r.own.ids)
        del x
        gc.collect()
        assert alive() is not None
        dropped.set()
        comm.barrier()
        assert alive() is None

    run_ranks(2, body)


@pytest.mark.ranks(2)
def test_close_ends_the_calls_that_are_pending_or_dropped(comm):
    r = Round(make_layer(comm))
    if comm.rank == 0:
        x = r.own.x.copy()
        alive = weakref.ref(x)
        r.ep.dispatch_start(x, r.own.ids)
        pending = r.ep.dispatch_start(*r.own.arguments())
        del x
        comm.close()
        assert alive() is None
        with pytest.raises(tw.Aborted):
            pending.finish()
        with pytest.raises(tw.InvalidArgument, match="closed"):
            r.ep.dispatch_start(*r.own.arguments())


def test_a_program_may_exit_with_calls_pending():
    program = (
        "import numpy as np, tilewire as tw\n"
        "ep = tw.ExpertParallel(tw.init(), 1, 4096, 1, 'float32')\n"
        "x, ids = np.ones((512, 4096), np.float32), np.zeros((512, 1), int)\n"
        "kept = [ep.dispatch_start(x, ids) for _ in range(4)][:2]\n"
    )
    assert run_python(program) == ""


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wait", ["finish", "barrier"])
def test_ctrl_c_ends_the_wait_for_a_started_call(comm, wait):
    r = Round(make_layer(comm))
    if comm.rank == 0:
        first, second = (r.ep.dispatch_start(*r.own.arguments()) for _ in range(2))
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            second.finish() if wait == "finish" else comm.barrier()
        with pytest.raises(tw.Aborted):
            first.finish()


def test_a_signal_handler_cannot_wait_for_a_call_behind_the_one_it_interrupts(monkeypatch):
    monkeypatch.setenv("TILEWIRE_DEVICE", "sim")  # There, a finish always runs the call itself.
    handled = fork.Event()

    def body(comm):
        r = Round(make_layer(comm))
        first, second = (r.ep.dispatch_start(*r.own.arguments()) for _ in range(2))

        def handler(*_):
            with pytest.raises(tw.Error, match="in the middle of a started call"):
                second.finish()
            handled.set()

        if comm.rank == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            handled.wait()
        r.check_dispatched(first.finish())
        r.check_dispatched(second.finish())
        comm.close()

    run_ranks(2, body)


def test_a_task_that_defers_on_a_call_frees_its_worker():
    ran_meanwhile = fork.Event()

    def body(comm):
        r = Round(make_layer(comm))
        if comm.rank == 1:
            ran_meanwhile.wait()
            r.dispatch()
            return
        with tw.Scheduler(comm, workers=1) as scheduler:
            pending = r.ep.dispatch_start(*r.own.arguments())
            with pytest.raises(tw.InvalidArgument, match="only a task"):
                pending.defer()
            with pytest.raises(tw.Timeout, match="started call"):
                scheduler.wait(scheduler.submit(pending.defer, 0.01))
            with pytest.raises(tw.Timeout):
                scheduler.wait()
            finished = scheduler.submit(pending.finish, after=scheduler.submit(pending.defer))
            scheduler.submit(ran_meanwhile.set)
            r.check_dispatched(scheduler.wait(finished))

    run_ranks(2, body)


def test_the_example_replays_on_sim():
    output = run(launched(3, ROOT / "examples" / "overlap.py"), TILEWIRE_DEVICE="sim")
    assert output.count("are right") == 3
    assert "replay" not in output


@pytest.mark.ranks(1, 3)
def test_a_plan_from_origins_combines_rows_in_any_order(comm, kind):
    r = Round(make_layer(comm, top_k=3))
    origins, y = (convert(array, kind) for array in r.shuffled_answers())
    plan = r.ep.plan(len(r.own.x), origins, convert(r.own.weights, kind))
    r.check_out(r.ep.combine(y, plan), kind)
    r.check_out(r.ep.combine_start(y, plan).finish(), kind)
    plain = r.ep.plan(len(r.own.x), origins)
    r.check_out(r.ep.combine(y, plain), kind, np.ones_like(r.own.weights))


@pytest.mark.ranks(2)
def test_bad_origins_on_one_rank_fail_all(comm):
    ep, none = make_layer(comm), np.zeros((0, 3), int)
    for arguments, message in [
        ((1, [[0, 0, 0]]), "origins must be an array"),
        ((1.5, none), "tokens must be an integer"),
        ((1,), "the arguments must match"),
        ((1, np.array([[0, 0, 1], [0, 0, 1]])), "row 0 of rank 1 and row 1 of rank 1"),
        ((1, none, np.ones((2, 2))), "weights has shape"),
    ]:
        with pytest.raises(tw.InvalidArgument, match=message):
            ep.plan(*(arguments if comm.rank else (1, none)))
    play_rounds(comm)
