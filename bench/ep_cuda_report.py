"""The tables of the GPU benchmark."""

import dataclasses
from collections.abc import Iterable

from ep_cuda_timing import Time
from ep_cuda_torch import Baseline
from ep_cuda_workload import Shape

# The targets hold for this layer on an H100: ranks, H and K.
TARGET_LAYER = (8, 5120, 6)
COMBINE_MICROSECONDS = {32: 19, 128: 44}
LARGE_TOKENS, BANDWIDTH_SHARE = 4096, 0.8
EAGER_SPEEDUP, COMPILED_SPEEDUP = 2, 0.95


@dataclasses.dataclass
class Row:
    shape: Shape
    dispatch: Time
    combine: Time
    private_combine: Time
    warm_dispatch: Time | None = None
    warm_combine: Time | None = None
    eager: Baseline | None = None
    compiled: Baseline | None = None

    def summary(self) -> str:
        times = f"dispatch {self.dispatch.median:.1f} us, combine {self.combine.median:.1f} us"
        return f"T = {self.shape.tokens}: {times}"

    def share(self, time: Time, bandwidth: float) -> float:
        return self.shape.moved_bytes / time.median / bandwidth

    def speedups(self, baseline: Baseline) -> tuple[float, float, float]:
        """Of dispatch, of dispatch over a baseline that is given its plan, and of combine."""
        return (
            (baseline.plan + baseline.rows) / self.dispatch.median,
            baseline.rows / self.dispatch.median,
            baseline.sum / self.combine.median,
        )


def table(heading: list[str], rows: Iterable[list[str]]) -> str:
    body = list(rows)
    widths = [max(map(len, column)) for column in zip(heading, *body, strict=True)]
    lines = [heading, ["-" * (width - 1) + ":" for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.rjust, line, widths))} |" for line in lines)


def own_table(rows: list[Row], bandwidth: float) -> str:
    def cells(row: Row, cold: Time, warm: Time | None) -> list[str]:
        return [
            f"{cold.median:.1f} ({cold.worst:.1f})",
            f"{row.share(cold, bandwidth):.0%}",
            f"{warm.median:.1f}" if warm else "",
        ]

    return table(
        ["T", "dispatch", "of copy", "warm", "combine", "of copy", "warm", "private y"],
        (
            [
                str(row.shape.tokens),
                *cells(row, row.dispatch, row.warm_dispatch),
                *cells(row, row.combine, row.warm_combine),
                f"{row.private_combine.median:.1f}",
            ]
            for row in rows
        ),
    )


def baseline_table(rows: list[Row]) -> str:
    return table(
        ["T", "torch", "plan", "rows", "sum", "dispatch", "plan given", "combine"],
        (
            [
                str(row.shape.tokens),
                name,
                *(f"{time:.1f}" for time in dataclasses.astuple(baseline)),
                *(f"{speedup:.2f}x" for speedup in row.speedups(baseline)),
            ]
            for row in rows
            for name, baseline in (("eager", row.eager), ("compile", row.compiled))
            if baseline
        ),
    )


def verdicts(rows: list[Row], bandwidth: float) -> Iterable[str]:
    def verdict(target: str, misses: list[str]) -> str:
        return f"- {target}: {'MISSED by ' + ', '.join(misses) if misses else 'met'}"

    if (rows[0].shape.ranks, rows[0].shape.hidden, rows[0].shape.top_k) != TARGET_LAYER:
        return
    for row in rows:
        if limit := COMBINE_MICROSECONDS.get(row.shape.tokens):
            late = row.combine.median - limit
            target = f"combine at T = {row.shape.tokens} in {limit} us"
            yield verdict(target, [f"{late:.1f} us"] if late > 0 else [])
        if row.shape.tokens == LARGE_TOKENS:
            times = {"dispatch": row.dispatch, "combine": row.combine}
            slow = [name for name in times if row.share(times[name], bandwidth) < BANDWIDTH_SHARE]
            yield verdict(
                f"{BANDWIDTH_SHARE:.0%} of the copy bandwidth at T = {LARGE_TOKENS}", slow
            )
    for name, goal, baselines in (
        ("eager", EAGER_SPEEDUP, [(row, row.eager) for row in rows if row.eager]),
        ("compile", COMPILED_SPEEDUP, [(row, row.compiled) for row in rows if row.compiled]),
    ):
        misses = [
            f"{call} at {row.shape.tokens}"
            for row, baseline in baselines
            for call, speedup in zip(
                ("dispatch", "combine"), row.speedups(baseline)[::2], strict=True
            )
            if speedup < goal
        ]
        if baselines:
            yield verdict(f"{goal}x {name}, planning included", misses)


def own_report(
    machine: str, bandwidth: float, host: dict[int, tuple[float, float]], rows: list[Row]
) -> str:
    shape = rows[0].shape
    host_table = table(
        ["threads", "dispatch", "combine"],
        ([str(ranks), *(f"{time:.1f}" for time in times)] for ranks, times in host.items()),
    )
    return f"""\
{machine}. {shape.ranks} ranks on the one card, so no link is crossed.
FP16, H = {shape.hidden}, K = {shape.top_k}, E = {shape.experts}.
A copy reads and writes {bandwidth / 1e3:.0f} GB/s.

Median host microseconds in an uncaptured call. Threads wait for each other and for the GIL.

{host_table}

Median (worst) microseconds for all ranks together, by graph replay. Each call has its own batch,
except in the warm columns.

{own_table(rows, bandwidth)}"""


def baseline_report(software: str, rows: list[Row]) -> str:
    return f"""\
Median microseconds of {software}, then tilewire's speed-up over it.
Its dispatch is plan + rows; "plan given" counts its rows alone.

{baseline_table(rows)}"""
