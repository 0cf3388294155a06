"""PyTorch's side of the GPU benchmark: all ranks' tokens at once, with no ranks to wait for."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ep_cuda_timing import Graph, measure
from ep_cuda_workload import Batch, Shape

T = TypeVar("T")


def plan(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The token of each row, the row of each route, and where each expert's rows end."""
    # Narrow keys save passes of the radix sort.
    narrow = torch.uint8 if experts < 256 else torch.int32
    keys, order = ids.flatten().to(narrow).sort(stable=True)
    rows = torch.arange(len(order), device=ids.device)
    positions = torch.empty_like(order).scatter_(0, order, rows)
    ends = torch.searchsorted(keys, torch.arange(experts, device=ids.device).to(narrow), right=True)
    return order // ids.shape[1], positions.view(ids.shape), ends


def gather_rows(x: Tensor, sources: Tensor) -> Tensor:
    return x.index_select(0, sources)


def scatter_rows(x: Tensor, positions: Tensor) -> Tensor:
    rows = x.new_empty(positions.numel(), x.shape[1])
    rows[positions] = x[:, None]
    return rows


def sum_by_bag(y: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    return torch.nn.functional.embedding_bag(positions, y, mode="sum", per_sample_weights=weights)


def sum_by_product(y: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    rows = y.index_select(0, positions.flatten()).unflatten(0, positions.shape)
    return torch.bmm(weights[:, None], rows)[:, 0]


def sum_to_fuse(y: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    return (y[positions].float() * weights[:, :, None].float()).sum(1).to(y.dtype)


@dataclasses.dataclass(frozen=True)
class Baseline:
    """Median microseconds of the fastest way, with a batch and a result for each call."""

    plan: float
    rows: float
    sum: float


def measure_baseline(
    stream: torch.cuda.Stream, shape: Shape, batches: list[Batch], mode: str | None
) -> Baseline:
    """`mode` is torch.compile's, or None for eager."""
    torch.compiler.reset()

    def made(function: Callable[..., T]) -> Callable[..., T]:
        if mode is None:
            return function
        compiled: Callable[..., T] = torch.compile(function, mode=mode, dynamic=False)
        return compiled

    def time(call: Callable[[Batch], T], check: Callable[[Batch, T], None]) -> float:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            call(batches[0])  # Compiles, tunes and loads, which a capture forbids.
        graph = Graph(stream, lambda: [call(batch) for batch in batches])
        elapsed = measure([graph], len(batches))
        for index in (0, -1):
            check(batches[index], graph.result[index])
        return elapsed.median

    def check_plan(batch: Batch, result: tuple[Tensor, Tensor, Tensor]) -> None:
        if not (torch.equal(result[0], batch.sources) and torch.equal(result[1], batch.positions)):
            raise SystemExit("torch gave a wrong plan")

    def check_rows(batch: Batch, rows: Tensor) -> None:
        batch.check_rows("torch", rows)

    def time_sum(function: Callable[..., Tensor]) -> float:
        return time(
            lambda batch: function(batch.y[: shape.routes], batch.positions, batch.half_weights),
            lambda batch, out: batch.check_out("torch", out),
        )

    planner, gather, scatter = made(plan), made(gather_rows), made(scatter_rows)
    sums = [sum_by_bag, sum_by_product] if mode is None else [made(sum_to_fuse)]
    return Baseline(
        plan=time(lambda batch: planner(batch.ids, shape.experts), check_plan),
        rows=min(
            time(lambda batch: gather(batch.x, batch.sources), check_rows),
            time(lambda batch: scatter(batch.x, batch.positions), check_rows),
        ),
        sum=min(map(time_sum, sums)),
    )
