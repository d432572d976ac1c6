"""The `device` fixture, the options, the markers and Hypothesis's settings."""

import gc

import pytest
from hypothesis import HealthCheck, settings
from support import cuda_option

pytest.register_assert_rewrite("support.checks")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    # The device holds no state between examples, and a busy machine is no failure.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


MARKERS = [
    "large: over 200,000 elements, too slow for the stand-in driver",
    "cuda: runs with --cuda too, though it takes no device",
    "real_gpu: needs a real GPU",
    "standin: needs the stand-in driver",
]


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="test the GPU backend instead of the CPU")
    parser.addoption("--wide", action="store_true", help="add the kernels of wide_kernels.py")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("cuda"):
        config.pluginmanager.register(cuda_option.OnGpu(), "cuda")
    if config.getoption("wide"):
        from support.devices import add_kernels

        add_kernels("wide", config.rootpath / "build/wide/cyloss/_kernels")


def pytest_ignore_collect(collection_path, config):
    is_left_out = collection_path == cuda_option.GPU_TESTS and not config.getoption("cuda")
    return is_left_out or None


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks the tens of thousands of tests


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    # Last, so that one case runs on each device in a row and its reference is computed once.
    from support.devices import CPU_DEVICES

    cuda = metafunc.config.pluginmanager.get_plugin("cuda")
    under_test = [cuda.device] if cuda else CPU_DEVICES
    for fixture, devices in (("device", under_test), ("cpu", CPU_DEVICES)):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, devices, ids=lambda each: each.name, indirect=True)


@pytest.fixture
def device(request):
    """Each device in turn."""
    with request.param.selected() as selected:
        yield selected


@pytest.fixture
def cpu(request):
    """Each instruction set in turn, for what is promised of the CPU alone."""
    with request.param.selected() as selected:
        yield selected
