"""Each processor has its own way to set the mode. test_neighbours.py goes further, with C."""

import ctypes
import platform
import sys

import pytest
from outcomes import checksums, threads
from support.catalog import VARIANT

UPWARD = {"x86_64": 0x800, "AMD64": 0x200, "aarch64": 0x400000, "arm64": 0x400000, "ppc64le": 2}
LIBM = {"win32": "ucrtbase", "linux": "libm.so.6"}


@pytest.mark.parametrize("id", ["bcel", "sce"])
def test_a_call_neither_obeys_nor_changes_the_callers_rounding(id):
    libm, call, tiny = ctypes.CDLL(LIBM.get(sys.platform)), VARIANT[id].make((700, 100)), 1e-30
    with threads(2):
        to_nearest = checksums(call)
        assert libm.fesetround(UPWARD[platform.machine()]) == 0
        try:
            upward, still_rounds_up = checksums(call), 1 + tiny > 1
        finally:
            libm.fesetround(0)
    assert still_rounds_up
    assert upward == to_nearest
