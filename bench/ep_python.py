"""Measures dispatch and combine from NumPy and torch, against C and against PyTorch on gloo.

Run it as: PYTHONPATH=build/python tilewire run -n 2 -- python bench/ep_python.py
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import tilewire as tw
from ep_python_contenders import Contender, FromC, FromNumPy, FromTorch, Gloo
from ep_python_workload import Array, Shape, Workload

SHAPES = [
    Shape(1, 5120, 6, 64),
    Shape(32, 5120, 6, 64),
    Shape(128, 5120, 6, 64),
    Shape(128, 7168, 8, 256),
    Shape(2048, 7168, 8, 256),
    *(Shape(tokens, 2048, 8, 64, "olmoe-1b-7b.jsonl") for tokens in (1, 32, 128)),
    *(Shape(tokens, 7168, 8, 256, "deepseek-v3-decode.json") for tokens in (32, 128)),
    Shape(128, 7168, 8, 256, "deepseek-v3-prefill.json"),
]
CONTENDERS: dict[str, type[Contender]] = {
    "C": FromC,
    "NumPy": FromNumPy,
    "torch": FromTorch,
    "gloo": Gloo,
}
BINDINGS = ["NumPy", "torch"]

TARGET_SPEEDUP = 30
TARGET_SPEEDUP_TOKENS = 128
TARGET_OVERHEAD_US = 1.5

Times = dict[str, Array]  # By contender: microseconds, as [round, dispatch or combine].


def start_gloo(comm: tw.Communicator) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as own, comm.window(4096) as window:
        window.put(comm.rank, 0, os.fsencode(own))
        comm.barrier()
        directory = os.fsdecode(bytes(window.get(0, 0, bytearray(window.nbytes)).rstrip(b"\0")))
        store = Path(directory, "store").as_uri()
        dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)
        dist.barrier()


def play(contender: Contender, workload: Workload, batch: int) -> tuple[int, int]:
    workload.select(batch)
    contender.x[...] = workload.x[workload.rank]
    contender.ids[...] = workload.ids[workload.rank]
    contender.weights[...] = workload.weights[workload.rank]
    dispatch = contender.dispatch()
    contender.comm.barrier()
    workload.run_experts(np.from_dlpack(contender.rows), np.from_dlpack(contender.counts))
    combine = contender.combine()
    contender.comm.barrier()
    return dispatch, combine


def measure(comm: tw.Communicator, workload: Workload, warmup: int, rounds: int) -> Times:
    """Interleaves the contenders. A round's time is its slowest rank's."""
    contenders = [(name, make(comm, workload.shape)) for name, make in CONTENDERS.items()]
    nanoseconds = np.zeros((len(contenders), warmup + rounds, 2), np.int64)
    for batch in range(warmup + rounds):
        for index in np.random.default_rng(batch).permutation(len(contenders)):
            name, contender = contenders[index]
            # An untimed round leaves the caches as this contender would, whoever ran before it.
            if workload.shape.tokens <= TARGET_SPEEDUP_TOKENS:
                play(contender, workload, 2 * batch)
            nanoseconds[index, batch] = play(contender, workload, 2 * batch + 1)
            answers, out = np.from_dlpack(contender.rows), np.from_dlpack(contender.out)
            last = batch == warmup + rounds - 1
            if not workload.verify(answers, out, contender.roundings, everything=last):
                raise SystemExit(f"wrong result from {name} on {workload.shape}, round {batch}")
            del answers, out
    dist.all_reduce(torch.from_numpy(nanoseconds), dist.ReduceOp.MAX)
    return dict(zip(CONTENDERS, nanoseconds[:, warmup:] / 1000, strict=True))


def label(shape: Shape) -> str:
    routing = Path(shape.routing_file or "uniform").stem
    return f"{routing:20} {shape.tokens:5} {shape.hidden:5} {shape.top_k:2} {shape.num_experts:4}"


LABEL_HEADING = f"{'routing':20} {'T':>5} {'H':>5} {'K':>2} {'E':>4}"


def speedup(times: Times, name: str) -> float:
    return float(np.median(times["gloo"].sum(axis=1)) / np.median(times[name].sum(axis=1)))


def print_times(shape: Shape, times: Times) -> None:
    totals = (np.percentile(times[name].sum(axis=1), [50, 99]) for name in CONTENDERS)
    cells = "".join(f"{f'{median:.1f} ({tail:.0f})':>20}" for median, tail in totals)
    ratios = "".join(f"{speedup(times, name):11.1f}x" for name in BINDINGS)
    print(label(shape) + cells + ratios, flush=True)


def overhead(times: Times, name: str) -> tuple[Array, Array]:
    """For dispatch and for combine: the median of the rounds' differences from C, and its error."""
    differences = times[name] - times["C"]
    # The percentiles either side of the middle that hold the true median 95 times in 100.
    spread = 98 / np.sqrt(len(differences))
    low, median, high = np.percentile(differences, [50 - spread, 50, 50 + spread], axis=0)
    return median, (high - low) / 2


def print_targets(results: dict[Shape, Times]) -> None:
    print("\nMicroseconds a call over C: median of the rounds' differences (95% interval)")
    calls = [f"{name} {call}" for name in BINDINGS for call in ("dispatch", "combine")]
    print(LABEL_HEADING + "".join(f"{call:>20}" for call in calls))
    for shape, times in results.items():
        pairs = (pair for name in BINDINGS for pair in zip(*overhead(times, name), strict=True))
        print(label(shape) + "".join(f"{f'{us:.2f} (+-{error:.2f})':>20}" for us, error in pairs))

    small = [times for shape, times in results.items() if shape.tokens <= TARGET_SPEEDUP_TOKENS]
    print()
    for name in BINDINGS:
        speedups = np.array([speedup(times, name) for times in small])
        print(
            f"{name}: at least {TARGET_SPEEDUP}x gloo up to {TARGET_SPEEDUP_TOKENS} tokens: "
            f"met on {np.sum(speedups >= TARGET_SPEEDUP)} of {len(small)} shapes "
            f"({speedups.min():.1f}x to {speedups.max():.1f}x)"
        )
        us, error = np.hstack([np.array(overhead(times, name)) for times in results.values()])
        met = np.sum(us + error <= TARGET_OVERHEAD_US)
        missed = np.sum(us - error > TARGET_OVERHEAD_US)
        print(
            f"{name}: at most {TARGET_OVERHEAD_US} us a call over C: met on {met} of {len(us)} "
            f"calls, missed on {missed}, within the noise on {len(us) - met - missed}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routing-dir", type=Path, help="also measure its recorded routing")
    parser.add_argument("--quick", action="store_true", help="5 + 20 rounds, up to 128 tokens")
    options = parser.parse_args()
    shapes = [
        shape
        for shape in SHAPES
        if (options.routing_dir or not shape.routing_file)
        and (not options.quick or shape.tokens <= TARGET_SPEEDUP_TOKENS)
    ]

    with tw.init() as comm:
        if any(shape.num_experts % comm.size for shape in shapes):
            parser.error(f"the gloo code cannot divide the experts among {comm.size} ranks")
        torch.set_num_threads(comm.threads)
        start_gloo(comm)
        if comm.rank == 0:
            print(f"{comm.size} ranks, float16, NumPy {np.__version__}, torch {torch.__version__}")
            print("Microseconds for dispatch plus combine: median (99th percentile)")
            ratios = "".join(f"{f'gloo/{name}':>12}" for name in BINDINGS)
            print(LABEL_HEADING + "".join(f"{name:>20}" for name in CONTENDERS) + ratios)
        results = {}
        for shape in shapes:
            warmup, rounds = (5, 20) if options.quick else (20, max(100, 500 // shape.tokens))
            workload = Workload(comm, shape, options.routing_dir, 2 * (warmup + rounds))
            results[shape] = measure(comm, workload, warmup, rounds)
            if comm.rank == 0:
                print_times(shape, results[shape])
        if comm.rank == 0:
            print_targets(results)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
