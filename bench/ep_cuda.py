"""Times FP16 dispatch and combine among ranks that share one GPU, against its copy bandwidth and
against PyTorch. No link is crossed. Every result is checked. Prints Markdown."""

import argparse
import dataclasses
import os
import sys

import torch

from ep_cuda_ranks import Layer, Ranks
from ep_cuda_report import Row, baseline_report, own_report, verdicts
from ep_cuda_timing import copy_bandwidth
from ep_cuda_torch import measure_baseline
from ep_cuda_workload import GRAPH_BYTES, Shape, make_batches

# A warm figure says something only while much of a call's rows fit in an L2 cache.
WARM_BYTES = 128 << 20


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tokens", type=int, nargs="+", default=[1, 32, 128, 512, 4096], help="on each rank")
    add("--ranks", type=int, default=8)
    add("--hidden", type=int, default=5120)
    add("--top-k", type=int, default=6)
    add("--experts", type=int, default=64)
    add("--max-sms", type=int, help="for each rank (default: its share of the card)")
    add("--memory-limit", type=float, help="GiB for each rank (default: what the shapes need)")
    add("--no-torch", action="store_true", help="leave out both PyTorch baselines")
    add("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    add("--compile-mode", default="default", choices=["default", "max-autotune-no-cudagraphs"])
    return parser.parse_args()


def measure_shape(ranks: Ranks, shape: Shape) -> Row:
    batches = make_batches(shape, shape.calls)
    layer = Layer(ranks, shape, batches)
    row = Row(shape, layer.cold_dispatch(), layer.combine(), layer.combine(private=True))
    if shape.moved_bytes <= WARM_BYTES:
        row.warm_dispatch, row.warm_combine = layer.warm_dispatch(), layer.combine(warm=True)
    return row


def add_baselines(row: Row, stream: torch.cuda.Stream, options: argparse.Namespace) -> None:
    batches = make_batches(row.shape, row.shape.calls)
    row.eager = measure_baseline(stream, row.shape, batches, None)
    if not options.no_compile:
        row.compiled = measure_baseline(stream, row.shape, batches, options.compile_mode)


def host_times(ranks: Ranks, shape: Shape) -> tuple[float, float]:
    shape = dataclasses.replace(shape, ranks=len(ranks.comms), tokens=32)
    return Layer(ranks, shape, make_batches(shape, 1)).host_times()


def main() -> None:
    options = parse()
    # Each rank's stream needs a hardware queue. The driver reads this as it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and a torch that can use it.")
    shapes = [
        Shape(options.ranks, tokens, options.hidden, options.top_k, options.experts)
        for tokens in options.tokens
    ]
    # The rows of the graphs that are alive together, and their staging.
    memory_limit = max(4 * GRAPH_BYTES, *(3 * shape.padded_bytes for shape in shapes))
    if options.memory_limit:
        memory_limit = int(options.memory_limit * 2**30)

    streams = [torch.cuda.Stream() for _ in range(options.ranks)]
    bandwidth = copy_bandwidth(streams[0])
    alone = Ranks(streams[:1], options.max_sms, GRAPH_BYTES)
    host = {1: host_times(alone, shapes[0])}
    alone.close()

    ranks = Ranks(streams, options.max_sms, memory_limit)
    host[options.ranks] = host_times(ranks, shapes[0])
    rows = []
    for shape in shapes:
        rows.append(measure_shape(ranks, shape))
        print(rows[-1].summary(), file=sys.stderr)
    machine = f"{torch.cuda.get_device_name()}, {ranks.comms[0].sms} SMs a rank"
    ranks.close()
    print(own_report(machine, bandwidth, host, rows), end="\n\n", flush=True)

    if not options.no_torch:
        for row in rows:
            add_baselines(row, streams[0], options)
            print(f"T = {row.shape.tokens}: {row.eager}, {row.compiled}", file=sys.stderr)
        software = f"torch {torch.__version__} (compile mode: {options.compile_mode})"
        print(baseline_report(software, rows), end="\n\n")
    print("\n".join(verdicts(rows, bandwidth)))


if __name__ == "__main__":
    main()
