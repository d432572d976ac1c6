"""Worker processes, however they start, finish and give their parent's bits."""

import importlib.util
import multiprocessing
import threading
import warnings

import joblib
import pytest
from isolation import run_function, run_script
from neighbour import build_neighbour, build_old_openmp
from outcomes import checksum, checksums, threaded_calls
from support.catalog import VARIANT

import cyloss


class Deferred:
    """A device that hands back the public function with its arguments, for a worker to call."""

    @staticmethod
    def call(function, *arguments, **options):
        return function, arguments, options


def work(function, arguments, options):
    return checksum(function(*arguments, **options))


def with_multiprocessing(start_method, jobs):
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        return pool.starmap(work, jobs)


def with_joblib(backend, jobs):
    return joblib.Parallel(2, backend=backend)(joblib.delayed(work)(*job) for job in jobs)


def in_parent_workers_and_parent(run_workers, kind):
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # Python's own, about threads
    jobs = [call.handed_to(Deferred, each) for call in threaded_calls() for each in call.methods]
    return [work(*job) for job in jobs], run_workers(kind, jobs), [work(*job) for job in jobs]


@pytest.mark.parametrize(
    ("run_workers", "kind"),
    [
        *[(with_multiprocessing, method) for method in ("fork", "forkserver", "spawn")],
        (with_joblib, "loky"),
    ],
)
@pytest.mark.slow
def test_workers_started_after_threaded_calls(run_workers, kind):
    before, in_workers, after = run_function(
        in_parent_workers_and_parent, run_workers, kind, OMP_NUM_THREADS="3"
    )
    assert before == in_workers == after


def ask_for_threads(call):
    default = cyloss.get_num_threads()
    cyloss.set_num_threads(4)
    return default, cyloss.get_num_threads(), checksums(call)


def fork_beside_a_busy_thread():
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    call, stop = VARIANT["sce"].make((700, 100)), threading.Event()

    def keep_calling():
        while not stop.is_set():
            checksums(call)

    busy = threading.Thread(target=keep_calling, daemon=True)
    busy.start()
    in_parent = [ask_for_threads(call)]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        in_children = pool.map(ask_for_threads, [call] * 5, chunksize=1)
    stop.set()
    busy.join()
    return in_parent + in_children


def test_children_forked_during_a_call_have_one_thread_until_they_ask_for_more():
    (_, count, bits), *children = run_function(fork_beside_a_busy_thread)
    assert count == 4
    assert children == [(1, 4, bits)] * 5


GENERATIONS = """
import ctypes, os, signal, threading, time, warnings, numpy as np
warnings.simplefilter("ignore", DeprecationWarning)
neighbour = ctypes.CDLL({library!r})

def ours():
    import cyloss
    cyloss.set_num_threads(3)
    assert cyloss.softmax(np.zeros((2000, 1024))).sum() == 2000

def theirs():
    assert neighbour.team_size() == 3

def ours_on_helpers():
    deadline = time.monotonic() + 30
    while True:  # until the other threads have done some of the work
        others = time.process_time() - time.thread_time()
        ours()
        if time.process_time() - time.thread_time() - others > 1e-4:
            return
        assert time.monotonic() < deadline

def fork():
    if os.fork():
        assert os.wait()[1] == 0, "the child hung"
        ours()
        os._exit(0)
    signal.alarm(60)

{steps}
print(True, flush=True)
"""


@pytest.mark.parametrize(
    "steps",
    [
        "ours(); fork(); theirs(); ours_on_helpers()",
        "theirs(); ours(); fork(); ours_on_helpers(); fork(); theirs()",
        "import cyloss; theirs(); fork(); ours_on_helpers(); fork(); ours_on_helpers()",
        "theirs(); fork(); ours_on_helpers()",
        "import cyloss; fork(); ours_on_helpers(); fork(); theirs()",
    ],
)
def test_a_child_and_its_other_libraries_may_use_threads(tmp_path, steps):
    script = GENERATIONS.format(library=build_neighbour(tmp_path), steps=steps)
    assert run_script(script, OMP_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1")


def test_beside_a_runtime_with_only_openmp_4_5(tmp_path):
    """It cannot end its threads before a fork, so the child must not wait for them."""
    steps = "ours_on_helpers(); fork(); ours_on_helpers(); fork(); ours_on_helpers()"
    script = f"import ctypes; ctypes.CDLL({build_old_openmp(tmp_path)!r}, ctypes.RTLD_GLOBAL)"
    script += GENERATIONS.format(library=build_neighbour(tmp_path), steps=steps)
    assert run_script(script, OMP_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1")


IN_THE_CHILD = {
    "torch": "torch.set_num_threads(2); torch.ones(2**22).exp().sum()",
    "lightgbm": "lightgbm.train(dict(num_threads=2, verbose=-1), lightgbm.Dataset(x, x[:, 0]), 2)",
}


@pytest.mark.parametrize("name", IN_THE_CHILD)
@pytest.mark.slow
def test_our_threads_do_not_hang_another_library_in_a_child(name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}")
    script = f"""
        import os, signal, warnings, numpy as np, cyloss, {name}
        warnings.simplefilter("ignore", DeprecationWarning)
        x = np.random.default_rng(0).normal(size=(5000, 20))
        cyloss.softmax(x)
        if os.fork() == 0:
            signal.alarm(60)
            {IN_THE_CHILD[name]}
        else:
            print(os.wait()[1])
    """
    assert run_script(script, OMP_NUM_THREADS="2") == 0


IMPORT_IN_THE_CHILD = """
import ctypes, os, signal, warnings
warnings.simplefilter("ignore", DeprecationWarning)
{in_parent}
if os.fork() == 0:
    signal.alarm(60)
    import numpy as np, cyloss
    print((cyloss.get_num_threads(), float(cyloss.softmax(np.zeros((2000, 1024))).sum())))
else:
    assert os.wait()[1] == 0, "the child hung"
"""


def test_a_first_import_in_the_child_of_a_parent_that_used_openmp(tmp_path):
    in_parent = f"assert ctypes.CDLL({build_neighbour(tmp_path)!r}).team_size() == 3"
    script = IMPORT_IN_THE_CHILD.format(in_parent=in_parent)
    assert run_script(script, OMP_NUM_THREADS="3") == (1, 2000)


def test_a_first_import_in_the_child_of_a_parent_without_openmp_keeps_its_threads():
    assert run_script(IMPORT_IN_THE_CHILD.format(in_parent=""), OMP_NUM_THREADS="3") == (3, 2000)
