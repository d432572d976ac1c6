"""The library keeps the package's rules for threads and forks, and leaves its host alone."""

import os
from pathlib import Path

import pytest
from host.isolation import run_script
from host.neighbour import build_neighbour
from support.container import half_a_processor
from support.environments import run
from support.library import run_alone

from cyloss._cpu import _cpu_quota

PROCESSORS = len(os.sched_getaffinity(0))
DEFAULT = min(PROCESSORS, _cpu_quota(b"/sys/fs/cgroup", b"/proc/self/cgroup") or PROCESSORS, 122)


@pytest.fixture(scope="module")
def host(prefix, tmp_path_factory):
    """Runs steps of host.c, and returns what it printed. It must succeed and report nothing."""
    folder, source = tmp_path_factory.mktemp("host"), Path(__file__).with_name("host.c")
    run("cc", source, f"-I{prefix}/include", "-pthread", "-ldl", "-lm", cwd=folder)
    build_neighbour(folder)

    def take(steps, **variables):
        command = [folder / "a.out", prefix / "lib/libcyloss.so.0", folder, *steps.split()]
        status, printed, errors = run_alone(*command, **variables)
        assert (status, errors) == (0, "")
        return printed.strip()

    return take


@pytest.mark.parametrize(
    ("steps", "variables", "count"),
    [
        ("open", {}, 1),
        ("open call", {}, DEFAULT),
        ("open call", {"OMP_NUM_THREADS": "5"}, 5),
        ("open one-processor call", {}, 1),
        ("open threads=1 call", {"OMP_NUM_THREADS": "5"}, 1),
        ("open threads=7 call", {}, 7),
        ("open threads=7 call", {"OMP_THREAD_LIMIT": "3"}, 3),
    ],
)
def test_the_number_of_threads(host, steps, variables, count):
    assert host(f"{steps} count", **variables) == str(count)


def test_a_quota_limits_the_default(host, tmp_path):
    assert host("open call count", **half_a_processor(tmp_path)) == "1"


@pytest.mark.parametrize(
    ("steps", "counts"),
    [
        ("open call fork call count threads=4 call count", "1 4"),
        ("open call fork neighbour", ""),
        ("open neighbour fork call count threads=4 call", "1"),
        ("neighbour fork open call count threads=4 call fork call", "1"),
        ("fork open call count", "3"),
    ],
)
def test_forks(host, steps, counts):
    assert host(steps, OMP_NUM_THREADS="3") == counts


@pytest.mark.parametrize("cycle", ["open call close", "open call-and-close-on-a-thread"])
def test_closing_and_opening_again(host, cycle):
    assert host(f"threads=3 {f'{cycle} ' * 10} open call fork call count") == "3"


def test_it_neither_changes_nor_obeys_the_hosts_state(host):
    assert host("open threads=2 call-rounding-down environment", KEPT="1") == "KEPT=1"


@pytest.mark.parametrize("order", [1, -1])
def test_beside_the_python_package(prefix, order):
    loading = ["import cyloss", f"library = ctypes.CDLL('{prefix}/lib/libcyloss.so')"][::order]
    script = f"""
        import ctypes, os, signal, warnings, numpy as np
        warnings.simplefilter("ignore", DeprecationWarning)
        {"; ".join(loading)}
        from cyloss.ctypes import default_options
        x, options = np.random.default_rng(0).normal(size=(2000, 100)), default_options(threads=3)
        def agree():
            out, sizes = np.empty_like(x), map(ctypes.c_ssize_t, (*x.shape, 1))
            cyloss.set_num_threads(3)
            assert library.cyloss_softmax_f64(x.ctypes, *sizes, options.ctypes, out.ctypes) == 0
            return np.array_equal(out, cyloss.softmax(x))
        before = agree()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(not agree())
        print((before, os.wait()[1], agree()))
    """
    assert run_script(script) == (True, 0, True)
