"""Real processes for tests: forked ranks, and whole programs."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest

import tilewire as tw

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(tw.__file__).absolute().parent
PROGRAM = PACKAGE / "_native" / "tilewire"
HANG_SECONDS = 100

fork = multiprocessing.get_context("fork")


def need_gpu():
    """Skips a test, or a whole module, unless tilewire and torch can both use a GPU."""
    # Ranks that are threads need a hardware queue each. The driver reads this as it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    count, reason = tw.describe_cuda()
    if count == 0:
        pytest.skip(f"needs a GPU: {reason}", allow_module_level=True)
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a torch that can use the GPU", allow_module_level=True)


class Job:
    """One forked process for each rank, running `body(rank)`. They live until the job ends."""

    def __init__(self, size, body):
        self._pipes = {}
        self._processes = []
        for rank in range(size):
            self._pipes[rank], theirs = fork.Pipe()
            self._processes.append(fork.Process(target=self._main, args=(body, rank, theirs)))
            self._processes[-1].start()
            theirs.close()

    @staticmethod
    def _main(body, rank, pipe):
        # A shell starts its background jobs with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            pipe.send((True, body(rank)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        time.sleep(HANG_SECONDS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()

    def send_signal(self, rank, number):
        os.kill(self._processes[rank].pid, number)

    def results(self, ranks=None):
        """What the ranks returned. Fails the test as soon as one raises, dies or hangs."""
        ranks = list(self._pipes if ranks is None else ranks)
        pending = {self._pipes[rank]: rank for rank in ranks}
        results = {}
        while pending:
            ready = multiprocessing.connection.wait(list(pending), HANG_SECONDS)
            assert ready, f"ranks {sorted(pending.values())} hang"
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    passed, results[rank] = pipe.recv()
                except EOFError:
                    self._processes[rank].join()
                    passed, results[rank] = False, f"exit code {self._processes[rank].exitcode}"
                if not passed:
                    pytest.fail(f"rank {rank}: {results[rank]}", pytrace=False)
        return [results[rank] for rank in ranks]


def start_ranks(size, body, timeout=60):
    """A Job that runs `body(comm)`. No rank leaves early unless `body` makes it."""
    unique_id = tw.unique_id()
    kept_open = []
    started = fork.Barrier(size)

    def main(rank):
        started.wait()  # Forking takes no share of a short timeout.
        kept_open.append(tw.init(timeout, rank=rank, size=size, unique_id=unique_id))
        return body(kept_open[0])

    return Job(size, main)


def run_ranks(size, body, timeout=60):
    with start_ranks(size, body, timeout) as job:
        return job.results()


@contextlib.contextmanager
def started(command, cwd=None, **variables):
    """A program that can import the package under test. A variable of None is removed."""
    path = os.pathsep.join([str(PACKAGE.parent), str(Path(__file__).parent)])
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    with subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # Launchers pass this on to their ranks.


def output_of(process, timeout=HANG_SECONDS):
    output, _ = process.communicate(timeout=timeout)
    assert process.returncode == 0, f"{process.args} gave {process.returncode}:\n{output}"
    return output


def run(command, timeout=HANG_SECONDS, **options):
    """The output of a program that must succeed."""
    with started(command, **options) as process:
        return output_of(process, timeout)


def run_python(source):
    return run([sys.executable, "-c", source])


def launched(size, *arguments):
    """The command that runs Python with `arguments` under `tilewire run`."""
    return [PROGRAM, "run", "-n", size, "--", sys.executable, *arguments]
