"""Dispatch and combine on a GPU: results, streams, graphs and failures."""

import functools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tilewire as tw
from jobs import need_gpu, started
from reference import DTYPES, make_layer

need_gpu()

import torch  # noqa: E402

from gpu_jobs import GPU, MEMORY_LIMIT, join, run_threads, streams  # noqa: E402
from gpu_reference import GpuLayer, GpuRound, download  # noqa: E402

LATE_SECONDS = 0.5
CYCLES_IN_10_MS = 20_000_000
# Rounds take their data from this many in turn, so that none repeats a recent one's.
VARIANTS = 7

in_both_modes = pytest.mark.parametrize("max_tokens", [None, 48], ids=["waits", "enqueues"])


def keep_stream_busy(milliseconds):
    torch.cuda._sleep(CYCLES_IN_10_MS * milliseconds // 10)


def dispatch_and_wait(ep, arguments):
    ep.dispatch(*arguments)
    ep.comm.synchronize()


def assert_device_is_usable():
    torch.cuda.synchronize()
    with join() as comm:
        GpuRound(make_layer(comm)).play()


@in_both_modes
@pytest.mark.parametrize("size", [1, 3, 8])
def test_results_match_the_reference(size, max_tokens):
    def body(comm, _):
        for dtype in DTYPES:
            r = GpuRound(make_layer(comm, dtype=dtype, top_k=3, max_tokens=max_tokens))
            for home in ("rows", "shared", "torch"):
                d, _ = r.play(home)
            assert len(d.rows) == (size * max_tokens * 3 if max_tokens else len(r.rows))

    run_threads(size, body)


@in_both_modes
def test_odd_routing_matches_the_reference(max_tokens):
    def body(comm, _):
        ep = make_layer(comm, num_experts=2, hidden=7, max_tokens=max_tokens)
        for home in ("rows", "torch"):
            GpuRound(ep, tokens=[0, 5, 1]).play(home)
            GpuRound(ep, tokens=[0, 0, 0]).play(home)
            GpuRound(ep, routes=[np.ones((48, 2), np.int32)] * 3).play(home)
            GpuRound(ep, routes=[np.full((4, 2), -1)] * 3).play(home)

    run_threads(3, body)


def test_strided_arguments_late_weights_and_out():
    def body(comm, _):
        r = GpuRound(make_layer(comm))
        x, ids, weights = r.inputs
        d = r.dispatch([torch.cat([x, x], 1)[:, : x.shape[1]], ids.T.contiguous().T])
        wide = torch.full((len(x), 2 * x.shape[1]), torch.nan, dtype=x.dtype, device=GPU)
        out, untouched = wide.chunk(2, 1)
        assert r.ep.combine(r.y, d, weights.double(), out) is out
        assert r.errors(d, out) == 0
        assert untouched.isnan().all()

    run_threads(2, body)


def test_the_options_reach_the_communicator():
    with join(device=torch.device(GPU), max_sms=4) as comm:
        assert (comm.device, comm.sms) == (GPU, 4)
        placement = torch.zeros(12, dtype=torch.int32, device=GPU)
        GpuRound(make_layer(comm, placement=placement)).play()
        with pytest.raises(tw.OutOfMemory):
            comm.empty(2 * MEMORY_LIMIT, torch.float16)
        with pytest.raises(tw.InvalidArgument, match="no windows"):
            comm.window(8)


def test_results_outlive_their_dispatch_and_their_communicator():
    with join() as comm:
        ep = make_layer(comm)
        r = GpuRound(ep)
        d = r.dispatch()
        rows, counts = d.rows, d.counts
        del d
        GpuRound(ep, seed=1).play()
    assert torch.equal(rows, r.rows)
    assert torch.equal(counts, r.counts)


def test_dropped_results_are_reused():
    with join() as comm:
        r = GpuRound(make_layer(comm, max_tokens=48))
        r.play("shared")
        used = comm.used_bytes
        for _ in range(20):
            r.play("shared")
        assert comm.used_bytes == used


def test_a_layer_with_max_tokens_does_not_wait_for_the_gpu():
    def body(comm, team):
        r = GpuRound(make_layer(comm, max_tokens=48))
        layer = GpuLayer(r.ep)
        layer(*r.inputs)  # Loading a kernel waits.
        comm.barrier()
        keep_stream_busy(300)
        asleep = torch.cuda.current_stream().record_event()
        results = layer(*r.inputs)
        assert not asleep.query()
        team.meet()
        comm.synchronize()
        assert torch.cuda.current_stream().query()
        assert r.errors(*results) == 0

    run_threads(2, body)


@pytest.mark.parametrize(("max_tokens", "rounds"), [(None, 100), (48, 1000)])
def test_calls_are_ordered_on_a_side_stream(max_tokens, rounds):
    def body(comm, _):
        layer = GpuLayer(make_layer(comm, max_tokens=max_tokens))
        variants = [GpuRound(layer.ep, seed) for seed in range(VARIANTS)]
        errors, held = 0, []
        for index in range(rounds):
            r = variants[index % VARIANTS]
            if index % comm.size == comm.rank:
                keep_stream_busy(10)
            inputs = [tensor.clone() for tensor in r.inputs]
            d = layer.ep.dispatch(*inputs)
            for tensor in inputs:
                tensor.fill_(99)
            y = layer.answer(d)
            out = layer.ep.combine(y, d)
            y.fill_(99)
            del inputs, y
            errors += r.errors(d, out)
            if index % 50 == 0:
                held.append((r, d, out))
        comm.synchronize()
        assert errors == 0
        assert sum(r.errors(d, out) for r, d, out in held) == 0

    run_threads(2, body)


def test_calls_follow_the_current_stream_as_it_changes():
    with join() as comm:
        r = GpuRound(make_layer(comm, max_tokens=48))
        y = torch.zeros(48 * 2, 256, dtype=r.y.dtype, device=GPU)
        y[: len(r.y)] = r.y
        r.play()
        with torch.cuda.stream(streams()[0]):
            keep_stream_busy(50)
            d = r.ep.dispatch(*[tensor.clone() for tensor in r.inputs])
        with torch.cuda.stream(streams()[1]):
            assert r.errors(d, r.ep.combine(y, d)) == 0


def test_graphs_replay_with_new_data_among_plain_calls():
    def body(comm, team):
        layer = GpuLayer(make_layer(comm, max_tokens=64))
        cases = []
        for tokens in (1, 8, 64):
            variants = [GpuRound(layer.ep, s, tokens=[tokens] * 3) for s in range(VARIANTS)]
            inputs = [tensor.clone() for tensor in variants[0].inputs]
            layer(*inputs)
            cases.append((variants, inputs, *team.capture(comm, functools.partial(layer, *inputs))))
        plain = [GpuRound(ep) for ep in (layer.ep, make_layer(comm))]

        errors = 0
        for index in range(1000):
            variants, inputs, graph, results = cases[index % 3]
            r = variants[index % VARIANTS]
            for target, source in zip(inputs, r.inputs, strict=True):
                target.copy_(source)
            team.replay(graph)
            if index % 10 == 0:
                plain[index // 10 % 2].play("rows")
            errors += r.errors(*results)
        comm.synchronize()
        assert errors == 0

    run_threads(3, body)


def test_a_graph_keeps_the_memory_that_its_capture_dropped():
    with join() as comm:
        r = GpuRound(make_layer(comm, max_tokens=48))
        layer = GpuLayer(r.ep)
        d, _ = layer(*r.inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = layer(*r.inputs)[1]
        others = [comm.empty(d.rows.shape, d.rows.dtype).fill_(7) for _ in range(4)]
        graph.replay()
        comm.synchronize()
        assert r.errors(d, out) == 0
        assert all((other == 7).all() for other in others)


def test_a_call_that_cannot_be_captured_says_so():
    with join() as comm:
        r = GpuRound(make_layer(comm))
        r.play()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            r.inputs[0].clone()
            with pytest.raises(tw.Error, match="max_tokens"):
                r.ep.dispatch(*r.inputs)
        r.play()


class Foreign:
    """An array of a library that tilewire knows only by DLPack, and that has its own stream."""

    def __init__(self, tensor, device=None):
        self.tensor = tensor
        self.device = device or tensor.__dlpack_device__()
        self.stream = torch.cuda.current_stream()

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        with torch.cuda.stream(self.stream):
            return self.tensor.__dlpack__(**options)


class ForeignWithNamespace(Foreign):
    def __array_namespace__(self):
        return torch


@pytest.mark.parametrize("kind", [Foreign, ForeignWithNamespace])
def test_other_arrays_are_ordered_by_the_stream_protocol(kind):
    producer, own, consumer = streams()[:3]
    with join() as comm:
        r = GpuRound(make_layer(comm, max_tokens=48))
        layer = GpuLayer(r.ep)
        y = layer.answer(layer(*r.inputs)[0])
        late = [torch.zeros_like(tensor) for tensor in r.inputs]
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            keep_stream_busy(50)
            inputs = [kind(a.copy_(b)) for a, b in zip(late, r.inputs, strict=True)]
        comm.set_stream(own.cuda_stream)
        with torch.cuda.stream(consumer):
            d = r.ep.dispatch(*inputs)
            out = r.ep.combine(kind(y), d)
            assert type(out) is (tw.DeviceArray if kind is Foreign else torch.Tensor)
            r.host.check_out(download(torch.from_dlpack(out)))
            assert torch.equal(torch.from_dlpack(d.counts), r.counts)


def test_empty_gives_a_tensor_or_something_to_import():
    with join() as comm:
        tensor = comm.empty((3, 5), torch.float32)
        assert (tensor.device, tensor.shape) == (torch.device(GPU), (3, 5))
        array = comm.empty((3, 5), "bfloat16")
        assert (array.shape, array.dtype, array.__dlpack_device__()) == ((3, 5), "bfloat16", (2, 0))
        torch.from_dlpack(array).fill_(2)
    assert torch.from_dlpack(array).sum() == 30


@in_both_modes
def test_a_bad_argument_on_one_rank_fails_the_call_on_all(max_tokens):
    def body(comm, _):
        r = GpuRound(make_layer(comm, max_tokens=max_tokens))
        x, ids, weights = r.inputs
        bad_ids = ids.clone()
        bad_ids[17, 1] = 12
        cases = [
            ((x.cpu(), ids), "x is in the CPU's memory, but the communicator is on cuda:0"),
            ((x, r.host.own.ids), "expert_ids is in the CPU's memory"),
            ((x, ids, Foreign(weights, (2, 9))), "weights is on cuda:9"),
            ((x.float(), ids), "float32"),
            ((x, bad_ids), "rank 1, token 17, slot 1 names expert 12"),
        ]
        if max_tokens:
            cases.append(((x.repeat(2, 1), ids.repeat(2, 1)), "max_tokens"))
        for arguments, message in cases:
            with pytest.raises(tw.InvalidArgument, match=message):
                dispatch_and_wait(r.ep, arguments if comm.rank == 1 else r.inputs)
            r.play()

    run_threads(3, body)


@in_both_modes
def test_layers_that_differ_are_a_mismatch(max_tokens):
    def body(comm, _):
        r = GpuRound(make_layer(comm, hidden=64 << comm.rank, max_tokens=max_tokens))
        with pytest.raises(tw.Mismatch):
            dispatch_and_wait(r.ep, r.inputs)
        GpuRound(make_layer(comm, max_tokens=max_tokens)).play()

    run_threads(2, body)


def test_a_cpu_communicator_refuses_a_gpu_tensor():
    with tw.init(device="cpu") as comm:
        x = torch.zeros(1, 256, dtype=torch.bfloat16, device=GPU)
        with pytest.raises(tw.InvalidArgument, match="x is not in the CPU's memory but on cuda:0"):
            make_layer(comm).dispatch(x, np.zeros((1, 2), np.int32))


def strand_a_kernel(action, timeout=10):
    """Rank 0 runs `action(comm)` while its kernel waits for rank 1, which launches none."""

    def body(comm, team):
        r = GpuRound(make_layer(comm, max_tokens=48))
        r.play()
        graph, _ = team.capture(comm, lambda: r.ep.dispatch(*r.inputs))
        if comm.rank == 0:
            graph.replay()
            action(comm)
        team.meet()
        with pytest.raises((tw.Aborted, tw.Timeout)):
            comm.barrier()

    run_threads(2, body, timeout=timeout)
    assert_device_is_usable()


def test_ctrl_c_ends_a_kernel_that_waits():
    def action(comm):
        start = time.monotonic()
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            comm.synchronize()
        torch.cuda.current_stream().synchronize()
        assert time.monotonic() - start < 0.3 + LATE_SECONDS

    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    strand_a_kernel(action)


def test_a_kernel_that_waits_meets_its_deadline():
    def action(comm):
        start = time.monotonic()
        torch.cuda.current_stream().synchronize()
        assert abs(time.monotonic() - start - comm.timeout) < LATE_SECONDS
        with pytest.raises(tw.Timeout):
            comm.check()

    strand_a_kernel(action, timeout=2)


def test_a_stopped_process_is_waited_for_and_a_killed_one_is_lost():
    unique_id = tw.unique_id()
    command = [sys.executable, Path(__file__).with_name("gpu_peer.py"), unique_id.hex()]

    def signal_once_stopped(number, seconds):
        _, status = os.waitpid(peer.pid, os.WUNTRACED)
        assert os.WIFSTOPPED(status), peer.stdout.read()
        threading.Timer(seconds, os.kill, [peer.pid, number]).start()
        return time.monotonic() + seconds

    with started(command) as peer:
        try:
            with join(30, rank=0, size=2, unique_id=unique_id) as comm:
                first, second = (GpuRound(make_layer(comm), seed) for seed in range(2))
                first.play("rows")
                resumed = signal_once_stopped(signal.SIGCONT, 1)
                second.play("torch")
                assert time.monotonic() > resumed - LATE_SECONDS

                killed = signal_once_stopped(signal.SIGKILL, 0.3)
                with pytest.raises(tw.PeerLost) as lost:
                    first.dispatch()
                assert lost.value.rank == 1
                # The driver tears the peer's context down before its sockets close.
                assert time.monotonic() < killed + 4 * LATE_SECONDS
        finally:
            peer.kill()
            print(peer.stdout.read())
    assert_device_is_usable()
