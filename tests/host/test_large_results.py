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
from isolation import run_function, status_bytes

import cyloss
import cyloss.special
from cyloss import _cpu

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
    "special.expit": (cyloss.special.expit, 0.5),
}


@pytest.fixture(autouse=True)
def nothing_kept():
    _cpu._free_kept_blocks()
    yield
    _cpu._free_kept_blocks()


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
    assert len(addresses) == _cpu._free_kept_blocks() == 1


@pytest.mark.parametrize("lost_row", [None, 10, ROWS - 50])
def test_a_block_that_has_lost_a_page_is_replaced(lost_row):
    """It would have lost its huge pages too. Only a reused block still holds the old result."""
    start, page = cyloss.softmax(zeros()).ctypes.data, mmap.PAGESIZE
    if lost_row is not None:
        lost = ctypes.c_void_p((start + 4 * CLASSES * lost_row) // page * page + page)
        assert ctypes.CDLL(None).madvise(lost, ctypes.c_size_t(page), mmap.MADV_DONTNEED) == 0
    blank = _cpu._empty_result((ROWS - 100, CLASSES), np.float32)
    assert (blank[200, 0] == 1 / CLASSES) == (lost_row is None)
    assert _cpu._free_kept_blocks() == 0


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
    with pytest.raises(TypeError):
        cyloss.special.expit(zeros(), wrong=1)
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


def test_at_most_four_blocks_are_kept_and_the_system_may_take_them():
    results = [cyloss.softmax(zeros()) for _ in range(6)]
    size = results[0].nbytes
    results.clear()
    assert lazily_freed_bytes() > 3 * size
    assert _cpu._free_kept_blocks() == 4


def test_at_most_an_eighth_of_the_memory_is_kept():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    for share, kept in (1 / 7, 0), (1 / 25, 2):
        blocks = [_cpu._empty_result((int(memory * share),), np.uint8) for _ in range(3)]
        blocks.clear()
        assert _cpu._free_kept_blocks() == kept


def after_a_limit_is_set(name):
    make, value = MAKERS[name]
    cyloss.set_num_threads(1)
    small, large = zeros(), zeros(3 * ROWS)
    results = [cyloss.softmax(small) for _ in range(4)]
    results.clear()
    resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + 2**24, -1))
    last = float(make(large)[-1, -1])
    return last == value, _cpu._free_kept_blocks()


@pytest.mark.parametrize("name", ["softmax", "special.expit"])
def test_kept_blocks_make_way_when_memory_runs_out(name):
    assert run_function(after_a_limit_is_set, name) == (True, 0)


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
        is_intact = (held == 1 / CLASSES).all() and _cpu._free_kept_blocks() == 0
        del held
        os._exit(not (is_intact and (cyloss.sigmoid(zeros()) == 0.5).all()))
    return os.wait()[1], bool((held == 1 / CLASSES).all())


def test_a_child_reuses_its_own_copy_of_a_block():
    assert run_function(results_around_a_fork) == (0, True)


def test_a_hessian_in_place_beside_a_gradient_that_bypasses_the_cache(cpu):
    """The input is then checked in a dry run, which has no result."""
    x = zeros()
    out = np.ones_like(x), x
    gradient, hessian = cyloss.binary_cross_entropy_with_logits.grad_and_hess(
        x, np.ones_like(x), reduction="sum", out=out
    )
    assert (gradient == -0.5).all() and (hessian == 0.25).all()


def test_a_class_axis_hessian_in_place_beside_such_a_gradient(cpu):
    x = zeros()
    out, targets = (np.ones_like(x), x), np.full_like(x, 1 / CLASSES)
    gradient, hessian = cyloss.softmax_cross_entropy.grad_and_hess(
        x, targets, reduction="sum", out=out
    )
    assert not gradient.any()
    np.testing.assert_allclose(hessian[::7], (CLASSES - 1) / CLASSES**2, rtol=1e-5)
