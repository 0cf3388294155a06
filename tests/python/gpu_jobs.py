"""Ranks that are threads on one GPU, each on a stream of its own."""

import functools
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import tilewire as tw
from jobs import HANG_SECONDS

GPU = "cuda:0"
MEMORY_LIMIT = 256 << 20


def join(timeout=10, **options):
    return tw.init(timeout, **{"device": GPU, "memory_limit": MEMORY_LIMIT, **options})


@functools.cache
def streams():
    """Made one after another and kept, so that no two share a hardware queue."""
    return [torch.cuda.Stream(GPU) for _ in range(8)]


class Team:
    """What the threads of a job do together."""

    def __init__(self, size):
        self.barrier = threading.Barrier(size, timeout=HANG_SECONDS)

    def meet(self):
        self.barrier.wait()

    def capture(self, comm, work):
        """A graph of `work()`, and its result. Ranks take turns, as a capture syncs the device."""
        graph = torch.cuda.CUDAGraph()
        for turn in range(comm.size):
            self.meet()
            if turn == comm.rank:
                stream = torch.cuda.current_stream()
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    result = work()
        self.meet()
        return graph, result

    def replay(self, graph):
        """No thread may sync the device, as loading a kernel does, until all have launched."""
        self.meet()
        graph.replay()
        self.meet()


def run_threads(size, body, **options):
    """Runs `body(comm, team)` on every rank. Rank 0 is the calling thread, which gets signals."""
    unique_id, team, failures = tw.unique_id(), Team(size), []

    def main(rank, stream):
        try:
            with (
                torch.cuda.stream(stream),
                join(rank=rank, size=size, unique_id=unique_id, **options) as comm,
            ):
                try:
                    body(comm, team)
                    team.meet()
                except BaseException as error:
                    failures.append(error)  # Ahead of those that the abort causes.
                    comm.abort()
                    raise
        except BaseException as error:
            failures.append(error)
            team.barrier.abort()

    with ThreadPoolExecutor(size) as pool:
        for rank in range(1, size):
            pool.submit(main, rank, streams()[rank])
        main(0, streams()[0])
    if failures:
        raise failures[0]
    gc.collect()  # Now, since freeing a graph or an arena would spoil a later capture.
