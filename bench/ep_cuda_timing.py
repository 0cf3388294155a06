"""Times work on a GPU by replaying graphs, one on each of several streams."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

WARM_UPS = 2
SAMPLES = 25
# Replays in one sample, which share the cost of starting and joining the streams.
REPLAYS = 4
# Holds the streams back for about 2 ms, in which the host launches every graph.
GATE_CYCLES = 4_000_000


@dataclasses.dataclass(frozen=True)
class Time:
    """Microseconds for one call."""

    median: float
    worst: float


class Graph(Generic[T]):
    """What `work` enqueues on `stream`, and its result, which each replay overwrites."""

    def __init__(self, stream: torch.cuda.Stream, work: Callable[[], T]) -> None:
        self.stream = stream
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.result = work()


def replay_together(graphs: Sequence[Graph[T]]) -> float:
    """Microseconds a replay, from before the first graph starts until the last has ended."""
    first = graphs[0].stream
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(first):
        torch.cuda._sleep(GATE_CYCLES)
    start.record(first)
    for graph in graphs[1:]:
        graph.stream.wait_event(start)
    for _ in range(REPLAYS):
        for graph in graphs:
            with torch.cuda.stream(graph.stream):
                graph.graph.replay()
    for graph in graphs[1:]:
        first.wait_stream(graph.stream)
    end.record(first)
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000 / REPLAYS


def measure(
    graphs: Sequence[Graph[T]], calls: int, check: Callable[[], None] = lambda: None
) -> Time:
    """Each graph holds `calls` calls. `check` follows every sample."""
    torch.cuda.synchronize()
    samples = []
    for _ in range(WARM_UPS + SAMPLES):
        samples.append(replay_together(graphs) / calls)
        check()
    return Time(statistics.median(samples[WARM_UPS:]), max(samples[WARM_UPS:]))


def copy_bandwidth(stream: torch.cuda.Stream) -> float:
    """Bytes read and written a microsecond, by the faster of a copy and a kernel that copies."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.neg(source)
    ways: list[Callable[[], torch.Tensor]] = [
        lambda: target.copy_(source),
        lambda: torch.neg(source, out=target),
    ]
    return 2 * int(source.nbytes) / min(measure([Graph(stream, way)], 1).median for way in ways)
