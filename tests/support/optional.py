"""What some tests need, and only some Pythons and platforms have."""

import importlib
import sys

import numpy as np
import pytest

HAS_BOOSTERS_AND_DASK = sys.version_info >= (3, 10) and sys.platform != "win32"
HAS_EXTENDED_PRECISION = np.finfo(np.longdouble).nmant > 52  # not on Windows or Apple's ARM
needs_extended_precision = pytest.mark.skipif(
    not HAS_EXTENDED_PRECISION, reason="longdouble is float64 here"
)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def import_or_skip(name):
    if not HAS_BOOSTERS_AND_DASK:
        pytest.skip(f"{name} is not tested on Python 3.9 or Windows", allow_module_level=True)
    return importlib.import_module(name)
