"""Host arrays that export DLPack are read where they lie, and may be `out`."""

import gc
import sys
import weakref

import numpy as np
import pytest
from support.catalog import VARIANT, WITH_OUT, each_variant
from support.checks import assert_same_bits
from support.devices import CPU_DEVICES
from support.layouts import fortran, reversed_axes, sliced

import cyloss
from cyloss._plan import dlpack

CPU = CPU_DEVICES[-1]
needs_exporter = pytest.mark.skipif(np.__version__ < "2.1", reason="NumPy is the exporter here")


class Exporter:
    """Nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class OldExporter:
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@needs_exporter
@each_variant(WITH_OUT)
@pytest.mark.parametrize("kind", [Exporter, OldExporter])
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
