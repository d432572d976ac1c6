"""The `device` fixture, the options, the markers and Hypothesis's settings."""

import gc
import random
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite(
    "support.checks", "support.contents", "support.environments", "support.library"
)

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

if sys.platform != "linux":  # these read /proc, map pages by hand, fork or run Linux's compilers
    collect_ignore = [
        *(f"host/test_{name}.py" for name in ("fork", "guard_pages", "kept_blocks", "leaks")),
        *(f"host/test_{name}.py" for name in ("memory", "neighbours", "thread_count")),
        *(f"c_api/test_c_{name}.py" for name in ("benchmark", "declarations", "memory")),
        "kernels/test_vector_math.py",
    ]

MARKERS = [
    "large: over 200,000 elements, too slow for the stand-in driver",
    "slow: takes many seconds, so --quick leaves it out",
    "cuda: runs with --cuda too, though it takes no device",
    "torch_layer: runs with --cuda too, through the GPU branch of cyloss.torch",
    "real_gpu: needs a real GPU",
    "standin: needs the stand-in driver",
]


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="test the GPU backend instead of the CPU")
    parser.addoption(
        "--failures-at-once", action="store_true", help="with --cuda, print each as it happens"
    )
    parser.addoption("--wide", action="store_true", help="add the kernels of wide_kernels.py")
    parser.addoption(
        "--thin", action="store_true", help="give each test every parameter, not every combination"
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out slow tests, and thin all devices but the best instruction set; with "
        "--cuda, compile only the float32 kernels",
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("cuda"):
        from support.cuda_option import OnGpu

        config.pluginmanager.register(OnGpu(config), "cuda")
    if config.getoption("wide"):
        from support.devices import add_kernels

        add_kernels("wide", config.rootpath / "build/wide/cyloss/_kernels")


def pytest_ignore_collect(collection_path, config):
    is_left_out = collection_path == Path(__file__).with_name("cuda") and not config.getoption(
        "cuda"
    )
    return is_left_out or None


def _parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {"": None}


def _thinned_out(items):
    """Those items that add no new value of any parameter, taken in a fixed random order."""
    seen = set()
    for item in random.Random(0).sample(items, len(items)):
        uses = {(item.function, name, id(value)) for name, value in _parameters_of(item).items()}
        if uses <= seen:
            yield item
        seen |= uses


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    from support.devices import CPU_DEVICES

    def is_on_another_device(item):
        parameters, best = _parameters_of(item), CPU_DEVICES[-1]
        return parameters.get("device", parameters.get("cpu", best)) is not best

    left_out = set(_thinned_out(items) if config.getoption("thin") else ())
    if config.getoption("quick"):
        left_out.update(item for item in items if item.get_closest_marker("slow"))
        left_out.update(_thinned_out(list(filter(is_on_another_device, items))))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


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


@pytest.fixture
def torch_device(pytestconfig):
    """Where a test of `cyloss.torch` makes the tensors that autograd must get as they are."""
    cuda = pytestconfig.pluginmanager.get_plugin("cuda")
    return "cuda" if cuda and cuda.is_real else "cpu"


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout, with nothing built."""
    from support.environments import copy_files, source_files

    return copy_files(source_files(), tmp_path / "source")
