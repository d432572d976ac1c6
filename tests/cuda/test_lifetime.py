"""Threads, contexts, forks and exits: the ordinary uses that make PyCUDA abort a process."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import standin
from processes import run
from pycuda import driver
from support import gpu
from support.catalog import VARIANT
from support.checks import assert_same_bits, check

import cyloss


def test_importing_and_using_the_cpu_leave_pycuda_alone():
    script = """
        import sys
        cyloss.softmax(x)
        print([name for name in sys.modules if name.startswith("pycuda")])
        step()
        print("pycuda" in sys.modules)
    """
    assert run(script).split() == ["[]", "True"]


def test_the_gpu_is_reported(capsys):
    assert cyloss.cuda.is_available() is True
    cyloss.show_config()
    assert gpu.hardware(0).name() in capsys.readouterr().out


def test_a_call_leaves_no_context_current(device):
    call = VARIANT["sce"].make((4, 3))
    check(device, call)
    with pytest.raises(ValueError, match="labels"):
        call.but(target=call.target + 3).run(device)
    assert driver.Context.get_current() is None


def test_many_threads_call_at_once(device):
    def work(seed):
        call = VARIANT[["sce", "bcel", "softmax"][seed % 3]].make((7 + seed, 33), seed=seed)
        check(device, call)
        if call.name == "softmax_cross_entropy":
            with pytest.raises(ValueError, match=f"is {100 + seed};"):
                call.but(target=np.full(7 + seed, 100 + seed)).run(device)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(60)))


def test_a_result_is_read_and_dropped_in_another_thread():
    call = VARIANT["softmax"].make((4, 3))
    wanted, _ = check(gpu.Gpu(), call)
    results = []
    maker = threading.Thread(
        target=lambda: results.append(cyloss.softmax(gpu.upload(*call.arrays)))
    )
    maker.start()
    maker.join()
    assert_same_bits(gpu.download(results.pop()), wanted)


@pytest.mark.parametrize(
    "script",
    [
        "step()",
        "from support import gpu; kept = cyloss.softmax(gpu.upload(x))",
        "from support import gpu; cycle = [cyloss.softmax(gpu.upload(x))]; cycle.append(cycle)",
        "import threading; threading.Thread(target=step).start()",
        "import atexit; atexit.register(step); step()",
        "import sys; step(); sys.exit()",
    ],
    ids=["plain", "live result", "cycle", "thread", "atexit", "sys.exit"],
)
def test_the_process_exits_cleanly(script):
    assert run(f"print('started')\n{script}") == "started"


@pytest.mark.parametrize("module", ["autoinit", "autoprimaryctx"])
@pytest.mark.parametrize("cyloss_first", [False, True])
def test_beside_a_context_of_the_callers(module, cyloss_first):
    script = f"""
        if {cyloss_first}:
            step()
        import pycuda.{module} as own
        from pycuda import driver, gpuarray
        logits = gpuarray.to_gpu(x)
        result = cyloss.softmax(logits)
        np.testing.assert_allclose(result.get(), exact, rtol=2e-13)
        np.testing.assert_allclose((result + result).get(), 2 * exact, rtol=2e-13)
        step()
        print(driver.Context.get_current() == own.context)
    """
    assert run(script) == "True"


@pytest.mark.standin
@pytest.mark.parametrize("module", ["autoinit", "autoprimaryctx"])
def test_a_gpu_that_another_library_has_chosen_stays_current(module, tmp_path):
    """Each call compiles, allocates and frees. `torch.cuda.set_device` sets a context like this."""
    script = f"""
        import ctypes, pycuda.{module}
        from support import gpu
        chosen, current = ctypes.c_void_p(gpu.primary_context(1).handle), ctypes.c_void_p()
        gpu.call_driver("cuCtxSetCurrent", chosen)
        for device in "cuda:0", "cuda":
            np.testing.assert_allclose(cyloss.softmax(x, device=device), exact, rtol=2e-13)
            cyloss.cuda.empty_cache()
            gpu.call_driver("cuCtxGetCurrent", ctypes.byref(current))
            print(current.value == chosen.value)
    """
    assert run(script, CYLOSS_CACHE_DIR=tmp_path).split() == ["True", "True"]


def test_one_context_after_another():
    script = """
        from pycuda import driver, gpuarray
        driver.init()
        for _ in range(3):
            context = driver.Device(0).make_context()
            result = cyloss.softmax(gpuarray.to_gpu(x))
            np.testing.assert_allclose(result.get(), exact, rtol=2e-13)
            del result
            context.pop()
            context.detach()
        step()
        print(driver.Context.get_current())
    """
    assert run(script) == "None"


def test_results_that_outlive_their_context_are_dropped_quietly():
    script = """
        from pycuda import driver, gpuarray
        driver.init()
        context = driver.Device(0).make_context()
        results = [cyloss.softmax(gpuarray.to_gpu(x)) for _ in range(100)]
        context.pop()
        context.detach()
        del results
        step()
        print(driver.Context.get_current())
    """
    assert run(script) == "None"


FORK = """
    import os, sys, warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
    {before}
    if os.fork() == 0:
        try:
            step()
            print("the child ran")
        except RuntimeError as error:
            print(error)
        np.testing.assert_allclose(cyloss.softmax(x), exact, rtol=2e-13)
        sys.exit()
    assert os.wait()[1] == 0
    step()
"""


def test_a_child_forked_after_first_use_is_told_to_spawn():
    message = run(FORK.format(before="step()"))
    assert "fork" in message
    assert "spawn" in message


def test_a_child_forked_before_first_use_has_the_gpu():
    assert run(FORK.format(before="")) == "the child ran"


@pytest.mark.standin
@pytest.mark.parametrize("device_class", [gpu.Gpu, gpu.GpuFromHost])
def test_out_of_memory_is_a_clear_error_and_the_next_call_works(device_class):
    call = VARIANT["softmax"].make((500, 1000))
    logits = call.prediction if device_class is gpu.GpuFromHost else gpu.upload(call.prediction)
    gc.collect()
    with standin.free_memory(1000), pytest.raises(MemoryError, match="cuda:0 is out of memory"):
        cyloss.softmax(logits, device="cuda")
    check(device_class(), VARIANT["softmax"].make((4, 3)))


@pytest.mark.standin
def test_memory_is_given_back():
    logits = np.zeros((1, 10_000), np.float32)
    with standin.free_memory(20 * logits.nbytes):
        for width in range(5000, 10_000, 20):
            result = cyloss.softmax(gpu.upload(logits[:, :width]))
            assert gpu.download(result)[0, -1] == pytest.approx(1 / width)
