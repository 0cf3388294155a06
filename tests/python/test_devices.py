"""Choosing a device, on any machine. test_cuda.py has what needs a GPU."""

import sys

import pytest

import tilewire as tw
from jobs import run
from reference import play_rounds


def test_without_a_gpu_joining_says_why_and_the_cpu_still_works():
    source = """
import sys
import tilewire as tw

count, reason = tw.describe_cuda()
assert count == 0 and reason, (count, reason)
try:
    tw.init(device="cuda")
except tw.Error as error:
    assert reason in str(error), (reason, error)
else:
    sys.exit("it joined")
tw.init().barrier()
assert "torch" not in sys.modules
"""
    run([sys.executable, "-c", source], CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": 0}, "device must be a name"),
        ({"device": "tpu"}, "tpu"),
        ({"device": "cuda:first"}, "cuda:first"),
        ({"device": "cpu\0"}, "null character"),
        ({"max_sms": 0}, "max_sms is 0"),
        ({"memory_limit": -1}, "memory_limit is -1"),
        ({"memory_limit": "1G"}, "memory_limit must be an integer"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(tw.InvalidArgument, match=message):
        tw.init(**options)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_device_without_streams_synchronizes_but_takes_no_stream(device):
    with tw.init(device=device) as comm:
        assert (comm.device, comm.sms) == (device, 0)
        play_rounds(comm)
        comm.synchronize()
        with pytest.raises(tw.InvalidArgument, match="only a communicator on a GPU"):
            comm.set_stream(0)
        comm.abort()
        with pytest.raises(tw.Aborted):
            comm.synchronize()


def test_a_torch_device_names_one(torch):
    with tw.init(device=torch.device("cpu")) as comm:
        assert comm.device == "cpu"


def test_memory_limit_bounds_the_shared_memory():
    with tw.init(memory_limit=16 << 20) as comm:
        assert comm.empty(1 << 20, "uint8").nbytes == 1 << 20
        with pytest.raises(tw.OutOfMemory):
            comm.empty(32 << 20, "uint8")
