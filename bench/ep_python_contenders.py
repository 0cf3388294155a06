"""The ways to dispatch and combine that ep_python.py measures.

Each times its own calls, after two barriers: a rank that slept in the first wakes late, and the
second lines the ranks up. A timed call also releases the previous round's result.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import tilewire as tw
from ep_python_workload import Array, Shape


class Contender(ABC):
    roundings = 2  # How many roundings to float16 a result may be off by.
    # Results, of the contender's own kind.
    rows: Any = None
    counts: Any = None
    out: Any = None

    def __init__(self, comm: tw.Communicator, shape: Shape):
        self.comm = comm
        self.shape = shape
        # Private memory, but page-aligned: where malloc happened to put it would favour some.
        pages = mmap.mmap(-1, shape.tokens * shape.hidden * 2, mmap.MAP_PRIVATE)
        self.x: Array = np.ndarray((shape.tokens, shape.hidden), np.float16, pages)
        self.ids: Array = np.empty((shape.tokens, shape.top_k), np.int64)
        self.weights: Array = np.empty((shape.tokens, shape.top_k), np.float32)

    @contextlib.contextmanager
    def scheduling(self) -> Iterator[None]:
        """Where and how threads run during this contender's turn."""
        yield

    def line_up(self) -> None:
        self.comm.barrier()
        self.comm.barrier()

    @abstractmethod
    def dispatch(self) -> int:
        """Sends x, and sets rows and counts. Returns nanoseconds."""

    @abstractmethod
    def combine(self) -> int:
        """Sums the answers, which lie in rows, and sets out. Returns nanoseconds."""


class FromC(Contender):
    def __init__(self, comm: tw.Communicator, shape: Shape):
        super().__init__(comm, shape)
        path = Path(tw.__file__).parents[1] / "libep_python_timer.so"
        if not path.exists():
            raise SystemExit(f"{path} is missing: set PYTHONPATH to a build tree's python/ folder")
        self._c = ctypes.CDLL(str(path))
        self._c.ep_timer_create.restype = ctypes.c_void_p
        self._c.ep_timer_dispatch.restype = self._c.ep_timer_combine.restype = ctypes.c_int64
        sizes = (shape.tokens, shape.hidden, shape.top_k, shape.num_experts)
        self._timer = ctypes.c_void_p(self._c.ep_timer_create(*map(ctypes.c_int64, sizes)))
        weakref.finalize(self, self._c.ep_timer_destroy, self._timer)

    def _matrix(self, data: Any, rows: int) -> Array:
        return np.ctypeslib.as_array(data, (rows, self.shape.hidden)).view(np.float16)

    def dispatch(self) -> int:
        rows, counts = ctypes.POINTER(ctypes.c_uint16)(), ctypes.POINTER(ctypes.c_int64)()
        inputs = (self.x.ctypes, self.ids.ctypes, self.weights.ctypes)
        results = (ctypes.byref(rows), ctypes.byref(counts))
        time: int = self._c.ep_timer_dispatch(self._timer, *inputs, *results)
        self.counts = np.ctypeslib.as_array(counts, (self.shape.num_experts // self.comm.size,))
        self.rows = self._matrix(rows, int(self.counts.sum()))
        return time

    def combine(self) -> int:
        out = ctypes.POINTER(ctypes.c_uint16)()
        time: int = self._c.ep_timer_combine(self._timer, ctypes.byref(out))
        self.out = self._matrix(out, self.shape.tokens)
        return time


class FromNumPy(Contender):
    def __init__(self, _: tw.Communicator, shape: Shape):
        # A communicator of its own, as C has: each contender recycles its own blocks.
        super().__init__(tw.init(), shape)
        self._ep = tw.ExpertParallel(
            self.comm, shape.num_experts, shape.hidden, shape.top_k, "float16"
        )
        self._inputs: tuple[Any, ...] = (self.x, self.ids, self.weights)
        self._dispatched: Any = None

    def dispatch(self) -> int:
        ep, (x, ids, weights) = self._ep, self._inputs
        self.line_up()
        start = perf_counter_ns()
        self._dispatched = self.rows = self.counts = None
        d = ep.dispatch(x, ids, weights)
        rows, counts = d.rows, d.counts
        time = perf_counter_ns() - start
        self._dispatched, self.rows, self.counts = d, rows, counts
        return time

    def combine(self) -> int:
        ep, rows, d = self._ep, self.rows, self._dispatched
        self.line_up()
        start = perf_counter_ns()
        self.out = None
        out = ep.combine(rows, d)
        time = perf_counter_ns() - start
        self.out = out
        return time


class FromTorch(FromNumPy):
    def __init__(self, comm: tw.Communicator, shape: Shape):
        super().__init__(comm, shape)
        self._inputs = tuple(map(torch.from_numpy, self._inputs))


def schedule_gloo_threads(cores: set[int], policy: int) -> None:
    for thread in Path("/proc/self/task").iterdir():
        if "gloo" in (thread / "comm").read_text():
            os.sched_setaffinity(int(thread.name), cores)
            os.sched_setscheduler(int(thread.name), policy, os.sched_param(0))


class Gloo(Contender):
    """The usual PyTorch code, with its large buffers made ahead and its sums left in float16.

    It runs unbound, as under torchrun. Bound to one core, gloo's polling thread preempts the thread
    whose lock it wants, and small messages take a whole time slice.
    """

    def __init__(self, comm: tw.Communicator, shape: Shape):
        super().__init__(comm, shape)
        self.roundings = shape.top_k + 2
        self._x, self._ids, self._weights = map(torch.from_numpy, (self.x, self.ids, self.weights))
        slots = shape.tokens * shape.top_k
        # Only the pages that a round touches take up memory.
        self._sent = torch.empty(slots, shape.hidden, dtype=torch.float16)
        self._received = torch.empty(slots * comm.size, shape.hidden, dtype=torch.float16)
        self._grouped = torch.empty_like(self._received)
        self._local_expert = torch.arange(shape.num_experts // comm.size).repeat(comm.size)
        self.out = torch.empty_like(self._x)
        self._own_cores = os.sched_getaffinity(0)
        cores = [set[int]()] * comm.size
        dist.all_gather_object(cores, self._own_cores)
        self._all_cores = set[int]().union(*cores)

    @contextlib.contextmanager
    def scheduling(self) -> Iterator[None]:
        schedule_gloo_threads(self._all_cores, os.SCHED_OTHER)
        os.sched_setaffinity(0, self._all_cores)
        yield
        os.sched_setaffinity(0, self._own_cores)

    def dispatch(self) -> int:
        ranks = self.comm.size
        self.line_up()
        start = perf_counter_ns()
        ids = self._ids.view(-1)
        sent_counts = torch.bincount(ids, minlength=self.shape.num_experts)
        counts = torch.empty_like(sent_counts)
        exchange = dist.all_to_all_single(counts, sent_counts, async_op=True)
        self._slots = torch.argsort(ids, stable=True)
        self._tokens = self._slots // self.shape.top_k
        torch.index_select(self._x, 0, self._tokens, out=self._sent)
        self._sent_splits = sent_counts.view(ranks, -1).sum(1).tolist()
        assert exchange is not None
        exchange.wait()
        self._received_splits = counts.view(ranks, -1).sum(1).tolist()
        total = sum(self._received_splits)
        received = self._received[:total]
        dist.all_to_all_single(received, self._sent, self._received_splits, self._sent_splits)
        experts = torch.repeat_interleave(self._local_expert, counts, output_size=total)
        self._by_expert = torch.argsort(experts, stable=True)
        self.rows = torch.index_select(received, 0, self._by_expert, out=self._grouped[:total])
        self.counts = counts.view(ranks, -1).sum(0)
        return perf_counter_ns() - start

    def combine(self) -> int:
        self.line_up()
        start = perf_counter_ns()
        # Gathering rows by the inverse order is faster than index_copy_ by the order itself.
        total = len(self._by_expert)
        by_source = torch.empty_like(self._by_expert)
        by_source[self._by_expert] = torch.arange(total)
        answers = torch.index_select(self.rows, 0, by_source, out=self._received[:total])
        dist.all_to_all_single(self._sent, answers, self._sent_splits, self._received_splits)
        self._sent.mul_(self._weights.view(-1, 1)[self._slots].half())
        self.out.zero_().index_add_(0, self._tokens, self._sent)
        return perf_counter_ns() - start


class TunedGloo(Gloo):
    """The same code at its fastest: bound, with gloo's threads forbidden to preempt."""

    @contextlib.contextmanager
    def scheduling(self) -> Iterator[None]:
        schedule_gloo_threads(self._own_cores, os.SCHED_BATCH)
        yield
