"""`tilewire run`, with real processes."""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
from program import PATIENCE, PROGRAM, command, environment, output, tilewire

CPUS = sorted(os.sched_getaffinity(0))
ENDLESS_BENCH = f"'{PROGRAM}' bench ep --tokens 1 --hidden 8 --rounds 1000000 --only shared"


def shell(ranks, script, **options):
    return tilewire("run", "-n", ranks, "--", "sh", "-c", script, **options)


def on_each_rank(ranks, expression, *flags, **options):
    """The value of a Python expression, by rank."""
    script = (
        "import json, os, sys; e = os.environ;"
        f"os.write(1, json.dumps([int(e['TILEWIRE_RANK']), {expression}]).encode() + b'\\n')"
    )
    text = output("run", "-n", ranks, *flags, "--", sys.executable, "-Sc", script, **options)
    values = dict(json.loads(line) for line in text.splitlines())
    assert sorted(values) == list(range(ranks))
    return [values[rank] for rank in range(ranks)]


@contextlib.contextmanager
def started(ranks, *words, **options):
    """A job in a session of its own, and the first line of each rank."""
    with subprocess.Popen(
        command("run", "-n", ranks, "--", *words),
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as job:
        try:
            yield job, [job.stdout.readline() for _ in range(ranks)]
        finally:
            job.kill()


def all_end(descriptors):
    deadline = time.monotonic() + PATIENCE
    ended = [
        select.select([fd], [], [], max(0, deadline - time.monotonic()))[0] for fd in descriptors
    ]
    for fd in descriptors:
        os.close(fd)
    return all(ended)


def test_ranks_share_a_size_and_a_token_that_no_other_job_has():
    facts = "[e['TILEWIRE_SIZE'], e['TILEWIRE_TOKEN'], e.get('TILEWIRE_ROOT')]"
    outer = {"TILEWIRE_TOKEN": "outer", "TILEWIRE_ROOT": "localhost:1"}
    first = on_each_rank(3, facts, env=outer)
    token = first[0][1]
    assert first == [["3", token, None]] * 3
    assert len(token) >= 32
    assert on_each_rank(1, facts)[0][1] != token


def test_arguments_reach_the_command_unchanged():
    words = ["", "a b", "$HOME;*", "--", "-n", "[1,2]", "'\"", "--help", "é"]
    assert output("run", "-n", 1, "--", "printf", r"%s\n", *words).splitlines() == words


def test_only_rank_zero_reads_standard_input():
    assert on_each_rank(3, "sys.stdin.read()", stdin="hello") == ["hello", "", ""]


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_cores_are_shared_out_evenly(ranks):
    shares = on_each_rank(ranks, "sorted(os.sched_getaffinity(0))")
    users = [sum(cpu in share for share in shares) for cpu in CPUS]
    assert min(users) >= max(1, ranks // len(CPUS))
    assert max(users) <= -(-ranks // len(CPUS))


def test_binding_stays_within_the_launchers_affinity():
    facts = "[sorted(os.sched_getaffinity(0)), e['OMP_NUM_THREADS']]"
    shares = on_each_rank(2, facts, preexec_fn=lambda: os.sched_setaffinity(0, CPUS[-1:]))
    assert shares == [[CPUS[-1:], "1"]] * 2


def test_no_bind_and_the_users_thread_count_are_respected():
    facts = "[sorted(os.sched_getaffinity(0)), e['OMP_NUM_THREADS']]"
    assert on_each_rank(2, facts, "--no-bind", env={"OMP_NUM_THREADS": "7"}) == [[CPUS, "7"]] * 2


def test_a_command_that_cannot_run_is_reported_once(tmp_path):
    (tmp_path / "plain").touch()
    for name, status, cause in [("absent", 127, "No such file"), ("plain", 126, "denied")]:
        result = tilewire("run", "-n", 3, "--", tmp_path / name)
        assert result.returncode == status
        [line] = result.stderr.splitlines()
        assert f"cannot run '{tmp_path / name}'" in line
        assert cause in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", "2"], "command after '--'"),
        (["-n", "2", "true"], "command after '--'"),
        (["--", "true"], "--ranks is required"),
        (["-n", "0", "--", "true"], "1 to 1024"),
    ],
)
def test_wrong_usage_says_what_to_type(words, message):
    result = tilewire("run", *words)
    assert result.returncode == 2
    assert message in result.stderr


def test_a_rank_that_finishes_early_does_not_end_the_job():
    result = shell(2, '[ "$TILEWIRE_RANK" = 0 ] || { sleep 1.2; echo late; }')
    assert (result.returncode, result.stdout, result.stderr) == (0, "late\n", "")


def test_a_failure_ends_the_job_with_sigterm_and_then_sigkill():
    result = shell(
        2,
        '[ "$TILEWIRE_RANK" = 1 ] && exit 3; trap "echo asked" TERM; while :; do sleep 0.1; done',
    )
    assert result.returncode == 3
    assert result.stdout == "asked\n"
    assert "rank 1 (pid" in result.stderr
    assert "failed first: it exited with code 3" in result.stderr


def test_a_crash_is_named_and_the_survivors_get_to_speak():
    # Rank 0 prints its first line of progress once all have joined.
    with started(3, "sh", "-c", f'echo "$TILEWIRE_RANK $$"; exec {ENDLESS_BENCH}') as (job, lines):
        assert "round 1 of" in job.stderr.readline()
        pid = dict(line.split() for line in lines)["2"]
        os.kill(int(pid), signal.SIGKILL)
        assert job.wait(PATIENCE) == 128 + signal.SIGKILL
        *survivors, verdict = job.stderr.read().splitlines()
    assert f"rank 2 (pid {pid}) failed first: it was killed by signal 9" in verdict
    assert sum("rank 2" in line for line in survivors) == 2


def test_the_rank_that_left_first_is_named_even_if_it_exits_last():
    script = f"""
        if [ "$TILEWIRE_RANK" = 0 ]; then echo; exec {ENDLESS_BENCH}; fi
        {ENDLESS_BENCH} & echo $!; wait; sleep 0.5; exit 7
    """
    with started(2, "sh", "-c", script) as (job, lines):
        assert "round 1 of" in job.stderr.readline()
        os.kill(int("".join(lines)), signal.SIGKILL)
        assert job.wait(PATIENCE) == 7
        assert "rank 1 (pid" in job.stderr.read()


@pytest.mark.parametrize("read", [True, False], ids=["read late", "never read"])
def test_a_survivor_waits_briefly_for_room_in_the_launchers_queue(read):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as box:
        box.bind("")
        with contextlib.suppress(BlockingIOError):
            while True:
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other:
                    other.sendto(b"full", socket.MSG_DONTWAIT, box.getsockname())
        # Rank 1 exits with 0, so that the launcher leaves rank 0 to end by itself.
        script = f"""
            export TILEWIRE_NOTIFY={box.getsockname()[1:].decode()}
            if [ "$TILEWIRE_RANK" = 0 ]; then echo; exec {ENDLESS_BENCH}; fi
            {ENDLESS_BENCH} & echo $!; wait; exit 0
        """
        with started(2, "sh", "-c", script) as (job, lines):
            assert "round 1 of" in job.stderr.readline()
            os.kill(int("".join(lines)), signal.SIGKILL)
            if read:
                time.sleep(0.3)
                box.settimeout(5)
                while (report := box.recv(16)) == b"full":
                    pass
                assert report == b"0"
            assert job.wait(PATIENCE) == 1


# A blocked signal is taken within microseconds, so a second copy would be counted.
COUNT_INTERRUPTS = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
if os.environ["TILEWIRE_RANK"] == "2":
    os.setpgid(0, 0)
os.write(1, b"ready\\n")
senders = [signal.sigwaitinfo([signal.SIGINT])]
while again := signal.sigtimedwait([signal.SIGINT], 0.3):
    senders.append(again)
os.write(1, b"%d\\n" % len(senders))
"""


@pytest.mark.parametrize("sent_to", ["terminal", "process group", "launcher"])
def test_an_interrupt_reaches_each_rank_exactly_once(sent_to):
    keyboard, terminal = os.openpty()
    options = {"stdin": terminal, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    with started(3, sys.executable, "-Sc", COUNT_INTERRUPTS, **options) as (job, _):
        if sent_to == "terminal":
            os.write(keyboard, b"\x03")
        else:
            (os.kill if sent_to == "launcher" else os.killpg)(job.pid, signal.SIGINT)
        assert job.wait(PATIENCE) == 0
        assert job.stdout.read().split() == ["1"] * 3
    os.close(keyboard)
    os.close(terminal)


def default_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore them.


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_launcher_dies_of_an_interrupt_that_ends_the_job(send):
    words = [sys.executable, "-Sc", "import os, time; os.write(1, b'\\n'); time.sleep(600)"]
    with started(2, *words, preexec_fn=default_interrupts) as (job, _):
        send(job.pid, signal.SIGINT)
        assert job.wait(PATIENCE) == -signal.SIGINT


def test_an_interrupt_of_one_rank_alone_is_an_exit_status():
    result = shell(1, "kill -INT $$", preexec_fn=default_interrupts)
    assert result.returncode == 128 + signal.SIGINT


# Outlasts the wait for survivors, but not the wait between SIGTERM and SIGKILL.
COUNT_TERMINATIONS = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.write(1, b"ready\\n")
senders = [signal.sigwaitinfo([signal.SIGTERM])]
while again := signal.sigtimedwait([signal.SIGTERM], 1.2):
    senders.append(again)
os.write(1, b"%d\\n" % len(senders))
"""
WRAPPER = ["sh", "-c", '"$@"; exit', "wrapper"]
TWICE_WRAPPED = [*WRAPPER, *WRAPPER, sys.executable, "-Sc", COUNT_TERMINATIONS]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_reaches_ranks_behind_wrappers_exactly_once(send):
    with started(2, *TWICE_WRAPPED) as (job, _):
        send(job.pid, signal.SIGTERM)
        assert job.wait(PATIENCE) == 128 + signal.SIGTERM
        assert job.stdout.read().split() == ["1"] * 2


@pytest.mark.parametrize(("status", "rest"), [(3, "wait"), (0, "exit")])
def test_the_end_of_a_job_gives_orphans_sigterm_and_time(status, rest):
    script = f"""
        if [ "$TILEWIRE_RANK" = 0 ]; then echo; read line; exit {status}; fi
        "$@" & {rest}
    """
    with started(2, "sh", "-c", script, "rank", *TWICE_WRAPPED, stdin=subprocess.PIPE) as (job, _):
        job.stdin.close()
        assert job.wait(PATIENCE) == status
        assert job.stdout.read().split() == ["1"]


def test_sigterm_ends_the_job_with_its_status():
    with started(2, "sh", "-c", "echo; exec sleep 600") as (job, _):
        job.terminate()
        assert job.wait(PATIENCE) == 128 + signal.SIGTERM


@pytest.mark.parametrize("victim", ["launcher", "supervisor"])
def test_nothing_outlives_a_killed_launcher(victim):
    with started(2, "sh", "-c", "setsid sleep 600 & echo $PPID $$ $!; wait") as (job, lines):
        pids = [int(word) for line in lines for word in line.split()]
        descriptors = [os.pidfd_open(pid) for pid in [job.pid, *pids]]
        os.kill(job.pid if victim == "launcher" else pids[0], signal.SIGKILL)
        assert all_end(descriptors)


def test_nothing_outlives_a_job_that_succeeds():
    result = shell(2, "trap '' TERM; setsid sleep 600 & echo $!")
    assert result.returncode == 0
    assert [Path("/proc", pid).exists() for pid in result.stdout.split()] == [False, False]
