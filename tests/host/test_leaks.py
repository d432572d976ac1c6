"""200,000 calls, good and bad, leave no memory and no reference behind."""

import ctypes
import gc
import sys
import warnings

import numpy as np
import pytest
from isolation import run_function
from outcomes import BEST, arrays_of, fused_methods, threads, weighted, with_each_array
from support.catalog import VARIANT, VARIANTS, WITH_TARGETS, signed
from support.layouts import byte_swapped, fortran, unaligned

pytestmark = pytest.mark.slow
CALLS = 200_000  # so that each scenario has hundreds of rounds


class MallocInfo(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_int * 10)]


def allocated():
    """Python's blocks, and malloc's bytes."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallocInfo
    gc.collect()
    sys._clear_type_cache()
    figures = mallinfo().figures
    return sys.getallocatedblocks(), figures[4] + figures[7]  # mapped, and on the heap


def good_calls(variant):
    call = weighted(variant, (6, 5))
    yield call
    yield with_each_array(call, np.ndarray.tolist)
    yield with_each_array(call, byte_swapped).but(prediction=fortran(call.prediction))
    if variant.is_loss:
        yield call.but(reduction="none", grad_output=signed(variant.loss_shape((6, 5))))


def bad_calls(variant):
    call = weighted(variant, (6, 5))
    yield call.but(prediction=call.prediction.astype(str))
    yield call.but(out=np.empty(1))
    if variant in WITH_TARGETS:
        yield call.but(target=call.target - 7)
    if variant.target:
        yield call.but(target=call.target[1:])
    if variant.is_loss:
        yield call.but(normalizer=-1.5)


def scenarios():
    """(call, method, whether it fails)"""
    each = [(call, False) for variant in VARIANTS for call in good_calls(variant)]
    each += [(call, True) for variant in VARIANTS for call in bad_calls(variant)]
    found = [(call, method, fails) for call, fails in each for method in fused_methods(call)]
    small, threaded = VARIANT["sce"].make((6, 5)), VARIANT["sce"].make((400, 100))
    return [
        *found,
        (small, "__call__", False),
        (small.but(out=np.empty_like(small.prediction)), "grad", False),
        (small.but(out=unaligned(small.prediction)), "grad", False),
        (small.but(prediction=np.ma.array(small.prediction)), "grad", True),
        (small.but(target=[0, [1]]), "grad", True),
        (threaded, "grad", False),
        (threaded.but(target=threaded.target - 7), "grad", True),
    ]


def run_round(cases):
    for call, method, fails in cases:
        try:
            call.run(BEST, method)
        except (TypeError, ValueError):
            assert fails
        else:
            assert not fails


def growth():
    warnings.simplefilter("ignore")  # older NumPy warns of a ragged list
    cases = scenarios()
    rounds = -(-CALLS // len(cases))
    watched = [item for call, _, _ in cases for item in (*call.arrays, *call.options.values())]
    watched += [array.dtype for call, _, _ in cases for array in arrays_of(call).values()]
    watched += [None, True, False, ValueError, TypeError]
    references = np.zeros((2, len(watched)), int)
    memory = np.zeros((2, 2), int)
    # The first rounds fill caches. Before 3.11, Python gives a function one at its 1024th call.
    warm_up = 20 if sys.version_info >= (3, 11) else rounds
    with threads(2):
        for index, count in enumerate([warm_up, rounds]):
            for _ in range(count):
                run_round(cases)
            memory[index] = allocated()
            references[index] = list(map(sys.getrefcount, watched))
    return rounds, *np.diff(memory, axis=0)[0].tolist(), int(abs(np.diff(references, axis=0)).max())


def test_no_leaks():
    rounds, blocks, malloc_bytes, references = run_function(growth)
    print(f"{rounds} rounds: {blocks} blocks, {malloc_bytes} bytes, {references} references")
    # A leak in any one scenario would cost an object, or malloc's 32 bytes, in every round.
    assert blocks < rounds / 10
    assert malloc_bytes < 32 * rounds / 2
    assert references < rounds / 10
