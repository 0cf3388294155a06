"""The tables that ep_python.py prints, and the targets beside them."""

from collections.abc import Callable
from itertools import product

import numpy as np

from ep_python_workload import Array, Shape

BINDINGS = ["NumPy", "torch"]
BASELINES = ["gloo", "tuned gloo"]
CALLS = ["dispatch", "combine"]

TARGET_SPEEDUP = 30
TARGET_SPEEDUP_TOKENS = 128
TARGET_OVERHEAD_US = 1.5

Times = dict[str, Array]  # By contender: microseconds, as [turn, round, call].


def total(times: Times, name: str) -> tuple[float, float]:
    """The median and the 99th percentile of dispatch plus combine."""
    median, tail = np.percentile(times[name].sum(axis=-1), [50, 99])
    return median, tail


def speedup(times: Times, binding: str, baseline: str) -> float:
    return total(times, baseline)[0] / total(times, binding)[0]


def overhead(times: Times, binding: str, call: str) -> tuple[float, float]:
    """The median of the turns' differences from C, and how far off that may be."""
    differences = np.median(times[binding] - times["C"], axis=1)[:, CALLS.index(call)]
    # The percentiles either side of the middle that hold the true median 95 times in 100.
    spread = 98 / np.sqrt(len(differences))
    low, median, high = np.percentile(differences, [50 - spread, 50, 50 + spread])
    return median, (high - low) / 2


def print_table(
    title: str, results: dict[Shape, Times], cells: Callable[[Times], dict[str, str]]
) -> None:
    rows = [{"Routing, T x H": str(shape), **cells(times)} for shape, times in results.items()]
    widths = [max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]]
    print(f"\n{title}\n")
    for first, *rest in [list(rows[0]), ["-" * w for w in widths], *(r.values() for r in rows)]:
        print("|", " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), "|")
    print()


def print_report(results: dict[Shape, Times]) -> None:
    print_table(
        "Microseconds for dispatch plus combine: median (99th percentile)",
        results,
        lambda times: {name: "{:.1f} ({:.0f})".format(*total(times, name)) for name in times},
    )

    pairs = list(product(BINDINGS, BASELINES))
    print_table(
        f"Speed-up. Target: at least {TARGET_SPEEDUP}x up to {TARGET_SPEEDUP_TOKENS} tokens",
        results,
        lambda times: {" over ".join(pair): f"{speedup(times, *pair):.1f}x" for pair in pairs},
    )
    small = [times for shape, times in results.items() if shape.tokens <= TARGET_SPEEDUP_TOKENS]
    for pair in pairs:
        met = sum(speedup(times, *pair) >= TARGET_SPEEDUP for times in small)
        print(f"{' over '.join(pair)}: met on {met} of {len(small)} shapes")

    calls = list(product(BINDINGS, CALLS))
    print_table(
        f"Microseconds a call over C, with a 95% interval. Target: at most {TARGET_OVERHEAD_US}",
        results,
        lambda times: {" ".join(c): "{:.2f} +- {:.2f}".format(*overhead(times, *c)) for c in calls},
    )
    for call in calls:
        figures = [overhead(times, *call) for times in results.values()]
        met = sum(us + error <= TARGET_OVERHEAD_US for us, error in figures)
        missed = sum(us - error > TARGET_OVERHEAD_US for us, error in figures)
        unclear = len(figures) - met - missed
        print(f"{' '.join(call)}: met on {met} shapes, missed on {missed}, unclear on {unclear}")
