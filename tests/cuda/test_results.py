"""The arrays that calls return, and the memory that is kept for them."""

import gc

import numpy as np
import pytest
import standin
from processes import run
from pycuda import driver
from support import gpu
from support.catalog import VARIANT, bfloat16
from support.checks import assert_between, expected
from support.layouts import fortran

import cyloss

CPU, CUDA = gpu.DLPACK_CPU, gpu.DLPACK_CUDA


def taken_by_pytorch(capsule):
    """The stand-in's memory is the host's, so the CPU's PyTorch can read it."""
    import torch

    gpu.device_of(capsule)[:] = CPU, 0
    return torch.from_dlpack(capsule)


@pytest.mark.standin
@pytest.mark.parametrize("layout", [np.copy, fortran])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_dlpack_gives_the_values_and_keeps_them_alive(layout, dtype):
    call = VARIANT["softmax"].make((9, 131), dtype)
    result = cyloss.softmax(gpu.upload(layout(call.prediction), 1))
    capsule = result.__dlpack__()
    assert result.__dlpack_device__() == tuple(gpu.device_of(capsule)) == (CUDA, 1)
    tensor = taken_by_pytorch(capsule)
    del result, capsule
    cyloss.log_softmax(gpu.upload(call.prediction, 1))  # which would take the same block
    assert str(tensor.dtype) == f"torch.{np.dtype(dtype).name}"
    assert_between(tensor.double().numpy().astype(dtype), expected(call)[0], "the tensor")


@pytest.mark.standin
def test_dlpack_waits_for_the_last_writer_and_keeps_its_stream():
    call = VARIANT["softmax"].make((9, 131))
    logits = gpu.upload(call.prediction)
    out = cyloss.log_softmax(logits)
    with gpu.current():
        cyloss.softmax(logits, out=out, stream=driver.Stream(gpu.NON_BLOCKING))
        assert (taken_by_pytorch(out.__dlpack__(stream=-1)) < 0).all()
        tensor = taken_by_pytorch(out.__dlpack__())
        assert_between(tensor.numpy(), expected(call)[0], "the tensor")
        del tensor, out


@pytest.mark.standin
def test_dlpack_makes_the_consumers_stream_wait():
    call = VARIANT["sce"].make((9, 131))
    arrays = list(map(gpu.upload, call.arrays))
    with gpu.current():
        producer, consumer = driver.Stream(gpu.NON_BLOCKING), driver.Stream(gpu.NON_BLOCKING)
        loss = cyloss.softmax_cross_entropy(*arrays, stream=producer)
        assert taken_by_pytorch(loss.__dlpack__(stream=-1)).isnan()
        with standin.counting() as counts:
            tensor = taken_by_pytorch(loss.__dlpack__(stream=consumer.handle))
        consumer.synchronize()
        assert counts == {}
        assert_between(tensor.item(), expected(call)[0], "the loss")
        del producer, consumer, loss, tensor


@pytest.mark.standin
@pytest.mark.parametrize(
    "view_of",
    [
        lambda r: r[0],
        lambda r: r[:, 1:3][1],
        lambda r: r.reshape(3, -1),
        lambda r: r.ravel(),
        lambda r: r[:1].squeeze(),
        lambda r: r.view(),
        lambda r: r.T,
    ],
)
@pytest.mark.parametrize("is_made_first", [False, True])
def test_a_view_of_a_result_keeps_its_stream(view_of, is_made_first):
    call = VARIANT["softmax"].make((9, 131))
    logits = gpu.upload(call.prediction)
    out = cyloss.log_softmax(logits)
    with gpu.current():
        stream, early = driver.Stream(gpu.NON_BLOCKING), view_of(out)
        cyloss.softmax(logits, out=out[:], stream=stream)
        view = early if is_made_first else view_of(out)
        assert view.__cuda_array_interface__["stream"] == stream.handle
        tensor = taken_by_pytorch(view.__dlpack__())
        assert_between(tensor.numpy(), list(map(view_of, expected(call)[0])), "the view")
        del tensor, out, view, early, stream


@pytest.mark.parametrize("request_", [{"copy": True}, {"dl_device": (CPU, 0)}])
def test_dlpack_makes_no_copy(request_):
    with pytest.raises(BufferError):
        cyloss.softmax(gpu.upload(np.zeros(3))).__dlpack__(**request_)


@pytest.mark.standin
def test_arithmetic_needs_a_context_and_leaks_nothing_without():
    script = """
        import standin
        from support import gpu
        logits = gpu.upload(x)
        with standin.counting() as counts:
            result = cyloss.softmax(logits)
            try:
                result * 2
            except Exception as error:
                print(type(error).__name__)
            import pycuda.autoprimaryctx
            np.testing.assert_allclose((result * 2).get(), 2 * exact, rtol=2e-13)
            del result
            cyloss.cuda.empty_cache()
        print(counts["allocations"] - counts["frees"])
    """
    assert run(script).split() == ["LogicError", "0"]


@pytest.mark.standin
def test_batches_of_varying_size_share_blocks():
    batches = [gpu.upload(np.zeros((rows, 100), np.float32)) for rows in range(1000, 960, -1)]
    with standin.counting() as counts:
        for batch in batches:
            cyloss.softmax(batch)
    assert counts.get("allocations", 0) <= 6


@pytest.mark.standin
@pytest.mark.parametrize("stream", [None, 0])
def test_empty_cache_gives_back_all_but_what_is_in_use(stream):
    logits = gpu.upload(np.zeros((4, 8)))
    gc.collect()
    cyloss.cuda.empty_cache()
    with standin.counting() as counts:
        kept = cyloss.softmax(logits, stream=stream)
        cyloss.log_softmax(logits, stream=stream)
        cyloss.cuda.empty_cache()
    assert counts["allocations"] - counts["frees"] == 1
    assert (gpu.download(kept) == 1 / 8).all()


@pytest.mark.standin
def test_a_call_on_a_stream_frees_nothing_even_if_the_pool_is_full():
    logits, labels = gpu.upload(np.zeros((40, 100), np.float32)), gpu.upload(np.zeros(40, int))
    cyloss.cuda.empty_cache()
    held = [cyloss.softmax(logits) for _ in range(40)]
    held.clear()
    gc.collect()
    with standin.counting() as counts:
        loss = cyloss.softmax_cross_entropy(logits, labels, stream=0)
    assert "frees" not in counts
    assert gpu.download(loss) == pytest.approx(np.log(100))


@pytest.mark.standin
def test_the_scratch_of_streams_is_freed_when_memory_runs_out():
    strided = [gpu.upload(np.zeros((rows, 200), np.float32)[:, ::2]) for rows in (400, 500, 600)]
    cyloss.softmax(strided[0])
    gc.collect()
    cyloss.cuda.empty_cache()
    with standin.free_memory(500_000):  # the last call's copy and result, and little more
        for logits in strided:
            assert gpu.download(cyloss.softmax(logits, stream=0))[0, 0] == pytest.approx(0.01)


def test_empty_cache_before_any_call_starts_nothing():
    assert run("import sys; cyloss.cuda.empty_cache(); print('pycuda' in sys.modules)") == "False"
