"""tilewire's side of the GPU benchmark: ranks of one process, each on its own stream."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

import tilewire as tw
from ep_cuda_timing import Graph, Time, measure
from ep_cuda_workload import Batch, Shape

T = TypeVar("T")
Dispatched = tw.Dispatched[torch.Tensor]

TIMEOUT_SECONDS = 10
HOST_ROUNDS = 200


class Ranks:
    def __init__(
        self, streams: Sequence[torch.cuda.Stream], max_sms: int | None, memory_limit: int
    ) -> None:
        self.streams = streams
        unique_id = tw.unique_id()
        self.comms = self.in_threads(
            lambda rank: tw.init(
                TIMEOUT_SECONDS,
                rank=rank,
                size=len(streams),
                unique_id=unique_id,
                device="cuda:0",
                max_sms=max_sms,
                memory_limit=memory_limit,
            )
        )

    def in_threads(self, work: Callable[[int], T]) -> list[T]:
        """Runs `work(rank)` for all ranks at once, as calls outside a capture need."""

        def main(rank: int) -> T:
            with torch.cuda.stream(self.streams[rank]):
                return work(rank)

        torch.cuda.synchronize()
        with ThreadPoolExecutor(len(self.streams)) as pool:
            results = list(pool.map(main, range(len(self.streams))))
        torch.cuda.synchronize()
        return results

    def measure(self, work: Callable[[int], T], calls: int) -> tuple[Time, list[Graph[T]]]:
        """Captures `work(rank)` for one rank after another, and times the graphs together."""
        graphs = [
            Graph(stream, functools.partial(work, rank)) for rank, stream in enumerate(self.streams)
        ]
        return measure(graphs, calls, self.check), graphs

    def check(self) -> None:
        for comm in self.comms:
            comm.check()

    def close(self) -> None:
        for comm in self.comms:
            comm.close()


class Layer:
    """One layer on every rank. Each method checks what it has timed."""

    def __init__(self, ranks: Ranks, shape: Shape, batches: list[Batch]) -> None:
        self.ranks, self.shape, self.batches = ranks, shape, batches
        self.eps = ranks.in_threads(
            lambda rank: tw.ExpertParallel(
                ranks.comms[rank], shape.experts, shape.hidden, shape.top_k, "float16", shape.tokens
            )
        )
        self.dispatches: list[Graph[list[Dispatched]]] = []

    def own(self, rank: int, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[rank * self.shape.tokens : (rank + 1) * self.shape.tokens]

    def inputs(self, rank: int, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.own(rank, batch.x), self.own(rank, batch.ids), self.own(rank, batch.weights)

    def check_dispatched(self, rank: int, batch: Batch, d: Dispatched) -> None:
        experts = self.eps[rank].local_experts
        if d.counts.tolist() != [batch.counts[expert] for expert in experts]:
            raise SystemExit("dispatch gave wrong counts")
        part = batch.rows_of(experts)
        batch.check_rows("dispatch", d.rows[: part.stop - part.start], part)

    def cold_dispatch(self) -> Time:
        """Every call has a batch and a result of its own. The combines go on from these."""

        def work(rank: int) -> list[Dispatched]:
            return [self.eps[rank].dispatch(*self.inputs(rank, batch)) for batch in self.batches]

        elapsed, self.dispatches = self.ranks.measure(work, len(self.batches))
        for rank, graph in enumerate(self.dispatches):
            for batch, d in zip(self.batches, graph.result, strict=True):
                self.check_dispatched(rank, batch, d)
                answers = batch.y[batch.rows_of(self.eps[rank].local_experts)]
                d.rows[: len(answers)] = answers
        return elapsed

    def warm_dispatch(self) -> Time:
        """One batch over and over, with each result dropped before the next call."""

        def work(rank: int) -> Dispatched:
            inputs = self.inputs(rank, self.batches[0])
            for _ in self.batches[1:]:
                self.eps[rank].dispatch(*inputs)
            return self.eps[rank].dispatch(*inputs)

        elapsed, graphs = self.ranks.measure(work, len(self.batches))
        for rank, graph in enumerate(graphs):
            self.check_dispatched(rank, self.batches[0], graph.result)
        return elapsed

    def combine(self, *, warm: bool = False, private: bool = False) -> Time:
        """The answers lie in the dispatched rows or, if `private`, in torch's memory."""
        batches = self.batches[:1] if warm else self.batches
        outs = [torch.full_like(batch.x, torch.nan) for batch in batches]

        def work(rank: int) -> None:
            ep = self.eps[rank]
            for call in range(len(self.batches)):
                index = call % len(batches)
                batch, d = batches[index], self.dispatches[rank].result[index]
                y = d.rows
                if private:
                    y = batch.y[batch.rows_of(ep.local_experts).start :][: len(y)]
                ep.combine(y, d, out=self.own(rank, outs[index]))

        elapsed, _ = self.ranks.measure(work, len(self.batches))
        for batch, out in zip(batches, outs, strict=True):
            batch.check_out("combine", out)
        return elapsed

    def host_times(self) -> tuple[float, float]:
        """The median microseconds that a thread spends in an uncaptured dispatch, and combine."""

        def work(rank: int) -> tuple[float, float]:
            ep, inputs = self.eps[rank], self.inputs(rank, self.batches[0])
            dispatches, combines = [], []
            for _ in range(HOST_ROUNDS):
                start = time.perf_counter()
                d = ep.dispatch(*inputs)
                middle = time.perf_counter()
                ep.combine(d.rows, d)
                combines.append(time.perf_counter() - middle)
                dispatches.append(middle - start)
                del d
            ep.comm.synchronize()
            return statistics.median(dispatches) * 1e6, statistics.median(combines) * 1e6

        return max(self.ranks.in_threads(work))
