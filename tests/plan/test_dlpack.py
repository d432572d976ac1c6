"""Host arrays that export DLPack are read where they lie, and may be `out`."""

import ctypes
import gc
import struct
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from support.catalog import VARIANT, WITH_OUT, each_variant
from support.checks import assert_same_bits
from support.devices import CPU_DEVICES
from support.layouts import fortran, reversed_axes, sliced

import cyloss
import cyloss.special
from cyloss._plan import dlpack
from cyloss._plan.view import read_tensor

CPU = CPU_DEVICES[-1]
needs_exporter = pytest.mark.skipif(np.__version__ < "2.1", reason="NumPy is the exporter here")


class Exporter:
    """Nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class OldExporter:
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


class HandMadeExporter:
    """Lays out dlpack.h's DLTensor itself, so that old versions of NumPy are tested too."""

    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_char_p] * 2, ctypes.c_void_p)(
        ("PyCapsule_New", ctypes.pythonapi)
    )

    def __init__(self, array, code=None):
        code = code or {"i": 0, "u": 1, "f": 2, "b": 6}[array.dtype.kind]
        self.array, self.name = array, b"dltensor"
        self.axes = np.int64([array.shape, np.array(array.strides) // array.itemsize])
        shape, strides = (each.ctypes.data for each in self.axes)
        place = array.ctypes.data - 24, 1, 0  # the address before its offset, and the CPU
        layout = shape, 0 if array.flags.c_contiguous else strides, 24
        self.tensor = struct.pack(
            "PiiiBBHPPQ", *place, array.ndim, code, 8 * array.itemsize, 1, *layout
        )

    def __dlpack__(self):
        return self.new_capsule(self.tensor, self.name, None)


@each_variant(WITH_OUT)
@pytest.mark.parametrize(
    "kind",
    [
        HandMadeExporter,
        *(pytest.param(each, marks=needs_exporter) for each in (Exporter, OldExporter)),
    ],
)
def test_inputs_and_out(variant, kind):
    for layout in np.copy, fortran, sliced, reversed_axes:
        made = variant.make((3, 4, 5))
        made = made.but(prediction=layout(made.prediction))
        method = "grad" if variant.is_loss else "__call__"
        expected = made.run(CPU, method)
        out = kind(room := layout(np.zeros_like(expected)))
        target = None if made.target is None else kind(made.target)
        exported = made.but(prediction=kind(made.prediction), target=target, out=out)
        assert exported.run(CPU, method) is out
        assert_same_bits(room, expected)


@needs_exporter
def test_an_array_is_released_and_may_be_empty():
    for array in np.zeros((0, 3)), np.zeros(3):
        assert cyloss.softmax(Exporter(array)).shape == array.shape
    remains = weakref.ref(array)
    del array
    gc.collect()
    assert remains() is None


@needs_exporter
def test_refusals():
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        cyloss.softmax(np.zeros(3), out=Exporter(frozen))
    immutable = OldExporter(np.zeros(3))
    immutable.__array__ = lambda dtype=None, copy=None: frozen
    with pytest.raises(ValueError, match="out is read-only"):
        cyloss.softmax(np.zeros(3), out=immutable)
    with pytest.raises(TypeError, match="x has dtype complex128"):
        cyloss.softmax(Exporter(np.zeros(3, complex)))


@pytest.fixture(params=["with ml_dtypes", "without"])
def has_ml_dtypes(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    dlpack._bfloat16.cache_clear()
    yield request.param != "without"
    dlpack._bfloat16.cache_clear()


def test_bfloat16_without_pytorch(has_ml_dtypes):
    bits = np.uint16([0x4100, 0x4100])  # 8.0
    logits = HandMadeExporter(bits, code=4)
    assert cyloss.softmax(logits, out=logits) is logits
    assert bits.tolist() == [0x3F00] * 2  # 0.5


def test_a_bfloat16_tensor(has_ml_dtypes):
    torch, made = pytest.importorskip("torch"), VARIANT["sce"].make((37, 5))
    logits, loss = (
        torch.tensor(made.prediction).bfloat16().T.contiguous().T,
        cyloss.softmax_cross_entropy,
    )
    value, gradient = loss.value_and_grad(logits.float().numpy(), made.target)
    assert loss(logits, torch.tensor(made.target)) == value
    if has_ml_dtypes:
        assert loss.grad(logits, made.target).dtype.name == "bfloat16"
    else:
        with pytest.raises(TypeError, match="logits is bfloat16.*install ml_dtypes, or pass out"):
            loss.grad(logits, made.target)
        with pytest.raises(TypeError, match="hidden is bfloat16.*convert it to float32"):
            cyloss.linear_cross_entropy(logits, np.eye(5), made.target)
    with pytest.raises(ValueError, match=r"targets\[1\] is -1"):
        cyloss.binary_cross_entropy([0.5, 0.5], torch.tensor([1, -1]).bfloat16())
    assert loss.grad(logits, made.target, out=logits) is logits
    assert torch.equal(logits, torch.tensor(gradient).bfloat16())


def test_a_tensor_that_requires_grad_is_refused():
    torch = pytest.importorskip("torch")
    for dtype in torch.float32, torch.bfloat16:
        tensor = torch.zeros(3, dtype=dtype, requires_grad=True)
        with pytest.raises(TypeError, match="x cannot be made into an array.*detach"):
            cyloss.softmax(tensor)
        with pytest.raises(TypeError, match="out cannot be made into an array.*detach"):
            cyloss.softmax(tensor.detach(), out=tensor)


def test_a_tensor_is_left_as_it_was():
    torch = pytest.importorskip("torch")
    logits, labels, out = torch.zeros(2, 2), torch.tensor([0, 1]), torch.empty(2, 2)
    normalizer = torch.tensor([2.0])
    cyloss.softmax_cross_entropy.grad(logits, labels, normalizer=normalizer, out=out)
    assert out.tolist() == [[-0.25, 0.25], [0.25, -0.25]]
    cyloss.linear_cross_entropy(logits, out, labels)
    cyloss.special.softmax(logits)
    cyloss.special.logsumexp(logits, b=out.abs_())
    assert all(each.untyped_storage().resizable() for each in (logits, labels, normalizer, out))


def test_a_tensor_whose_memory_does_not_hold_its_values():
    torch = pytest.importorskip("torch")
    negated = torch.tensor([1000j]).conj().imag
    assert cyloss.sigmoid(negated).tolist() == [0]
    with pytest.raises(ValueError, match="out cannot be made into an array.*negated"):
        cyloss.sigmoid(np.zeros(1, np.float32), out=negated)
    two_tensor = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor
    freed, wrapper = torch.zeros(3)[1:], two_tensor(torch.zeros(3), torch.zeros(3))
    freed.untyped_storage().resize_(0)
    for empty in freed, wrapper, wrapper[1:], wrapper.bfloat16()[1:]:
        with pytest.raises(TypeError, match="x cannot be made into an array"):
            cyloss.sigmoid(empty)
        with pytest.raises(TypeError, match="out cannot be made into an array"):
            cyloss.sigmoid(np.zeros(len(empty), np.float32), out=empty)


def test_a_negated_view_on_a_gpu_is_refused():
    interface = {"typestr": "<f4", "shape": (2,), "data": (256, False), "version": 2}
    tensor = SimpleNamespace(__cuda_array_interface__=interface, is_neg=lambda: True)
    with pytest.raises(ValueError, match=r"x is a negated view.*x\.resolve_neg"):
        cyloss.sigmoid(tensor)


def test_a_tensor_on_another_kind_of_device_is_not_taken_for_the_hosts(monkeypatch):
    torch = pytest.importorskip("torch")
    export, rocm = torch.utils.dlpack.to_dlpack, 10

    def on_rocm(tensor):
        capsule = export(tensor)
        ctypes.c_int32.from_address(dlpack.capsule_address(capsule) + 8).value = rocm
        return capsule

    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", on_rocm)
    with pytest.raises(TypeError, match="DLPack device of type 10"):
        read_tensor("x", torch.zeros(3))
