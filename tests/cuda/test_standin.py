"""The stand-in driver runs right kernels to the right result, and catches planted faults."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
import standin
from pycuda import driver
from pycuda.compiler import SourceModule
from support import gpu

pytestmark = pytest.mark.standin

DATA = np.arange(64, dtype=np.float32)


@pytest.fixture(scope="module")
def module():
    source = Path(__file__).with_name("planted_faults.cu").read_text()
    with gpu.current():
        return SourceModule(source, no_extern_c=True, cache_dir=False)


def address_of(array):
    return np.uintp(array.__cuda_array_interface__["data"][0])


def launch(module, name, address, argument, shared=DATA.nbytes, **options):
    with gpu.current():
        kernel = module.get_function(name)
        kernel(address, np.int32(argument), block=(DATA.size, 1, 1), shared=shared, **options)


def run(module, name, argument, data=DATA, **options):
    array = gpu.upload(data)
    launch(module, name, address_of(array), argument, **options)
    return gpu.download(array)


@pytest.mark.parametrize(
    ("name", "right", "result", "wrong", "fault"),
    [
        ("read_neighbour", 63, [63, *DATA[1:]], 64, "out-of-bounds read"),
        ("read_neighbour", 0, DATA, -1, "out-of-bounds read"),
        ("add_vector", 4, [11, *DATA[1:]], 2, "misaligned access"),
        ("reverse", 1, DATA[::-1], 0, "race on shared memory"),
        ("reuse_shared", 1, [63] * 64, 0, "race on shared memory"),
        ("stage", 0, DATA[::-1], 1, "overrun of dynamic shared memory"),
        ("read_stage", 64, [1] * 64, 63, "read of unwritten shared memory"),
        ("sum_warps", 32, [496] * 32 + [1520] * 32, 31, "a shuffle waits for a missing lane"),
        ("vote", 64, [1] * 64, 32, "threads wait at different barriers"),
        ("load_in_ptx", 63, [63, *DATA[1:]], 64, "out-of-bounds read"),
        ("copy_async", 1, DATA[::-1], 0, "race on shared memory"),
    ],
)
def test_a_planted_fault_is_caught(module, name, right, result, wrong, fault):
    np.testing.assert_array_equal(run(module, name, right), result)
    with pytest.raises(driver.Error, match=f"{fault} in {name}"):
        run(module, name, wrong)


@pytest.mark.parametrize(
    ("faults", "counter", "fault"),
    [
        (1, 0, "no fence between a write and its atomic"),
        (2, 0, "no fence between a write and its atomic"),
        (4, 0, "no fence between an atomic and a read"),
        (0, np.nan, "a counter was not cleared"),
    ],
)
def test_a_fault_in_a_handover_between_blocks_is_caught(module, faults, counter, fault):
    data = np.zeros_like(DATA)
    np.testing.assert_array_equal(
        run(module, "hand_over", 0, data, grid=(2, 1)), [5, 2, 3, *data[3:]]
    )
    data[63] = counter
    with pytest.raises(driver.Error, match=f"{fault} in hand_over"):
        run(module, "hand_over", faults, data, grid=(2, 1))


def test_an_unknown_instruction_is_an_error_even_if_it_is_not_reached(module):
    with pytest.raises(driver.Error, match="unknown PTX in use_unknown_instruction: sin.approx"):
        run(module, "use_unknown_instruction", 0)


@pytest.mark.parametrize(
    ("which", "function", "bound"),
    [
        (0, np.exp2, lambda exact: 2 * np.spacing(exact.astype(np.float32))),
        (1, np.log2, lambda exact: 2.0**-22 * np.maximum(abs(exact), 1)),
        (2, np.reciprocal, lambda exact: np.spacing(exact.astype(np.float32))),
    ],
)
def test_an_approximation_uses_the_error_that_ptx_allows(module, which, function, bound):
    x = np.linspace(0.1, 3.9, DATA.size, dtype=np.float32)
    exact = function(x.astype(np.float64))
    assert 0.7 < (abs(run(module, "approximate", which, x) - exact) / bound(exact)).max() <= 1


def test_a_product_is_fused_unless_it_names_its_rounding(module):
    x = np.full(DATA.size, 1 + 2.0**-12, np.float32)
    assert run(module, "square_less_one", 0, x)[0] == 2.0**-11 + 2.0**-24
    assert run(module, "square_less_one", 1, x)[0] == 2.0**-11


def test_an_overrun_is_traced_to_its_thread_and_line(module):
    np.testing.assert_array_equal(run(module, "fill", 10, DATA[:10]), np.ones(10))
    with pytest.raises(driver.Error, match=r"bounds write in fill, block 0, thread 10 at \S+:6\b"):
        run(module, "fill", 11, DATA[:10])


def test_a_host_pointer_is_a_fault(module):
    host = DATA.copy()
    launch(module, "fill", np.uintp(host.ctypes.data), 1)
    with gpu.current(), pytest.raises(driver.Error, match="out-of-bounds write"):
        driver.Context.synchronize()


def test_the_other_devices_memory_is_a_fault(module):
    elsewhere = gpu.upload(DATA, 1)
    launch(module, "fill", address_of(elsewhere), 1)
    with gpu.current(), pytest.raises(driver.Error, match="another context or device"):
        driver.Context.synchronize()


def test_much_shared_memory_has_to_be_asked_for(module):
    size = 100_000
    with pytest.raises(driver.LogicError, match="cuLaunchKernel"):
        run(module, "stage", 0, shared=size)
    attribute = driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
    with gpu.current():
        module.get_function("stage").set_attribute(attribute, size)
        with pytest.raises(driver.LogicError):
            module.get_function("stage").set_attribute(attribute, 228 << 10)
    np.testing.assert_array_equal(run(module, "stage", 0, shared=size), DATA[::-1])


def test_running_backwards_shows_a_race_on_global_memory(module):
    assert run(module, "last_writer", 0)[0] == 63
    with standin.running_backwards():
        assert run(module, "last_writer", 0)[0] == 0


def test_work_on_a_stream_happens_only_when_it_is_waited_for(module):
    array = gpu.upload(DATA)
    with gpu.current():
        stream = driver.Stream(gpu.NON_BLOCKING)
        launch(module, "fill", address_of(array), 64, stream=stream)
        np.testing.assert_array_equal(gpu.download(array), DATA)
        stream.synchronize()
    np.testing.assert_array_equal(gpu.download(array), np.ones(64))


@pytest.mark.parametrize("waits", [True, False])
def test_two_streams_that_write_to_one_allocation_need_a_wait(module, waits):
    array = gpu.upload(DATA)
    with gpu.current():
        first, second = driver.Stream(gpu.NON_BLOCKING), driver.Stream(gpu.NON_BLOCKING)
        launch(module, "fill", address_of(array), 64, stream=first)
        if waits:
            second.wait_for_event(driver.Event().record(first))
        launch(module, "read_neighbour", address_of(array), 1, stream=second)
        if waits:
            second.synchronize()
            np.testing.assert_array_equal(gpu.download(array), np.ones(64))
        else:
            with pytest.raises(driver.Error, match="race with another stream"):
                driver.Context.synchronize()


def test_calls_that_hold_the_host_up_are_counted():
    with standin.counting() as counts, gpu.current():
        gpu.download(gpu.upload(DATA))  # the upload waits for its copy
    assert counts == dict.fromkeys(
        ["allocations", "copies_to_device", "copies_to_host", "frees", "waits"], 1
    )


def test_the_calls_that_only_cost_time_are_counted(module):
    array, names = gpu.upload(DATA), ["launches", "pointer_queries", "context_pushes"]
    with standin.counting(*names) as counts:
        launch(module, "fill", address_of(array), 1)
        address, device = ctypes.c_uint64(address_of(array)), ctypes.c_int()
        gpu.call_driver("cuPointerGetAttribute", ctypes.byref(device), 9, address)
    assert counts == dict.fromkeys(names, 1)


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda memory, stream: driver.mem_alloc(8),
        lambda memory, stream: driver.memcpy_htod(memory, bytes(8)),
        lambda memory, stream: driver.memcpy_htod_async(memory, bytes(8), stream),
        lambda memory, stream: driver.memcpy_dtoh(bytearray(8), memory),
        lambda memory, stream: driver.Context.synchronize(),
        lambda memory, stream: stream.synchronize(),
        lambda memory, stream: driver.module_from_buffer(b"\n.target sm_90\n"),
    ],
)
def test_a_capture_forbids_what_the_drivers_does(forbidden):
    with gpu.current():
        memory, stream = driver.mem_alloc(8), driver.Stream(gpu.NON_BLOCKING)
        gpu.begin_capture(stream)
        with pytest.raises(driver.Error):
            forbidden(memory, stream)
        with pytest.raises(RuntimeError, match="cuStreamEndCapture"):
            gpu.end_capture(stream)
        del memory, stream


def test_new_memory_holds_nan():
    memory = gpu.Memory(DATA.nbytes)
    assert np.isnan(gpu.download(gpu.DeviceArray(DATA, memory.address, memory))).all()


def test_memory_runs_out():
    with standin.free_memory(1000):
        kept = gpu.Memory(600)
        with pytest.raises(driver.MemoryError):
            gpu.Memory(600)
        del kept
