"""Dispatch and combine for mixture-of-experts models.

with tilewire.init() as comm:
    ep = tilewire.ExpertParallel(comm, num_experts=64, hidden=5120, top_k=6, dtype="float16")
    d = ep.dispatch(x, expert_ids, weights)
    out = ep.combine(run_experts(d.rows, d.counts), d)
"""

from ._core import (
    Communicator,
    Dispatched,
    Event,
    ExpertParallel,
    Region,
    Window,
    __version__,
    init,
    unique_id,
)
from ._errors import Aborted, Error, InvalidArgument, Mismatch, OutOfMemory, PeerLost, Timeout

__all__ = [
    "Aborted",
    "Communicator",
    "Dispatched",
    "Error",
    "Event",
    "ExpertParallel",
    "InvalidArgument",
    "Mismatch",
    "OutOfMemory",
    "PeerLost",
    "Region",
    "Timeout",
    "Window",
    "__version__",
    "init",
    "unique_id",
]
