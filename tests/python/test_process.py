"""tilewire is a good guest in its process: at import, across fork, and at exit."""

import os
import signal
import sys
import time

import pytest

import tilewire as tw
from jobs import PROGRAM, fork, launched, run, run_python, start_ranks
from reference import Round, make_layer


def test_torch_is_never_imported():
    source = """
import sys, tilewire, reference
comm = tilewire.init()
reference.play_rounds(comm)
comm.window(1).put(0, 0, b"x")
print("torch" in sys.modules)
"""
    assert run_python(source) == "False\n"


def test_no_signal_disposition_changes():
    source = """
import ctypes, signal

def dispositions():
    found = {}
    for number in signal.valid_signals():
        action = (ctypes.c_uint64 * 32)()
        assert ctypes.CDLL(None).sigaction(int(number), None, action) == 0
        found[number] = action[0], action[1], action[17] & 0xFFFFFFFF  # handler, mask, flags
    return found, signal.pthread_sigmask(signal.SIG_BLOCK, [])

before = dispositions()
import tilewire, reference
assert dispositions() == before
with tilewire.init() as comm:
    reference.play_rounds(comm)
    assert dispositions() == before
assert dispositions() == before
signal.signal(signal.SIGUSR1, print)
assert dispositions() != before
"""
    assert run(launched(2, "-c", source)) == ""


def test_exit_closes_what_is_open_and_prints_nothing():
    source = """
import atexit
atexit.register(lambda: print(comm.closed, part.closed, d.rows.tobytes() == r.rows.tobytes()))
import tilewire, reference
comm = tilewire.init()
part, window = comm.split(0), comm.window(8)
r = reference.Round(reference.make_layer(comm))
d, out = r.play()
cycle = [d, out, window, window.local, r]
cycle.append(cycle)
"""
    assert run_python(source) == "True True True\n"


def test_exit_is_clean_while_daemon_threads_are_inside_calls():
    source = """
import contextlib, threading, time, tilewire, reference

def forever(call):
    while True:
        with contextlib.suppress(tilewire.Error):
            call()

comm = tilewire.init()
window = comm.window(8)
absent = dict(timeout=0.001, rank=0, size=2, unique_id=tilewire.unique_id())
r = reference.Round(reference.make_layer(comm))
for call in (lambda: window.wait(0, 1), r.play, lambda: tilewire.init(**absent)):
    threading.Thread(target=forever, args=(call,), daemon=True).start()
time.sleep(0.1)
"""
    assert run_python(source) == ""


def test_forked_children_disturb_no_one_however_they_end():
    source = """
import os, sys, tilewire, reference
comm = tilewire.init()
ep = reference.make_layer(comm)
first = reference.Round(ep)
held = first.dispatch()
children = []
for index in range(50):
    r = reference.Round(ep, index + 1)
    d = r.dispatch()
    if index % comm.size == comm.rank:
        children.append(os.fork())
    if children[-1:] == [0]:
        way = index // comm.size % 4
        if way == 0:
            sys.exit()  # Runs every destructor and exit handler.
        if way == 1:
            os.execvp("true", ["true"])
        if way == 2:
            with tilewire.init(rank=0, size=1, unique_id=tilewire.unique_id()) as own:
                reference.play_rounds(own)
        for call in (comm.barrier, comm.abort, r.dispatch, lambda: ep.combine(r.y, d)):
            try:
                call()
                os._exit(1)
            except tilewire.Error as error:
                assert "fork" in str(error), error
        del held, d
        comm.close()
        os._exit(0)
    r.check_out(ep.combine(r.y, d))
assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)
reference.play_rounds(comm)
first.check_dispatched(held)
"""
    assert run(launched(3, "-W", "ignore::DeprecationWarning", "-c", source)) == ""


def test_a_killed_rank_is_lost_although_its_child_lives():
    children = fork.SimpleQueue()

    def body(comm):
        r = Round(make_layer(comm))
        r.play()
        if comm.rank == 1:
            if child := os.fork():
                children.put(child)
            time.sleep(60)
            os._exit(0)
        with pytest.raises(tw.PeerLost) as lost:
            r.play()
        return lost.value.rank

    with start_ranks(3, body, timeout=10) as job:
        child = children.get()
        try:
            job.send_signal(1, signal.SIGKILL)
            assert job.results([0, 2]) == [1, 1]
        finally:
            os.kill(child, signal.SIGKILL)


def test_python_m_tilewire_is_the_program():
    version = run([sys.executable, "-m", "tilewire", "--version"])
    assert version == run([PROGRAM, "--version"])
    assert tw.__version__ in version
