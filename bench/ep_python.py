"""Measures dispatch and combine from NumPy and torch, against C and against PyTorch on gloo.

Run it as: PYTHONPATH=build/python tilewire run -n 2 -- python bench/ep_python.py
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import tilewire as tw
from ep_python_contenders import Contender, FromC, FromNumPy, FromTorch, Gloo, TunedGloo
from ep_python_report import TARGET_SPEEDUP_TOKENS, Times, print_report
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
    "tuned gloo": TunedGloo,
}

LEAD_IN_ROUNDS = 3
ROUNDS_A_TURN = 5
BATCHES_A_TURN = LEAD_IN_ROUNDS + ROUNDS_A_TURN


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


def take_turn(name: str, contender: Contender, workload: Workload, turn: int, last: bool) -> Array:
    """The nanoseconds of each checked round, as [round, call]."""
    # Untimed rounds leave the caches as this contender would, whoever ran before. Nothing of a
    # large batch stays in them anyway.
    lead_in = LEAD_IN_ROUNDS if workload.shape.tokens <= TARGET_SPEEDUP_TOKENS else 0
    batches = range(turn * BATCHES_A_TURN + LEAD_IN_ROUNDS - lead_in, (turn + 1) * BATCHES_A_TURN)
    times = []
    with contender.scheduling():
        for batch in batches:
            times.append(play(contender, workload, batch))
            answers, out = np.from_dlpack(contender.rows), np.from_dlpack(contender.out)
            if not workload.verify(
                answers, out, contender.roundings, last and batch == batches[-1]
            ):
                raise SystemExit(f"wrong result from {name} on {workload.shape}, batch {batch}")
            del answers, out  # The next round must be free to reuse their memory.
    return np.array(times[lead_in:])


def measure(comm: tw.Communicator, workload: Workload, warmup: int, turns: int) -> Times:
    """Interleaves the contenders in short turns. A round's time is its slowest rank's."""
    contenders = [(name, make(comm, workload.shape)) for name, make in CONTENDERS.items()]
    total = warmup + turns
    nanoseconds = np.zeros((len(contenders), total, ROUNDS_A_TURN, 2), np.int64)
    for turn in range(total):
        for index in np.random.default_rng(turn).permutation(len(contenders)):
            name, contender = contenders[index]
            nanoseconds[index, turn] = take_turn(name, contender, workload, turn, turn == total - 1)
    dist.all_reduce(torch.from_numpy(nanoseconds), dist.ReduceOp.MAX)
    return dict(zip(CONTENDERS, nanoseconds[:, warmup:] / 1000, strict=True))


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
        results: dict[Shape, Times] = {}
        for shape in shapes:
            if comm.rank == 0:
                print(f"[{len(results) + 1}/{len(shapes)}] {shape}", file=sys.stderr)
            warmup, turns = (1, 4) if options.quick else (4, max(20, 100 // shape.tokens))
            workload = Workload(comm, shape, options.routing_dir, BATCHES_A_TURN * (warmup + turns))
            results[shape] = measure(comm, workload, warmup, turns)
        if comm.rank == 0:
            print(f"{comm.size} ranks, float16, NumPy {np.__version__}, torch {torch.__version__}")
            print_report(results)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
