"""The batches that ep_python.py measures, the experts that answer them, and the checks."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tilewire as tw

Array = NDArray[Any]

X_VARIANTS = 61  # A prime, so that tokens and routing do not repeat together.
MAX_ROUTED_TOKENS = 16384  # For each rank. Larger batches cycle through fewer routings.
SAMPLED_COLUMNS = 16


@dataclass(frozen=True)
class Shape:
    tokens: int
    hidden: int
    top_k: int
    num_experts: int
    routing_file: str | None = None  # None: uniform routing.

    def __str__(self) -> str:
        routing = Path(self.routing_file or "uniform").stem
        return f"{routing}, {self.tokens} x {self.hidden}, top-{self.top_k} of {self.num_experts}"


def draw_routes(shape: Shape, routing_dir: Path, count: int) -> tuple[Array, Array]:
    """The ids and weights of `count` tokens."""
    command = [sys.executable, "-m", "tilewire", "bench", "routes", f"--count={count}"]
    command += [f"--tokens={shape.tokens}", f"--top-k={shape.top_k}"]
    command += [f"--experts={shape.num_experts}"]
    if shape.routing_file:
        command += [f"--routing={routing_dir / shape.routing_file}"]
    routes = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return np.array(routes["ids"], np.int64), np.array(routes["weights"], np.float32)


def answer_in_place(rows: Array, experts: Array) -> None:
    """Flips sign and fraction bits by a pattern of each row's expert: exact, and fast."""
    rows.view(np.uint16)[...] ^= ((experts * 40503 + 1) & 0x83FF).astype(np.uint16)[..., None]


class Workload:
    """Every rank can work out what every other sends."""

    def __init__(self, comm: tw.Communicator, shape: Shape, routing_dir: Path, batches: int):
        self.rank = comm.rank
        self.shape = shape
        per_rank = shape.num_experts // comm.size
        self.local_experts = np.arange(per_rank) + comm.rank * per_rank

        routings = min(batches, MAX_ROUTED_TOKENS // shape.tokens)
        layout = (routings, comm.size, shape.tokens, shape.top_k)
        ids, weights = draw_routes(shape, routing_dir, routings * comm.size * shape.tokens)
        self._ids, self._weights = ids.reshape(layout), weights.reshape(layout)
        size = (comm.size, shape.tokens + X_VARIANTS, shape.hidden)
        self._tokens = np.random.default_rng(0).standard_normal(size, np.float32).astype(np.float16)
        self.select(0)

    def select(self, batch: int) -> None:
        """Sets x, ids and weights, each with the rank as its first axis."""
        first = batch % X_VARIANTS
        self._batch = batch
        self.x = self._tokens[:, first : first + self.shape.tokens]
        self.ids = self._ids[batch % len(self._ids)]
        self.weights = self._weights[batch % len(self._ids)]

    def run_experts(self, rows: Array, counts: Array) -> None:
        answer_in_place(rows, np.repeat(self.local_experts, counts))

    def verify(self, answers: Array, out: Array, roundings: int, everything: bool) -> bool:
        """Checks a few columns of every row, or all. `roundings` to float16 may befall a sum."""
        step = SAMPLED_COLUMNS * (16 if everything else 1)
        sampled = self._batch * step % self.shape.hidden
        starts = range(0, self.shape.hidden, step) if everything else [sampled]
        return all(self._verify(answers, out, roundings, slice(c, c + step)) for c in starts)

    def _verify(self, answers: Array, out: Array, roundings: int, columns: slice) -> bool:
        source, token, slot = np.nonzero(np.isin(self.ids, self.local_experts))
        experts = self.ids[source, token, slot]
        order = np.argsort(experts, kind="stable")
        expected = self.x[source[order], token[order], columns]
        answer_in_place(expected, experts[order])

        rows = np.repeat(self.x[self.rank, :, None, columns], self.shape.top_k, axis=1)
        answer_in_place(rows, self.ids[self.rank])
        terms = rows.astype(np.float64) * self.weights[self.rank, ..., None]
        bound = roundings * (2.0**-11 * np.abs(terms).sum(axis=1) + 2.0**-24)
        error = np.abs(out[:, columns] - terms.sum(axis=1))
        return np.array_equal(answers[:, columns], expected) and bool(np.all(error <= bound))
