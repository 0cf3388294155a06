"""Fits the cost model of docs/cost-model.md to launches that `tilewire_bench_mpi --save` recorded
between hosts, compares it with them, and projects it to larger jobs. Prints Markdown."""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# What TCP's payload is of an Ethernet frame, with timestamps and an MTU of 1,500.
FRAME_EFFICIENCY = 1448 / 1514
LANE_SLOTS = 4

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Call:
    """One dispatch or combine of 16-bit rows under uniform routing, as one rank sees it."""

    hosts: int
    members: int
    ranks_per_core: int
    gbits: float | None
    tokens: int
    hidden: int
    top_k: int
    experts: int
    kind: str  # "dispatch", "combine" or "int8 combine"

    def reach(self, tokens: int = 1) -> float:
        """The chance that any of so many tokens goes to a given host."""
        elsewhere = self.experts - self.experts // self.hosts
        miss = math.comb(elsewhere, self.top_k) / math.comb(self.experts, self.top_k)
        return 1 - miss**tokens

    @property
    def chunk_tokens(self) -> int:
        chunk_bytes = min(max((512 << 10) // (self.hosts - 1), 32 << 10), 250 << 10)
        routes = 12 * self.top_k if self.kind == "dispatch" else 0
        return max(1, chunk_bytes // (2 * self.hidden + routes))

    @property
    def chunks(self) -> int:
        return math.ceil(self.tokens / self.chunk_tokens)

    @property
    def messages(self) -> float:
        # Combine sends no empty chunk. Between two hosts, credits leave with chunks.
        sent = self.chunks * (1 if self.kind == "dispatch" else self.reach(self.chunk_tokens))
        credits = max(0, self.chunks - LANE_SLOTS) if self.hosts > 2 else 0
        return (self.hosts - 1) * (self.members + sent + credits)

    @property
    def link_bytes(self) -> float:
        row = self.hidden + 32 if self.kind == "int8 combine" else 2 * self.hidden
        token = self.reach() * row
        if self.kind != "dispatch":
            return (self.hosts - 1) * self.tokens * token
        notices = self.members * 4 * self.experts
        return (self.hosts - 1) * (self.tokens * (token + 12 * self.top_k) + notices)

    @property
    def work(self) -> Vector:
        """What a core is charged for: messages, bytes that cross, and bytes of rows on the host."""
        rows = self.tokens * (self.top_k + 1) * 2 * self.hidden
        return np.array([self.ranks_per_core * n for n in (self.messages, self.link_bytes, rows)])

    def microseconds(self, prices: Vector) -> float:
        core = float(self.work @ prices)
        if self.gbits is None:
            return core
        link = self.members * self.link_bytes * 8 / (FRAME_EFFICIENCY * self.gbits * 1e3)
        return max(core, link + core / (self.chunks * self.members))


def measured(path: Path) -> Iterator[tuple[Call, float]]:
    launch = json.loads(path.read_text())
    for result in launch["results"]:
        for kind, contender, timing in (
            ("dispatch", "shared", "dispatch"),
            ("combine", "shared", "combine"),
            ("int8 combine", "int8", "combine"),
        ):
            call = Call(
                result["hosts"],
                result["ranks"] // result["hosts"],
                result["ranks_per_core"],
                launch["gbits"],
                result["tokens"],
                result["hidden"],
                result["top_k"],
                result["num_experts"],
                kind,
            )
            yield call, result["contenders"][contender][timing]["median_us"]


def fit(points: list[tuple[Call, float]]) -> Vector:
    """The prices with the least relative error where the link is not the limit."""
    relative = np.array([call.work / time for call, time in points if call.gbits is None])
    return np.array(np.linalg.lstsq(relative, np.ones(len(relative)))[0], np.float64)


def print_table(heading: list[str], rows: list[list[object]]) -> None:
    lines: list[Sequence[object]] = [heading, ["---:"] * len(heading), *rows]
    for row in lines:
        print("|", " | ".join(map(str, row)), "|")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launches", type=Path, nargs="+", help="one of them on an unshaped link")
    points = [point for path in parser.parse_args().launches for point in measured(path)]
    prices = fit(points)
    print("### The cost model\n")
    print(f"A message costs {prices[0]:.1f} µs, a byte that crosses {prices[1] * 1e3:.2f} ns,")
    print(f"and a byte of rows on the host {prices[2] * 1e3:.3f} ns.\n")

    kinds = ["dispatch", "combine", "int8 combine"]
    cases: dict[Call, list[str]] = {}
    for call, time in points:
        predicted = call.microseconds(prices)
        cases.setdefault(replace(call, kind=""), []).append(
            f"{predicted:.0f} ({predicted / time - 1:+.0%})"
        )
    print("Predicted µs, and the error. The prices were fitted to the unshaped rows.\n")
    print_table(
        ["Gbit/s", "Hosts", "Tokens", *kinds],
        [
            [f"{c.gbits:g}" if c.gbits else "unshaped", f"{c.hosts} x {c.members}", c.tokens, *row]
            for c, row in cases.items()
        ],
    )

    print("Projections, in µs:\n")
    print_table(
        ["Ranks", "Gbit/s", "Tokens", "Messages", "MB sent", *kinds],
        [
            [
                f"{hosts} x 8",
                gbits,
                tokens,
                f"{call.messages:.0f}",
                f"{call.link_bytes / 1e6:.1f}",
                *(f"{replace(call, kind=kind).microseconds(prices):.0f}" for kind in kinds),
            ]
            for hosts in (8, 32)
            for gbits in (25, 100)
            for tokens in (32, 2048)
            for call in [Call(hosts, 8, 1, gbits, tokens, 7168, 8, 256, "dispatch")]
        ],
    )


if __name__ == "__main__":
    main()
