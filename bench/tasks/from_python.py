"""Times the scheduler from Python, beside the standard library's thread pool. Prints Markdown."""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import tilewire as tw

Inputs = Callable[[int], range]
Body = Callable[[int], None]
WIDTH = 64

PATTERNS: dict[str, Inputs] = {
    "chain": lambda task: range(max(task - 1, 0), task),
    "fan-out": lambda task: range(min(task, 1)),
    "stencil": lambda task: range(
        max(task - WIDTH - (task % WIDTH > 0), 0),
        max(task - WIDTH + 1 + (task % WIDTH < WIDTH - 1), 0) if task >= WIDTH else 0,
    ),
}


def in_order(graph: list[range], body: Body) -> None:
    for task in range(len(graph)):
        body(task)


def on_scheduler(scheduler: tw.Scheduler, graph: list[range], body: Body) -> None:
    tasks: list[tw.Task[None]] = []
    for task, inputs in enumerate(graph):
        tasks.append(scheduler.submit(body, task, after=tasks[inputs.start : inputs.stop]))
    scheduler.wait()


def on_pool(pool: ThreadPoolExecutor, graph: list[range], body: Body) -> None:
    """A pool starts tasks in order, so a task may block on earlier ones."""
    futures: list[Future[None]] = []

    def follow(task: int) -> None:
        for earlier in graph[task]:
            futures[earlier].result()
        body(task)

    for task in range(len(graph)):
        futures.append(pool.submit(follow, task))
    for future in reversed(futures):
        future.result()


def timed(run: Callable[[list[range], Body], None], graph: list[range]) -> tuple[float, list[int]]:
    """Microseconds for each task, and each task's depth as it found it."""
    depths = [0] * len(graph)

    def body(task: int) -> None:
        depths[task] += 1 + max(depths[graph[task].start : graph[task].stop], default=0)

    start = time.perf_counter()
    run(graph, body)
    return (time.perf_counter() - start) * 1e6 / len(graph), depths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer rounds and tasks")
    rounds, sizes = (3, [128]) if parser.parse_args().quick else (30, [128, 4096])

    with tw.init() as comm, tw.Scheduler(comm, 1) as one, tw.Scheduler(comm) as every:
        entrants: dict[str, Callable[[list[range], Body], None]] = {
            "plain loop": in_order,
            "1 worker": partial(on_scheduler, one),
            f"all {comm.threads}": partial(on_scheduler, every),
            "pool of 1": partial(on_pool, ThreadPoolExecutor(1)),
            f"pool of all {comm.threads}": partial(on_pool, ThreadPoolExecutor(comm.threads)),
        }
        print("## Tasks from Python\n")
        print("| µs a task |", " | ".join(entrants), "|\n| --- |" + " ---: |" * len(entrants))
        for size in sizes:
            for pattern, inputs in PATTERNS.items():
                graph = [inputs(task) for task in range(size)]
                _, expected = timed(in_order, graph)
                times: dict[str, list[float]] = {name: [] for name in entrants}
                for _ in range(rounds):
                    for name, run in entrants.items():
                        took, depths = timed(run, graph)
                        if depths != expected:
                            raise SystemExit(f"{name} gave a wrong result for the {pattern}")
                        times[name].append(took)
                medians = (f"{statistics.median(own):.2f}" for own in times.values())
                print(f"| {pattern} of {size} |", " | ".join(medians), "|")
        print()


if __name__ == "__main__":
    main()
