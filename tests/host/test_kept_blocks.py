"""The memory of large results is reused, within its bounds, and never while it is in use."""

import ctypes
import mmap
import os
import pickle
import resource
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from isolation import run_function, run_script, status_bytes

import cyloss
import cyloss.special
from cyloss._host import large_results

pytestmark = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "1.22.0", reason="needs NumPy's hook for allocators"
)
CLASSES = 1024
ROWS = 9000  # 37 MB of float32
MAKERS = {
    "softmax": (cyloss.softmax, 1 / CLASSES),
    "gradient": (lambda x: cyloss.binary_cross_entropy.grad(x, x, reduction="sum"), 0),
    "Fortran order": (lambda x: cyloss.softmax(x.T, axis=0), 1 / CLASSES),
    "special.softmax": (lambda x: cyloss.special.softmax(x, axis=1), 1 / CLASSES),
}


@pytest.fixture(autouse=True)
def nothing_kept():
    large_results.free_kept_blocks()
    yield
    large_results.free_kept_blocks()


def zeros(rows=ROWS):
    return np.zeros((rows, CLASSES), np.float32)


@pytest.mark.parametrize("name", MAKERS)
def test_a_block_is_reused_only_after_its_last_view_has_gone(name):
    make, value = MAKERS[name]
    result = make(zeros())
    address, view = result.ctypes.data, memoryview(result[5:7, 5:7])
    del result
    other = cyloss.log_softmax(zeros())
    assert other.ctypes.data != address
    assert view.tolist() == [[value] * 2] * 2
    del view
    again = make(zeros())
    assert again.ctypes.data == address
    assert (again == value).all()


def test_batches_of_other_sizes_share_a_block():
    addresses = {cyloss.softmax(zeros(rows)).ctypes.data for rows in (9000, 8200, 11_000, 9001)}
    assert len(addresses) == large_results.free_kept_blocks() == 1


@pytest.mark.parametrize("lost_row", [None, 10, ROWS - 50])
def test_a_block_that_has_lost_a_page_is_replaced(lost_row):
    """It would have lost its huge pages too. Only a reused block still holds the old result."""
    start, page = cyloss.softmax(zeros()).ctypes.data, mmap.PAGESIZE
    if lost_row is not None:
        lost = ctypes.c_void_p((start + 4 * CLASSES * lost_row) // page * page + page)
        assert ctypes.CDLL(None).madvise(lost, ctypes.c_size_t(page), mmap.MADV_DONTNEED) == 0
    blank = large_results.empty_result((ROWS - 100, CLASSES), np.float32)
    assert (blank[200, 0] == 1 / CLASSES) == (lost_row is None)
    assert large_results.free_kept_blocks() == 0


def test_a_result_is_an_ordinary_array():
    result = cyloss.softmax(zeros())
    assert (type(result), result.base, result.flags.owndata) == (np.ndarray, None, True)
    assert (pickle.loads(pickle.dumps(result)) == 1 / CLASSES).all()
    result.resize((2 * ROWS, CLASSES), refcheck=False)
    assert (result[:ROWS] == 1 / CLASSES).all() and not result[ROWS:].any()
    result.resize(3, refcheck=False)
    assert result.tolist() == [1 / CLASSES] * 3


def numpy_core():
    return np._core if hasattr(np, "_core") else np.core


def test_other_arrays_keep_numpys_allocator():
    for make, _ in MAKERS.values():
        make(zeros())
    with pytest.raises(MemoryError):
        large_results.empty_result((2**60,), np.uint8)
    assert numpy_core().multiarray.get_handler_name(np.empty(3)) == "default_allocator"


def allocator_of_a_result_under_the_programs_own():
    api = ctypes.pythonapi
    api.PyCapsule_GetPointer.restype, api.PyCapsule_New.restype = ctypes.c_void_p, ctypes.py_object
    module = numpy_core()._multiarray_umath
    address = api.PyCapsule_GetPointer(ctypes.py_object(module._ARRAY_API), None)
    table = (ctypes.c_void_p * 307).from_address(address)
    default = api.PyCapsule_GetPointer(ctypes.py_object.from_address(table[306]), b"mem_handler")
    own = ctypes.create_string_buffer(b"own\0" + ctypes.string_at(default, 168)[4:])
    capsule = api.PyCapsule_New(own, b"mem_handler", None)
    set_allocator = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(table[304])
    before = set_allocator(capsule)
    name = module.get_handler_name(cyloss.softmax(zeros()))
    set_allocator(before)
    return name


def test_a_programs_own_allocator_is_respected():
    assert run_function(allocator_of_a_result_under_the_programs_own) == "own"


def lazily_freed_bytes():
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("LazyFree:"))


def pair(x):
    return cyloss.binary_cross_entropy_with_logits.grad_and_hess(x, x)


def test_only_one_calls_blocks_are_kept_and_the_system_may_take_them():
    results = [cyloss.softmax(zeros()) for _ in range(3)]
    size, before = results[0].nbytes, lazily_freed_bytes()  # other libraries free lazily too
    results.clear()
    assert 0.8 * size < lazily_freed_bytes() - before < 1.3 * size
    assert large_results.free_kept_blocks() == 1
    results = [pair(zeros()), cyloss.softmax(zeros()), pair(zeros())]
    while results:
        del results[0]
    assert large_results.free_kept_blocks() == 2


def test_a_gradient_and_its_hessian_both_reuse_blocks():
    addresses, results = set(), None
    for rows in 9000, 9000, 8200, 10_800, 9000, 9000:
        results = pair(zeros(rows))  # while the last pair is still held
        addresses.update(each.ctypes.data for each in results)
        assert results[1][-1, -1] == pytest.approx(0.25 / results[1].size)
    assert len(addresses) == 4


@pytest.mark.parametrize(("kept", "wanted"), [(ROWS, 2 * ROWS), (2 * ROWS, ROWS)])
def test_a_request_that_no_block_suits_frees_them_all(kept, wanted):
    pair(zeros(kept))
    held = cyloss.softmax(zeros(wanted))
    assert large_results.free_kept_blocks() == 0 and held.shape[0] == wanted


def blocks_kept_of_a_pair(megabytes):
    blocks = [large_results.empty_result((megabytes << 20,), np.uint8) for _ in range(2)]
    blocks.clear()
    return large_results.free_kept_blocks()


@pytest.mark.parametrize(
    ("setting", "megabytes", "kept"),
    [("", 512, 2), ("", 513, 1), ("", 1025, 0), ("0", 40, 0), ("79", 40, 1), ("3000", 1025, 2)],
)
def test_the_cap(setting, megabytes, kept):
    assert run_function(blocks_kept_of_a_pair, megabytes, CYLOSS_KEPT_MB=setting) == kept


@pytest.mark.parametrize("setting", ["-1", "1GB"])
def test_a_cap_that_is_no_number(setting):
    with pytest.raises(AssertionError, match=f"CYLOSS_KEPT_MB is '{setting}'; expected a whole"):
        run_script("import cyloss", CYLOSS_KEPT_MB=setting)


def after_a_limit_is_set(rows):
    cyloss.set_num_threads(1)
    x = zeros(rows)
    pair(zeros())
    resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + 2**20, -1))
    last = float(cyloss.softmax(x)[-1, -1])
    return last, large_results.free_kept_blocks()


@pytest.mark.parametrize("rows", [ROWS // 2, 2 * ROWS])
def test_kept_blocks_make_way_when_memory_runs_out(rows):
    assert run_function(after_a_limit_is_set, rows) == (1 / CLASSES, 0)


def test_threads_never_share_a_block():
    def work(number):
        x = zeros(8200 + 100 * (number % 5))
        x[:, number] = 1000
        return bool((cyloss.softmax(x)[:, number] == 1).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(24)))


def results_around_a_fork():
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    held = cyloss.softmax(zeros())
    cyloss.softmax(zeros())
    if os.fork() == 0:
        is_intact = (held == 1 / CLASSES).all() and large_results.free_kept_blocks() == 0
        del held
        os._exit(not (is_intact and (cyloss.sigmoid(zeros()) == 0.5).all()))
    return os.wait()[1], bool((held == 1 / CLASSES).all())


def test_a_child_reuses_its_own_copy_of_a_block():
    assert run_function(results_around_a_fork) == (0, True)
