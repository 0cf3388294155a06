"""A reference Round on the GPU, so that results can be compared without waiting for them."""

import numpy as np
import torch

from gpu_jobs import GPU
from reference import Round, answer, as_numpy, convert


def upload(array):
    return convert(array, "torch").to(GPU)


def download(tensor):
    assert tensor.device == torch.device(GPU)
    return as_numpy(tensor.cpu(), "torch")


class GpuRound:
    def __init__(self, ep, seed=0, **options):
        self.ep = ep
        self.host = host = Round(ep, seed, **options)
        self.inputs = [upload(array) for array in host.own.arguments()]
        self.rows, self.counts, self.y = map(upload, (host.rows, host.counts, host.y))
        self.out, self.bound = map(upload, host.exact_out())

    def errors(self, d, out):
        """How many elements are wrong, as a tensor on the GPU."""
        wrong_rows = d.rows[: len(self.rows)] != self.rows
        wrong_out = ~((out - self.out).abs() <= self.bound)
        return wrong_rows.sum() + (d.counts != self.counts).sum() + wrong_out.sum()

    def dispatch(self, inputs=None):
        d = self.ep.dispatch(*(inputs or self.inputs))
        np.testing.assert_array_equal(download(d.counts), self.host.counts, strict=True)
        assert download(d.rows[: len(self.rows)]).tobytes() == self.host.rows.tobytes()
        return d

    def play(self, home="torch", inputs=None):
        """Dispatches and combines with the answers in `home`, and checks both results."""
        d = self.dispatch(inputs)
        y = {
            "rows": lambda: d.rows,
            "shared": lambda: self.ep.comm.empty(d.rows.shape, d.rows.dtype),
            "torch": lambda: torch.empty_like(d.rows),
        }[home]()
        y[: len(self.y)] = self.y
        out = self.ep.combine(y, d)
        self.ep.comm.synchronize()
        self.host.check_out(download(out))
        return d, out


class GpuLayer:
    """Dispatch, the reference's experts and combine, with nothing that waits for the GPU."""

    def __init__(self, ep):
        self.ep = ep
        experts = np.array([*ep.local_experts, 0])  # The last takes the padding.
        self.gains = upload(answer(np.ones((len(experts), 1), np.float32), experts))

    def answer(self, d):
        row = torch.arange(len(d.rows), device=GPU)
        expert = torch.searchsorted(d.counts.cumsum(0), row, right=True)
        return (d.rows * self.gains[expert]).to(d.rows.dtype)

    def __call__(self, x, ids, weights):
        d = self.ep.dispatch(x, ids, weights)
        return d, self.ep.combine(self.answer(d), d)
