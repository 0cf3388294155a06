"""Arrays of any library and layout work, or are refused. None gives a wrong result."""

import ctypes
import tracemalloc
import types

import numpy as np
import pytest

import tilewire as tw
from reference import DTYPES, Round, as_numpy, assert_same_bits, convert, make_layer


def with_gaps(array):
    wide = np.zeros((2 * array.shape[0], 3 * array.shape[1]), array.dtype)[::2, 1::3]
    wide[...] = array
    return wide


def backwards(array):
    return array[::-1, ::-1].copy()[::-1, ::-1]


def unaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(
        array.shape
    )


def play_through(r, arrange, finish=lambda result: result):
    """A round in which every array, `out` too, has been through `arrange`."""
    d = r.ep.dispatch(*map(arrange, r.own.arguments()))
    assert_same_bits(finish(d.rows), r.rows)
    assert_same_bits(finish(d.counts), r.counts)
    r.check_out(finish(r.ep.combine(arrange(r.y), d)))
    return r.ep.combine(arrange(r.y), d, arrange(r.own.weights), arrange(np.zeros_like(r.own.x)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("layout", [with_gaps, np.asfortranarray, backwards, unaligned])
def test_numpy_arrays_may_have_any_layout(comm, layout):
    for dtype in DTYPES:
        r = Round(make_layer(comm, dtype=dtype))
        r.check_out(play_through(r, layout))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("layout", [with_gaps, np.asfortranarray])
def test_tensors_may_have_any_layout(comm, torch, layout):
    for dtype in DTYPES:
        r = Round(make_layer(comm, dtype=dtype))
        out = play_through(r, lambda a: convert(layout(a), "torch"), lambda t: as_numpy(t, "torch"))
        r.check_out(out, "torch")


@pytest.mark.ranks(2)
def test_inputs_may_be_broadcast_and_read_only(comm):
    r = Round(make_layer(comm))
    r.own.weights = np.broadcast_to(np.float32(0.25), r.own.ids.shape)
    r.own.ids = r.own.ids.astype(np.longlong)
    r.own.x.flags.writeable = r.y.flags.writeable = False
    r.play()


@pytest.mark.ranks(1)
def test_a_strided_input_is_not_copied(comm):
    r = Round(make_layer(comm, hidden=8192))
    x = with_gaps(r.own.x)
    tracemalloc.start()
    r.ep.dispatch(x, r.own.ids)
    assert tracemalloc.get_traced_memory()[1] < x.nbytes / 10


class Foreign:
    """An array of some other library: it has DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class ForeignWithNamespace(Foreign):
    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=lambda a: ForeignWithNamespace(np.from_dlpack(a)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("library", [Foreign, OldForeign])
def test_anything_with_dlpack_works_and_gives_numpy(comm, library):
    r = Round(make_layer(comm, dtype="float16"))
    r.check_out(play_through(r, lambda array: library(with_gaps(array))).array)


@pytest.mark.ranks(2)
def test_an_array_api_library_gets_its_own_arrays_back(comm):
    r = Round(make_layer(comm, dtype="float32"))
    r.check_out(play_through(r, ForeignWithNamespace, lambda result: result.array).array)


@pytest.mark.ranks(2)
def test_anything_with_the_buffer_protocol_works_and_gives_numpy(comm):
    r = Round(make_layer(comm, dtype="float32"))
    r.check_out(np.asarray(play_through(r, lambda array: memoryview(with_gaps(array)))))
    r.check_out(np.asarray(play_through(r, np.ctypeslib.as_ctypes)))


@pytest.mark.ranks(2)
def test_each_result_follows_its_own_input(comm, torch):
    r = Round(make_layer(comm))
    d = r.ep.dispatch(r.own.x, *r.own.arguments("torch")[1:])
    r.check_dispatched(d, "numpy")
    r.check_out(r.ep.combine(convert(r.y, "torch"), d), "torch")


@pytest.mark.ranks(2)
def test_a_torch_without_the_exchange_table_works(comm, torch):
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        del torch.Tensor.__dlpack_c_exchange_api__
    for dtype in DTYPES:
        r = Round(make_layer(comm, dtype=dtype))
        r.play("torch", in_place=True)
        Round(r.ep, tokens=(0, 0)).play("torch")
    with torch.no_grad():
        d = r.ep.dispatch(convert(r.own.x, "torch").requires_grad_(), r.own.ids)
    r.check_dispatched(d, "torch")


def expect_refusals(r, bad_x, bad_out):
    for x, cause in bad_x:
        with pytest.raises(tw.InvalidArgument, match=f"dispatch: .*{cause}"):
            r.ep.dispatch(x, r.own.ids)
    d = r.dispatch()
    for out, cause in bad_out:
        with pytest.raises(tw.InvalidArgument, match=f"combine: .*{cause}"):
            r.ep.combine(r.y, d, out=out)


@pytest.mark.ranks(1)
def test_an_array_whose_bytes_are_not_its_values_is_refused(comm):
    r = Round(make_layer(comm, dtype="float32"))
    x = r.own.x
    frozen = x.copy()
    frozen.flags.writeable = False
    swapped = x.astype(x.dtype.newbyteorder())
    bad_x = [
        (swapped, "x is byte-swapped"),
        (memoryview(swapped), "x is byte-swapped"),
        (Foreign(swapped), "BufferError"),
        (np.ma.masked_less(x, 0), "x is a masked array"),
        (x.astype(object), "x holds references"),
        (x.astype(np.complex64), "x has type complex64"),
        (x.view(np.uint32), "x has type uint32"),
        (memoryview(x.view(np.uint8)), "x has type uint8"),
        (ctypes.c_float(1), r"x must have 2 dimensions, but its shape is \[\]"),
    ]
    bad_out = [
        (frozen, "out is read-only"),
        (memoryview(frozen), "out is read-only"),
        (Foreign(frozen), "out is read-only"),
        (np.ma.masked_less(x, 0), "out is a masked array"),
        (np.lib.stride_tricks.as_strided(x, strides=(0, 4)), "out has elements that overlap"),
    ]
    expect_refusals(r, bad_x, bad_out)


@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
def test_a_tensor_whose_bytes_are_not_its_values_is_refused(comm, torch):
    r = Round(make_layer(comm, dtype="float32"))
    x = torch.from_numpy(r.own.x)
    bad_x = [
        (x.clone().requires_grad_(), r"x requires grad.*x\.detach\(\)"),
        (torch.complex(x, x).conj().imag, "x has its negative bit set"),
        (x.to("meta"), "x must be a dense tensor on the CPU.*device meta"),
        (x.to_sparse(), "x must be a dense tensor on the CPU.*sparse"),
        (torch.masked.masked_tensor(x, x > 0), "x is a MaskedTensor"),
        (torch._efficientzerotensor(x.shape), "x has a shape but no memory"),
        (x.to(torch.float8_e5m2), "x has type torch.float8_e5m2"),
        (x.to(torch.float8_e4m3fn), "x is float8_e4m3fn, but the layer"),
    ]
    bad_out = [
        (x.clone().requires_grad_(), "out requires grad"),
        (x[:1].expand(x.shape), "out has elements that overlap"),
    ]
    expect_refusals(r, bad_x, bad_out)


@pytest.mark.ranks(1)
def test_a_window_refuses_a_lazily_conjugated_or_negated_tensor(comm, torch):
    conjugate = torch.tensor([1 + 2j, 3 - 4j]).conj()
    with comm.window(conjugate.nbytes) as window:
        for tensor, bit in [(conjugate, "conjugate"), (conjugate.imag, "negative")]:
            for call in (window.put, window.get):
                with pytest.raises(tw.InvalidArgument, match=f"{bit} bit set"):
                    call(0, 0, tensor)
        window.put(0, 0, conjugate.resolve_conj())
        assert window.local.view(np.complex64).tolist() == [1 - 2j, 3 + 4j]


@pytest.mark.ranks(1)
def test_an_array_on_another_device_is_refused(comm):
    class OnGpu(Foreign):
        def __dlpack__(self, **_):
            capsule = self.array.__dlpack__()
            address_in = ctypes.pythonapi.PyCapsule_GetPointer
            address_in.restype = ctypes.c_void_p
            tensor = address_in(ctypes.py_object(capsule), b"dltensor")
            ctypes.c_int32.from_address(tensor + 8).value = 2  # DLTensor.device: CUDA
            return capsule

    r = Round(make_layer(comm, dtype="float32"))
    expect_refusals(r, [(OnGpu(r.own.x), "x is not in the CPU's memory")], [])


@pytest.mark.ranks(2)
def test_parameters_work_where_no_gradient_is_recorded(comm, torch):
    r = Round(make_layer(comm))
    x, ids, weights = r.own.arguments("torch")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            d = r.ep.dispatch(torch.nn.Parameter(x), ids, torch.nn.Parameter(weights))
            r.check_dispatched(d, "torch")
            r.check_out(r.ep.combine(r.y, d, out=torch.empty_like(x)), "torch")


@pytest.mark.ranks(1)
def test_autograd_notices_that_out_was_overwritten(comm, torch):
    r = Round(make_layer(comm, dtype="float32"))
    saved = torch.ones(r.own.x.shape)
    loss = (saved * torch.ones(1, requires_grad=True)).sum()
    r.ep.combine(r.y, r.dispatch(), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
