"""Ranks on several hosts, which are labels on loopback, and the formats that cross between them."""

import contextlib
import os
import socket
import sys
import time

import ml_dtypes
import numpy as np
import pytest

import tilewire as tw
from jobs import Job, fork, output_of, started
from reference import DTYPES, Round, as_numpy, assert_same_bits, convert, make_layer

FP8 = ml_dtypes.float8_e4m3fn
GROUP = 128
LIMITS = {"int8": np.float32(127), "fp8": np.float32(448)}


def run_on_hosts(hosts, body):
    """Runs `body(comm)` with rank r on the host `hosts[r]`. They join by an all-gather."""
    size = len(hosts)
    board = [fork.RawArray("B", 4096) for _ in hosts]
    together = fork.Barrier(size)

    def main(rank):
        def all_gather(sent):
            board[rank][: len(sent)] = sent
            together.wait()
            parts = [bytes(part[: len(sent)]) for part in board]
            together.wait()
            return parts

        os.environ.update(TILEWIRE_HOST=hosts[rank], TILEWIRE_INTERFACE="lo")
        with tw.init(rank=rank, size=size, all_gather=all_gather) as comm:
            return body(comm)

    with Job(size, main) as job:
        return job.results()


def quantise(rows, wire, width):
    """8-bit values, and a scale for each `width` of them, by the documented arithmetic."""
    rows = rows.astype(np.float32)
    peaks = np.maximum.reduceat(np.abs(rows), np.arange(0, rows.shape[1], width), axis=1)
    peaks[peaks == 0] = LIMITS[wire]
    products = rows * spread(LIMITS[wire] / peaks, width, rows)
    values = products.astype(FP8) if wire == "fp8" else np.rint(products).astype(np.int8)
    return values, peaks / LIMITS[wire]


def spread(scales, width, rows):
    return scales.repeat(width, axis=1)[:, : rows.shape[1]]


def test_ranks_know_their_hosts():
    places = run_on_hosts("baba", lambda comm: (comm.hosts, comm.host, comm.transport))
    assert places == [(2, host, "ucx/tcp") for host in (0, 1, 0, 1)]
    with tw.init() as comm:
        assert (comm.hosts, comm.host, comm.transport) == (1, 0, "shm")


@pytest.mark.parametrize("hosts", ["ab", "aabcb"])
def test_every_way_of_calling_matches_the_reference(hosts, kind):
    def body(comm):
        for seed, dtype in enumerate(DTYPES):
            ep = make_layer(comm, dtype=dtype, hidden=130, top_k=3)
            r = Round(ep, seed)
            r.play(kind)
            r.play(kind, in_place=True)

            pending = [ep.dispatch_start(*r.own.arguments(kind)) for _ in range(2)]
            d = pending[1].finish()
            combining = ep.combine_start(convert(r.y, kind), d)
            r.check_dispatched(pending[0].finish(), kind)
            r.check_out(combining.finish(), kind)

            origins, y = (convert(array, kind) for array in r.shuffled_answers())
            r.check_out(ep.combine(y, ep.plan(len(r.own.x), origins, r.own.weights)), kind)

    run_on_hosts(hosts, body)


def test_calls_cross_the_network_while_their_caller_is_away():
    ended = [fork.Event(), fork.Event()]

    def body(comm):
        r = Round(make_layer(comm, hidden=4096), tokens=[256, 256])
        if comm.rank == 1:
            d = r.dispatch()
            ended[0].set()
            r.check_out(r.ep.combine(r.y, d))
            ended[1].set()
            return
        pending = r.ep.dispatch_start(*r.own.arguments())
        ended[0].wait()
        d = pending.finish()
        r.check_dispatched(d)
        pending = r.ep.combine_start(r.y, d)
        ended[1].wait()
        r.check_out(pending.finish())

    run_on_hosts("ab", body)


def test_bad_calls_fail_every_host_and_break_nothing():
    def body(comm):
        r = Round(make_layer(comm))
        last = comm.rank == 2
        with pytest.raises(tw.InvalidArgument, match="rank 2: x must be an array"):
            r.ep.dispatch_start(None if last else r.own.x, r.own.ids).finish()
        with pytest.raises(tw.InvalidArgument, match="names token 5 of rank 0"):
            r.ep.plan(1, np.array([[0, 5, 0]] * last, int).reshape(-1, 3))
        with pytest.raises(tw.InvalidArgument, match="row 0 of rank 0 and row 0 of rank 2"):
            r.ep.plan(1, np.array([[0, 0, comm.rank % 2]]))
        for option in ({"wire": "int8"}, {"group_scales": True}, {"fp8_dispatch": True}):
            ep = make_layer(comm, **{"wire": "fp8", **(option if last else {})})
            with pytest.raises(tw.Mismatch, match=next(iter(option))):
                ep.dispatch(*r.own.arguments())
        r.play()

    run_on_hosts("aab", body)


def test_close_ends_started_calls_that_wait_for_another_host():
    closed = fork.Event()

    def body(comm):
        r = Round(make_layer(comm))
        if comm.rank == 0:
            pending = r.ep.dispatch_start(*r.own.arguments())
            time.sleep(0.05)
            comm.close()
            closed.set()
            with pytest.raises(tw.Aborted):
                pending.finish()
        else:
            closed.wait()
            with pytest.raises(tw.PeerLost):
                r.ep.dispatch_start(*r.own.arguments()).finish()

    run_on_hosts("ab", body)


@pytest.mark.parametrize("wire", ["int8", "fp8"])
def test_only_what_crosses_a_link_is_quantised_and_by_the_documented_arithmetic(wire):
    hosts = "aab"

    def body(comm):
        for group_scales in (False, True):
            options = {"wire": wire, "group_scales": group_scales, "dtype": "float32"}
            ep = make_layer(comm, num_experts=3, top_k=1, hidden=300, **options)
            r = Round(ep)
            d = ep.dispatch(r.own.x, r.own.ids)
            r.check_dispatched(d)
            out = ep.combine(d.rows, d)

            width = GROUP if group_scales else ep.hidden
            values, scales = quantise(r.own.x, wire, width)
            crossed = values.astype(np.float32) * spread(scales, width, values)
            far = np.array(list(hosts))[r.own.ids] != hosts[comm.rank]
            expected = np.where(r.own.ids < 0, 0, np.where(far, crossed, r.own.x))
            np.testing.assert_array_equal(out, expected)

    run_on_hosts(hosts, body)


@pytest.mark.parametrize("wire", ["int8", "fp8"])
@pytest.mark.parametrize(("hosts", "per_route"), [("abab", False), ("aa", True), ("aab", True)])
def test_quantised_sums_stay_within_their_bound(hosts, per_route, wire, kind):
    def body(comm):
        for seed, dtype in enumerate(DTYPES):
            options = {"wire": wire, "per_route": per_route, "group_scales": seed == 1}
            r = Round(make_layer(comm, dtype=dtype, hidden=300, top_k=4, **options), seed)
            out = as_numpy(r.ep.combine(convert(r.y, kind), r.dispatch(kind)), kind)
            exact, rounding = r.exact_out()
            sizes = np.abs(r.terms())
            peaks = sizes.max(axis=2, keepdims=True)
            # Half a step, and for INT8 the roundings of a product in float16.
            steps = peaks * 0.6 / 127 if wire == "int8" else sizes / 16 + peaks / 448 / 1024
            error = np.abs(out.astype(np.float64) - exact)
            assert np.all(error <= rounding + steps.sum(axis=1))
            assert np.any(error > rounding)

    run_on_hosts(hosts, body)


@pytest.mark.parametrize("hosts", ["a", "aa", "aab"])
def test_fp8_dispatch_gives_rows_and_scales_with_no_copy(hosts, kind):
    def body(comm):
        for seed, (dtype, hidden) in enumerate(zip(DTYPES, (300, 256, 5), strict=True)):
            ep = make_layer(comm, dtype=dtype, hidden=hidden, fp8_dispatch=True)
            r = Round(ep, seed)
            arguments = r.own.arguments(kind)
            d = ep.dispatch_start(*arguments).finish() if seed else ep.dispatch(*arguments)
            rows, scales = as_numpy(d.rows, kind), as_numpy(d.scales, kind)
            expected = quantise(r.rows, "fp8", GROUP)
            assert_same_bits(rows, expected[0])
            assert_same_bits(scales, expected[1])
            assert_same_bits(as_numpy(d.counts, kind), r.counts)
            assert rows.strides[0] % 32 == 0
            assert np.may_share_memory(rows, scales)

            d.take_rows()
            with pytest.raises(tw.InvalidArgument, match="take_rows"):
                _ = d.scales
            del rows
            r.check_out(ep.combine(convert(r.y, kind), d), kind)
            assert_same_bits(scales, expected[1])

        empty = ep.dispatch(*Round(ep, tokens=[0] * comm.size).own.arguments(kind))
        assert (tuple(empty.rows.shape), tuple(empty.scales.shape)) == ((0, 5), (0, 1))

    run_on_hosts(hosts, body)


@pytest.mark.full
def test_two_torchrun_agents_make_one_job(torch, tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, reference, tilewire as tw\n"
        "with tw.init() as comm:\n"
        "    reference.play_rounds(comm, count=4)\n"
        "    os.write(1, f'{comm.rank} is on {comm.host} of {comm.hosts}\\n'.encode())\n"
    )
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        master, root = (probe.getsockname()[1] for probe in probes)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={master}"]
    with contextlib.ExitStack() as stack:
        agents = [
            stack.enter_context(
                started(
                    [*torchrun, f"--node-rank={node}", tmp_path / "rank.py"],
                    TILEWIRE_HOST=f"node{node}",
                    TILEWIRE_ROOT=f"127.0.0.1:{root}",
                    TILEWIRE_TOKEN=os.fspath(tmp_path),
                )
            )
            for node in range(2)
        ]
        output = "".join(output_of(agent) for agent in agents)
    for rank in range(4):
        assert f"{rank} is on {rank // 2} of 2" in output
