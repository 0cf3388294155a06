"""One round of an MoE layer, worked out in float64 by a process that sees every rank's batch."""

import dataclasses
import sys

import ml_dtypes
import numpy as np

import tilewire as tw

DTYPES = ["float16", "bfloat16", "float32"]


def convert(array, kind):
    """A NumPy array as an array of `kind` over the same memory."""
    if kind == "numpy":
        return array
    torch = sys.modules["torch"]
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_numpy(array, kind):
    """The reverse of convert(), which also checks that `array` is of `kind`."""
    if kind == "numpy":
        assert type(array) is np.ndarray
        return array
    torch = sys.modules["torch"]
    assert type(array) is torch.Tensor
    if array.dtype == torch.bfloat16:
        return array.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    if array.dtype == torch.float8_e4m3fn:
        return array.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
    return array.numpy()


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def answer(rows, experts):
    """What each row's expert makes of it. No two experts agree."""
    gain = (-1.0) ** experts * (1 + experts / 16)
    return (rows.astype(np.float64) * gain[..., None]).astype(rows.dtype)


@dataclasses.dataclass
class Batch:
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray

    def arguments(self, kind="numpy"):
        return [convert(array, kind) for array in (self.x, self.ids, self.weights)]


def make_layer(comm, **options):
    defaults = {"num_experts": 12, "hidden": 256, "top_k": 2, "dtype": "bfloat16"}
    return tw.ExpertParallel(comm, **{**defaults, **options})


class Round:
    """Batches that differ by `seed` and rank. `routes` gives each rank's ids in their place."""

    def __init__(self, ep, seed=0, tokens=None, routes=None):
        self.ep = ep
        self.batches = []
        for rank in range(ep.comm.size):
            random = np.random.default_rng([seed, rank])
            count = 32 + rank if tokens is None else tokens[rank]
            drawn = random.integers(-1, ep.num_experts, (count, ep.top_k))
            ids = drawn if routes is None else routes[rank]
            x = random.standard_normal((len(ids), ep.hidden)).astype(ep.dtype)
            self.batches.append(Batch(x, ids, random.uniform(-1, 1, ids.shape).astype(np.float32)))
        self.own = self.batches[ep.comm.rank]

        rows = [self.own.x[:0]]
        self.counts = np.zeros(len(ep.local_experts), np.int64)
        for index, expert in enumerate(ep.local_experts):
            for batch in self.batches:
                rows.append(batch.x[np.nonzero(batch.ids == expert)[0]])
                self.counts[index] += len(rows[-1])
        self.rows = np.concatenate(rows)
        self.y = answer(self.rows, np.repeat(np.array(ep.local_experts, int), self.counts))

    def shuffled_answers(self):
        """The source rank, token and slot of this rank's rows in a random order, and their `y`."""
        origins = [
            (rank, token, slot)
            for expert in self.ep.local_experts
            for rank, batch in enumerate(self.batches)
            for token, slot in np.argwhere(batch.ids == expert)
        ]
        order = np.random.default_rng(self.ep.comm.rank).permutation(len(origins))
        return np.array(origins, int).reshape(-1, 3)[order], self.y[order]

    def check_dispatched(self, d, kind="numpy"):
        assert_same_bits(as_numpy(d.counts, kind), self.counts)
        assert_same_bits(as_numpy(d.rows, kind), self.rows)

    def terms(self, weights=None):
        """[T, K, H]: each slot's weighted answer, in float64."""
        x, ids = self.own.x, self.own.ids
        weights = np.where(ids >= 0, self.own.weights if weights is None else weights, 0)
        return answer(x[:, None], ids).astype(np.float64) * weights.astype(np.float64)[..., None]

    def exact_out(self, weights=None):
        """The result in float64, and how far rounding may take each element from it."""
        terms = self.terms(weights)
        # Half a unit each for the partial sums and the result, and FP32's error for each term.
        info = ml_dtypes.finfo(self.own.x.dtype)
        relative = float(info.eps) + (self.ep.top_k + 1) * 2.0**-24
        absolute = float(info.smallest_subnormal) * self.ep.comm.size
        return terms.sum(axis=1), relative * np.abs(terms).sum(axis=1) + absolute

    def check_out(self, out, kind="numpy", weights=None):
        out = as_numpy(out, kind)
        assert (out.dtype, out.shape) == (self.own.x.dtype, self.own.x.shape)
        exact, bound = self.exact_out(weights)
        assert np.all(np.abs(out.astype(np.float64) - exact) <= bound)

    def dispatch(self, kind="numpy"):
        d = self.ep.dispatch(*self.own.arguments(kind))
        self.check_dispatched(d, kind)
        return d

    def play(self, kind="numpy", in_place=False):
        """Dispatches and combines, checks both results, and returns them."""
        d = self.dispatch(kind)
        if in_place:
            as_numpy(d.rows, kind)[...] = self.y
        out = self.ep.combine(d.rows if in_place else convert(self.y, kind), d)
        self.check_out(out, kind)
        return d, out


def play_rounds(comm, count=2, seed=0):
    ep = make_layer(comm)
    for index in range(count):
        Round(ep, seed + index).play(in_place=index % 2 == 1)
