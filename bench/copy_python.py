"""Times asynchronous copies from Python against NumPy's own copy. Run it alone, on two cores."""

import statistics
import time
from collections.abc import Callable

import numpy as np

import tilewire as tw

TURNS = 30
BATCH = 16


def measure(comm: tw.Communicator, nbytes: int) -> dict[str, float]:
    """Median nanoseconds for each copy. The ways take turns, and each is checked."""
    count = BATCH if nbytes < 1 << 20 else 1
    sources = np.zeros((count, nbytes), np.uint8)
    targets = np.zeros_like(sources)
    pairs = list(zip(targets, sources, strict=True))
    pending: list[tw.Event] = []

    def with_numpy() -> None:
        for target, source in pairs:
            np.copyto(target, source)

    def singly() -> None:
        for target, source in pairs:
            comm.copy(target, source).wait()

    def submit() -> None:
        pending.extend(comm.copy(target, source) for target, source in pairs)

    ways: dict[str, Callable[[], None]] = {
        "np.copyto": with_numpy,
        "copy, wait": singly,
        "batch, wait": lambda: comm.copy_batch(pairs).wait(),
        "copy alone": submit,
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(TURNS):
        for name, way in ways.items():
            for timed in (False, True, True):
                sources += 1
                start = time.perf_counter_ns()
                way()
                elapsed = time.perf_counter_ns() - start
                while pending:
                    pending.pop().wait()
                if not np.array_equal(targets, sources):
                    raise SystemExit(f"wrong result from '{name}' with {nbytes} bytes")
                if timed:
                    times[name].append(elapsed / count)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    with tw.init() as comm:
        engine, reason = comm.start_copy_engine()
        rows = {nbytes: measure(comm, nbytes) for nbytes in (64, 4096, 1 << 20, 16 << 20)}
    print(f"Engine: {engine} {reason}\nMicroseconds for each copy\n")
    print(f"{'bytes':>10}", *(f"{name:>12}" for name in rows[64]))
    for nbytes, row in rows.items():
        print(f"{nbytes:>10}", *(f"{ns / 1000:>12.2f}" for ns in row.values()))


if __name__ == "__main__":
    main()
