"""`pytest --cuda`: the tests that take a device, run on a GPU, and those in cuda/.

CI may skip nothing, except under `--quick`. Compiling takes most of the time, so a quick run
compiles only the float32 kernels, and skips any test that turns out to need others.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import standin

from support.optional import IS_CI

GPU_TESTS = Path(__file__).parents[1] / "cuda"
_NOT_FLOAT32 = "--quick compiles only the float32 kernels"
_PROBE = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"


def has_real_gpu():
    # In a process of its own: once loaded, a driver without a device would shut the stand-in out.
    probe = [sys.executable, "-c", _PROBE]
    return not standin.is_active() and subprocess.run(probe, capture_output=True).returncode == 0


class OnGpu:
    """The plugin that the option turns on."""

    def __init__(self, config):
        try:
            if not has_real_gpu():
                standin.activate()
            from support import gpu
        except (ImportError, RuntimeError) as error:
            raise pytest.UsageError(f"--cuda: {error}. `make test-cuda` sets this up") from error
        self.config, self.is_quick, self.device = config, config.getoption("quick"), gpu.Gpu()
        self.description, self.is_real = gpu.hardware(0).name(), not standin.is_active()
        if not self.is_real:
            self.description = "no real GPU, so the kernels run on the stand-in driver"

    @pytest.fixture(autouse=True)
    def only_float32_if_quick(self, monkeypatch):
        from cyloss.cuda import _compiler
        from cyloss.cuda._arguments import Dtype

        def cubin_of(build, context, compiled=_compiler.cubin_of):
            if build.dtype_code != Dtype.FLOAT32:
                pytest.skip(_NOT_FLOAT32)
            return compiled(build, context)

        if self.is_quick:
            monkeypatch.setattr(_compiler, "cubin_of", cubin_of)

    @pytest.fixture(autouse=True)
    def torch_on_the_gpu(self, request):
        if not request.node.get_closest_marker("torch_layer"):
            yield
            return
        from support.torch_on_gpu import gpu_branch

        with gpu_branch():
            yield

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"GPU: {self.description}")

    def pytest_runtest_logreport(self, report):
        if report.failed and self.config.getoption("failures_at_once"):
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)

    def pytest_runtest_teardown(self):
        if standin.is_active():
            standin.forget_faults()

    def pytest_collection_modifyitems(self, config, items):
        def is_kept(item):
            return _belongs(item) and not (self.is_quick and _has_another_dtype(item))

        config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
        items[:] = filter(is_kept, items)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self):
        _fail_if_skipped((yield).get_result())

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self):
        _fail_if_skipped((yield).get_result())


def _belongs(item):
    markers = {marker.name for marker in item.iter_markers()}
    if markers & ({"large", "real_gpu"} if standin.is_active() else {"standin"}):
        return False
    is_marked = bool(markers & {"cuda", "torch_layer"})
    return is_marked or "device" in item.fixturenames or GPU_TESTS in item.path.parents


def _has_another_dtype(item):
    dtype = item.callspec.params.get("dtype") if hasattr(item, "callspec") else None
    return dtype not in (None, np.float32, "float32")


def _fail_if_skipped(report):
    if IS_CI and report.skipped and _NOT_FLOAT32 not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"--cuda allows no skip in CI: {report.longrepr}"
