"""Other libraries' arrays, streams and devices."""

from importlib.util import find_spec

import numpy as np
import pytest
import standin
from pycuda import driver, gpuarray
from support import gpu
from support.catalog import VARIANT, VARIANTS, each_variant, weights
from support.checks import assert_between, assert_same_bits, check, expected
from support.layouts import fortran

import cyloss
from cyloss.cuda import _device

CALL = VARIANT["sce"].make((9, 131))
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


class Foreign:
    """Another library's view of a device array. It cannot be read through NumPy."""

    def __init__(self, array, **changes):
        self.owner = gpu.upload(array)
        self.__cuda_array_interface__ = {**self.owner.__cuda_array_interface__, **changes}
        if array.flags.c_contiguous:
            self.__cuda_array_interface__["strides"] = None

    def __array__(self, dtype=None, copy=None):
        raise TypeError("no implicit copy to the host")


def like_cupy(array, stream=LEGACY_STREAM):
    foreign = Foreign(array, descr=array.dtype.descr, stream=stream)
    foreign.dtype = array.dtype
    return foreign


def like_torch(array):
    foreign = Foreign(array, version=2)
    foreign.dtype = f"torch.{array.dtype.name}"
    return foreign


def like_torch_2_5(array):
    """It exports bfloat16 as float16."""
    foreign = like_torch(array)
    if array.dtype.name == "bfloat16":
        foreign.__cuda_array_interface__["typestr"] = "<f2"
    return foreign


def assert_right(call, value, gradient):
    value_range, gradient_range = expected(call)
    assert_between(value, value_range, "value")
    assert_between(gradient, gradient_range, "gradient")


@pytest.mark.parametrize("wrap", [like_cupy, like_torch, like_torch_2_5])
@pytest.mark.parametrize("layout", [np.copy, fortran])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_foreign_arrays_go_in_and_are_written_to(wrap, layout, dtype):
    call = VARIANT["sce"].make((9, 131), np.dtype(dtype))
    logits, labels = wrap(layout(call.prediction)), wrap(call.target)
    value, gradient = cyloss.softmax_cross_entropy.value_and_grad(logits, labels)
    assert isinstance(gradient, gpuarray.GPUArray)
    assert_right(call, value, gpu.download(gradient).view(dtype))
    assert cyloss.softmax_cross_entropy.grad(logits, labels, out=logits) is logits
    assert_right(call, value, gpu.download(logits.owner))


@pytest.mark.parametrize("layout", [np.copy, fortran])
def test_a_result_is_an_ordinary_gpuarray(layout):
    with gpu.current():
        logits = gpuarray.to_gpu(layout(CALL.prediction))
        value, gradient = cyloss.softmax_cross_entropy.value_and_grad(logits, CALL.target)
        assert_right(CALL, value, gradient.get())
        assert_same_bits((gradient * 2).get(), gradient.get() * 2)
        assert_same_bits(gradient.copy().get(), gradient.get())
        del logits, gradient


def test_a_result_is_the_next_calls_input_and_outlives_it():
    log_probabilities = cyloss.log_softmax(gpu.upload(CALL.prediction))
    before = gpu.download(log_probabilities)
    call = VARIANT["nll"].make(before.shape).but(prediction=before)
    value, gradient = cyloss.nll_loss.value_and_grad(log_probabilities, call.target, **call.options)
    assert_right(call, value, gpu.download(gradient))
    assert_same_bits(gpu.download(log_probabilities), before)


@pytest.mark.parametrize("late", ["logits", "labels", "sample_weight", "out"])
def test_a_call_waits_for_each_producers_stream(late):
    call = CALL.but(sample_weight=weights(9))
    final = {"logits": call.prediction, "labels": call.target, "sample_weight": weights(9)}
    final["out"] = np.ones_like(call.prediction)
    arrays = {name: like_cupy(array) for name, array in final.items()}
    with gpu.current():
        stream = driver.Stream(gpu.NON_BLOCKING)
        arrays[late] = like_cupy(np.zeros_like(final[late]), stream.handle)
        address, _ = arrays[late].__cuda_array_interface__["data"]
        driver.memcpy_htod_async(address, final[late], stream)
    value, out = cyloss.softmax_cross_entropy.value_and_grad(
        arrays.pop("logits"), arrays.pop("labels"), **arrays
    )
    with gpu.current():
        stream.synchronize()
        del stream
    assert_right(call, value, gpu.download(out.owner))


@pytest.mark.parametrize("stream", [None, LEGACY_STREAM, PER_THREAD_STREAM])
def test_the_default_streams_have_numbers_and_no_handles(stream):
    value = cyloss.softmax_cross_entropy(like_cupy(CALL.prediction, stream), CALL.target)
    assert_between(value, expected(CALL)[0], "value")


@each_variant(VARIANTS)
def test_numpy_arrays_are_copied_there_and_back(variant):
    options = {"reduction": "none"} if variant.is_loss else {}
    call = variant.make((3, 6, 19), axis=1, **options)
    check(gpu.GpuFromHost(), call)
    check(gpu.GpuFromHost(), call.but(prediction=fortran(call.prediction)))


def test_host_labels_and_weights_may_accompany_a_device_prediction():
    call = VARIANT["sce_smooth"].make((9, 131), sample_weight=weights(9).tolist())
    value, gradient = cyloss.softmax_cross_entropy.value_and_grad(
        gpu.upload(call.prediction), call.target.tolist(), **call.options
    )
    assert_right(call, value, gpu.download(gradient))


@pytest.mark.parametrize(
    ("on_device", "options", "fragment"),
    [
        ("labels", {}, "labels is on a GPU"),
        ("logits", {"device": "cpu"}, "logits is on a GPU"),
        ("logits", {"out": np.empty_like(CALL.prediction)}, "out must be where logits is"),
    ],
)
def test_nothing_moves_to_the_host_unasked(on_device, options, fragment):
    arrays = {"logits": CALL.prediction, "labels": CALL.target}
    arrays[on_device] = gpu.upload(arrays[on_device])
    with pytest.raises(ValueError, match=fragment):
        cyloss.softmax_cross_entropy.grad(*arrays.values(), **options)


def test_a_host_pointer_in_the_interface_is_refused():
    liar = gpu.DeviceArray(CALL.prediction, CALL.prediction.ctypes.data, None)
    with pytest.raises(ValueError, match="logits"):
        cyloss.softmax_cross_entropy(liar, CALL.target)
    check(gpu.Gpu(), CALL)


def test_a_device_that_does_not_exist_is_named():
    index = driver.Device.count()
    with pytest.raises(RuntimeError, match=f"cuda:{index}"):
        cyloss.softmax(CALL.prediction, device=f"cuda:{index}")


@pytest.mark.standin
def test_a_call_runs_on_the_gpu_that_holds_its_arrays():
    with gpu.current(0):
        check(gpu.Gpu(1), CALL)
        assert driver.Context.get_device() == gpu.hardware(0)
    check(gpu.GpuFromHost(1), CALL)


@pytest.mark.standin
@pytest.mark.parametrize(("current", "asked", "used"), [(1, "cuda", 1), (1, "cuda:0", 0)])
def test_host_arrays_go_to_the_current_device(current, asked, used):
    cyloss.cuda.empty_cache()
    with gpu.current(current), standin.free_memory(0, 1 - used):
        assert (cyloss.softmax(np.zeros(4), device=asked) == 0.25).all()


@pytest.mark.standin
def test_arrays_on_two_gpus_are_refused():
    logits = gpu.upload(CALL.prediction, 0)
    with pytest.raises(ValueError, match="labels"):
        cyloss.softmax_cross_entropy(logits, gpu.upload(CALL.target, 1))
    with pytest.raises(ValueError, match="out"):
        cyloss.softmax(logits, out=gpu.upload(CALL.prediction, 1))
    with pytest.raises(ValueError, match="cuda:1"):
        cyloss.softmax(logits, device="cuda:1")
    check(gpu.Gpu(), CALL)


if find_spec("cupy"):

    @pytest.mark.real_gpu
    def test_cupy():
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            logits, labels = cupy.asarray(CALL.prediction) * 1, cupy.asarray(CALL.target)
            value, gradient = cyloss.softmax_cross_entropy.value_and_grad(logits, labels)
            assert_right(CALL, value, cupy.asarray(gradient).get())

    @pytest.mark.real_gpu
    def test_cupy_on_its_stream():
        import cupy

        with cupy.cuda.Stream(non_blocking=True) as stream:
            arrays = cupy.asarray(CALL.prediction) * 1, cupy.asarray(CALL.target)
            results = cyloss.softmax_cross_entropy.value_and_grad(*arrays, stream=stream)
            assert_right(CALL, *(cupy.from_dlpack(result).get() for result in results))


if find_spec("torch"):

    @pytest.mark.real_gpu
    def test_pytorch():
        import torch

        logits, labels = (torch.as_tensor(array, device="cuda") for array in CALL.arrays)
        value, gradient = cyloss.softmax_cross_entropy.value_and_grad(logits * 1, labels)
        assert_right(CALL, value, torch.as_tensor(gradient, device="cuda").cpu().numpy())

    @pytest.mark.real_gpu
    def test_pytorch_takes_bfloat16_through_dlpack():
        import torch

        logits = torch.zeros(4, 8, dtype=torch.bfloat16, device="cuda")
        result = cyloss.softmax(logits, stream=torch.cuda.current_stream())
        assert torch.equal(torch.from_dlpack(result), torch.full_like(logits, 1 / 8))

    @pytest.mark.real_gpu
    @pytest.mark.parametrize("is_compiled", [False, True])
    def test_autograd_on_pytorchs_stream_and_memory(is_compiled, monkeypatch):
        import torch

        import cyloss.torch

        monkeypatch.delattr(_device.device_of(0), "pool")
        loss_of = cyloss.torch.softmax_cross_entropy
        loss_of = torch.compile(loss_of, fullgraph=True) if is_compiled else loss_of
        with torch.cuda.stream(torch.cuda.Stream()):
            logits, labels = (torch.as_tensor(array, device="cuda") for array in CALL.arrays)
            loss = loss_of(logits.requires_grad_(), labels)
            loss.backward()
            assert_right(CALL, loss.item(), logits.grad.cpu().numpy())

    @pytest.mark.real_gpu
    def test_pytorch_captures_a_call_in_a_graph():
        import torch

        logits, labels = (torch.as_tensor(array, device="cuda") for array in CALL.arrays)
        inputs, out, stream = (
            torch.zeros_like(logits),
            torch.empty_like(logits),
            torch.cuda.Stream(),
        )
        torch.cuda.synchronize()
        cyloss.softmax_cross_entropy.value_and_grad(inputs, labels, out=out, stream=stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            loss, _ = cyloss.softmax_cross_entropy.value_and_grad(
                inputs, labels, out=out, stream=stream
            )
        inputs.copy_(logits)
        graph.replay()
        torch.cuda.synchronize()
        assert_right(CALL, torch.from_dlpack(loss).item(), out.cpu().numpy())
