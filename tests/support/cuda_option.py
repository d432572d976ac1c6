"""`pytest --cuda`: the battery on a GPU, and the tests in cuda/. Nothing may be skipped."""

import subprocess
import sys
from pathlib import Path

import pytest
import standin

GPU_TESTS = Path(__file__).parents[1] / "cuda"
_PROBE = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"


def has_real_gpu():
    # In a process of its own: once loaded, a driver without a device would shut the stand-in out.
    probe = [sys.executable, "-c", _PROBE]
    return not standin.is_active() and subprocess.run(probe, capture_output=True).returncode == 0


class OnGpu:
    """The plugin that the option turns on."""

    def __init__(self):
        try:
            if not has_real_gpu():
                standin.activate()
            from support import gpu
        except (ImportError, RuntimeError) as error:
            raise pytest.UsageError(f"--cuda: {error}. `make test-cuda` sets this up") from error
        self.device = gpu.Gpu()
        self.description = gpu.hardware(0).name()
        if standin.is_active():
            self.description = "no real GPU, so the kernels run on the stand-in driver"

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"GPU: {self.description}")

    def pytest_runtest_teardown(self):
        if standin.is_active():
            standin.forget_faults()

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not _belongs(item)])
        items[:] = filter(_belongs, items)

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
    return "device" in item.fixturenames or "cuda" in markers or GPU_TESTS in item.path.parents


def _fail_if_skipped(report):
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"--cuda allows no skip: {report.longrepr}"
