"""Worker processes, however they start, finish and give their parent's bits."""

import multiprocessing
import threading
import warnings

import joblib
import pytest
from isolation import run_function, run_script
from neighbour import build_neighbour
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
def test_workers_started_after_threaded_calls(run_workers, kind):
    before, in_workers, after = run_function(
        in_parent_workers_and_parent, run_workers, kind, OMP_NUM_THREADS="3"
    )
    assert before == in_workers == after


def ask_for_threads(call):
    cyloss.set_num_threads(4)
    return cyloss.get_num_threads(), checksums(call)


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


def test_children_forked_during_a_call_run_on_one_thread_and_say_so():
    (count, bits), *children = run_function(fork_beside_a_busy_thread)
    assert count == 4
    assert children == [(1, bits)] * 5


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
