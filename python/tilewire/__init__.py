"""Dispatch and combine for mixture-of-experts models.

with tilewire.init() as comm:
    ep = tilewire.ExpertParallel(comm, num_experts=64, hidden=5120, top_k=6, dtype="float16")
    d = ep.dispatch(x, expert_ids, weights)
    out = ep.combine(run_experts(d.rows, d.counts), d)
"""

from ._core import (
    Communicator,
    DeviceArray,
    Dispatched,
    Event,
    ExpertParallel,
    Pending,
    Plan,
    Region,
    Scheduler,
    Task,
    Window,
    __version__,
    defer,
    describe_cuda,
    init,
    unique_id,
)
from ._errors import (
    Aborted,
    DeviceFault,
    Error,
    InvalidArgument,
    Mismatch,
    OutOfMemory,
    PeerLost,
    TaskFailed,
    Timeout,
)

__all__ = [
    "Aborted",
    "Communicator",
    "DeviceArray",
    "DeviceFault",
    "Dispatched",
    "Error",
    "Event",
    "ExpertParallel",
    "InvalidArgument",
    "Mismatch",
    "OutOfMemory",
    "PeerLost",
    "Pending",
    "Plan",
    "Region",
    "Scheduler",
    "Task",
    "TaskFailed",
    "Timeout",
    "Window",
    "__version__",
    "defer",
    "describe_cuda",
    "init",
    "unique_id",
]
