"""Rank 1 of two processes on one GPU. It stops itself before its second and third rounds."""

import signal
import sys

from gpu_jobs import join
from gpu_reference import GpuRound
from reference import make_layer

with join(60, rank=1, size=2, unique_id=bytes.fromhex(sys.argv[1])) as comm:
    ep = make_layer(comm)
    for seed in range(2):
        GpuRound(ep, seed).play(home=["rows", "torch"][seed])
        signal.raise_signal(signal.SIGSTOP)
