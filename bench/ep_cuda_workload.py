"""Random batches of all ranks' tokens on a GPU, and the results that they must give."""

import dataclasses

import torch

# For a rank's padded rows in one graph, which bounds how many calls that holds.
GRAPH_BYTES = 1 << 30
MOST_CALLS = 256
# Tokens checked at once, which bounds the check's memory.
CHECK_TOKENS = 4096


@dataclasses.dataclass(frozen=True)
class Shape:
    ranks: int
    tokens: int  # On each rank.
    hidden: int
    top_k: int
    experts: int

    @property
    def routes(self) -> int:
        """Of all ranks. It is also the rows that one rank's dispatch is padded to."""
        return self.ranks * self.tokens * self.top_k

    @property
    def padded_bytes(self) -> int:
        return self.routes * self.hidden * 2

    @property
    def moved_bytes(self) -> int:
        """Read and written by all ranks in a dispatch or a combine: K + 1 rows a token."""
        return self.ranks * self.tokens * (self.top_k + 1) * self.hidden * 2

    @property
    def calls(self) -> int:
        return max(1, min(MOST_CALLS, GRAPH_BYTES // self.padded_bytes))


def random_rows(*extents: int) -> torch.Tensor:
    return torch.randn(extents, dtype=torch.float16, device="cuda")


class Batch:
    """The tokens of all ranks, in rank order. The rows are in expert order, and so by rank too."""

    def __init__(self, shape: Shape, y: torch.Tensor) -> None:
        tokens = shape.ranks * shape.tokens
        self.x = random_rows(tokens, shape.hidden)
        self.y = y
        scores = torch.randn(tokens, shape.experts, device="cuda").softmax(1)
        weights, self.ids = scores.topk(shape.top_k)
        # Exact in either type, so that each contender can take the one that suits it.
        self.half_weights = weights.half()
        self.weights = self.half_weights.float()

        order = self.ids.flatten().argsort(stable=True)
        self.sources = order // shape.top_k  # The token of each row.
        self.positions = order.argsort().view(tokens, shape.top_k)  # The row of each route.
        self.counts: list[int] = self.ids.flatten().bincount(minlength=shape.experts).tolist()

    def rows_of(self, experts: list[int]) -> slice:
        """Where the rows of these consecutive experts lie."""
        start = sum(self.counts[: experts[0]]) if experts else 0
        return slice(start, start + sum(self.counts[expert] for expert in experts))

    def check_rows(self, who: str, rows: torch.Tensor, part: slice = slice(None)) -> None:
        if not torch.equal(rows, self.x[self.sources[part]]):
            raise SystemExit(f"{who} gave wrong rows")

    def check_out(self, who: str, out: torch.Tensor) -> None:
        for start in range(0, len(self.x), CHECK_TOKENS):
            part = slice(start, start + CHECK_TOKENS)
            terms = self.y[self.positions[part]].float() * self.weights[part, :, None]
            # Half a unit each for the partial sums and the result, and as much again to spare.
            bound = terms.abs().sum(1) * 2**-9 + 2**-20
            if not ((out[part] - terms.sum(1)).abs() <= bound).all():
                raise SystemExit(f"{who} gave a wrong sum")


def make_batches(shape: Shape, count: int) -> list[Batch]:
    """Each `y` runs on into the next one's, which serves as its padding."""
    y = random_rows((count + 1) * shape.routes, shape.hidden)
    return [Batch(shape, y[call * shape.routes :]) for call in range(count)]
