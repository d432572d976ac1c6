"""What decides the default number of threads, and that cyloss reports the number it uses."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from isolation import run_script
from neighbour import build_neighbour
from support.container import half_a_processor

from cyloss._cpu import _cpu_quota

PROCESSORS = len(os.sched_getaffinity(0))
DEFAULT = min(PROCESSORS, _cpu_quota(b"/sys/fs/cgroup", b"/proc/self/cgroup") or PROCESSORS)
ONE_PROCESSOR = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
REPORT = """
import os, numpy as np
{before}
import cyloss
{after}
others = set(os.listdir("/proc/self/task"))
cyloss.softmax(np.zeros(({rows}, 1000), np.float32))
print((cyloss.get_num_threads(), 1 + len(set(os.listdir("/proc/self/task")) - others)))
"""


def reported_and_used(before="", after="", rows=2000, **variables):
    return run_script(REPORT.format(before=before, after=after, rows=rows), **variables)


def limited_to(count):
    return f"import threadpoolctl; limits = threadpoolctl.threadpool_limits({count})"


CASES = {
    "default": (DEFAULT, {"rows": 20 * DEFAULT}),
    "OMP_NUM_THREADS=1": (1, {"OMP_NUM_THREADS": "1"}),
    "OMP_NUM_THREADS=5": (5, {"OMP_NUM_THREADS": "5"}),
    "OMP_NUM_THREADS as a list": (3, {"OMP_NUM_THREADS": "3,2"}),
    "OMP_THREAD_LIMIT": (3, {"after": "cyloss.set_num_threads(5)", "OMP_THREAD_LIMIT": "3"}),
    "affinity before import": (1, {"before": ONE_PROCESSOR}),
    "affinity after import": (1, {"after": ONE_PROCESSOR}),
    "threadpoolctl": (1, {"after": limited_to(1)}),
    "threadpoolctl beats OMP_NUM_THREADS": (3, {"after": limited_to(3), "OMP_NUM_THREADS": "5"}),
    "threadpoolctl undone": (
        5,
        {"after": limited_to(1) + "; limits.restore_original_limits()", "OMP_NUM_THREADS": "5"},
    ),
    "set_num_threads beats the rest": (
        7,
        {"after": f"{limited_to(1)}; {ONE_PROCESSOR}; cyloss.set_num_threads(7)"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_count_that_is_reported_and_used(case):
    count, setting = CASES[case]
    assert reported_and_used(**setting) == (count, count)


def test_a_quota_limits_the_count_unless_the_environment_sets_it(tmp_path):
    container = half_a_processor(tmp_path)
    assert reported_and_used(**container) == (1, 1)
    assert reported_and_used(**container, OMP_NUM_THREADS="3") == (3, 3)


def test_a_small_call_starts_no_thread():
    assert reported_and_used(rows=30, OMP_NUM_THREADS="5") == (5, 1)


def test_calls_of_varying_size_keep_their_threads():
    script = """
        import os, numpy as np, cyloss
        cyloss.set_num_threads(8)
        others, seen = set(os.listdir("/proc/self/task")), set()
        for rows in [200, 40, 200, 1, 70, 200] * 3:
            cyloss.softmax(np.zeros((rows, 1000), np.float32))
            seen |= set(os.listdir("/proc/self/task")) - others
        print(len(seen))
    """
    assert run_script(script) == 7


SAVINGS = """
from crowding cimport CallerWork, ThreadSavings, update_savings

def rest_after(loops):
    # Each loop has 64 tasks on two threads: the caller's tasks, time and slowest, and its length.
    cdef ThreadSavings savings = ThreadSavings(0, 0)
    now = 0
    for tasks, busy, slowest, elapsed in loops:
        update_savings(&savings, CallerWork(tasks, busy, slowest), 64, 2, now, now + elapsed)
        now += elapsed
    return max(savings.alone_until - now, 0)
"""


def test_when_the_default_does_without_helpers(tmp_path, monkeypatch):
    """On made-up times, since a test cannot rely on a machine being idle or busy."""
    pytest.importorskip("Cython")
    (tmp_path / "savings.pyx").write_text(SAVINGS)
    shutil.copy(Path(__file__).parents[2] / "cyloss/_host/crowding.pxd", tmp_path)
    build = [sys.executable, "-m", "Cython.Build.Cythonize", "-3", "--inplace", "savings.pyx"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path)
    rest_after = importlib.import_module("savings").rest_after

    shared, slow_to_wake = (32, 320e-6, 10e-6, 325e-6), (64, 640e-6, 10e-6, 700e-6)
    helper_stalls, caller_stalls = (50, 500e-6, 10e-6, 4e-3), (20, 4e-3, 3.8e-3, 4e-3)
    kept_out = 0, 0, 0, 700e-6
    assert rest_after([slow_to_wake] + [shared] * 100) == 0
    assert rest_after([shared] * 100 + [helper_stalls]) == 0
    for loops in [helper_stalls], [caller_stalls], [shared] * 1000 + [helper_stalls] * 4:
        assert 0 < rest_after(loops) < 0.1
    assert rest_after([kept_out]) > 0
    assert rest_after([(50, 500e-6, 10e-6, 3600)]) == pytest.approx(1)


def test_the_environment_cannot_ask_for_more_than_set_num_threads_can():
    assert reported_and_used(rows=1, OMP_NUM_THREADS="100000") == (1024, 1)


def test_other_libraries_keep_their_counts(tmp_path):
    script = f"""
        import ctypes, numpy as np, threadpoolctl, cyloss
        neighbour = ctypes.CDLL({build_neighbour(tmp_path)!r})
        def counts():
            pools = threadpoolctl.threadpool_info()
            return neighbour.team_size(), {{p["filepath"]: p["num_threads"] for p in pools}}
        seen = [counts()]
        for count in (1, 5, None):
            cyloss.set_num_threads(count)
            cyloss.softmax(np.zeros((2000, 1000)))
            seen.append(counts())
        print(seen)
    """
    first, *later = run_script(script, OMP_NUM_THREADS="3")
    assert first[0] == 3
    assert later == [first] * 3


def version_1(group, quota):
    return {f"cpu{group}/cpu.cfs_quota_us": quota, f"cpu{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {}, None),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": ""}, None),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "800000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "max 100000", "pod/app/cpu.max": "200000 50000"}, 4),
        ("0::/pod/app", {"pod/other/cpu.max": "100000 100000"}, None),
        ("0::/seen/from/the/host", {"cpu.max": "300000 100000"}, 3),
        ("0::/../outside", {"cpu.max": "300000 100000"}, 3),
        ("0::/my app:1", {"my app:1/cpu.max": "300000 100000"}, 3),
        ("0::/caf\udce9", {"caf\udce9/cpu.max": "300000 100000"}, 3),  # not UTF-8
        ("2:cpu,cpuacct:/app\n0::/", version_1("/app", "400000"), 4),
        ("2:cpu,cpuacct:/app", version_1("/app", "-1"), None),
        ("2:cpu:/docker/abc", version_1("", "150000"), 2),
        ("3:cpuset:/app\n2:cpu:/", version_1("/app", "100000"), None),
        (None, {"cpu.max": "200000 100000"}, 2),
    ],
    ids=ascii,
)
def test_quotas(tmp_path, membership, files, quota):
    for name, text in {**files, "membership": membership}.items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(os.fsencode(text + "\n"))
    assert _cpu_quota(bytes(tmp_path), bytes(tmp_path / "membership")) == quota
