"""What some tests need, and only some Pythons and platforms have."""

import importlib
import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest

IS_CI = bool(os.environ.get("CI"))
# There a missing package is an error, so that no test goes unrun unnoticed.
_HAS_EVERY_PACKAGE = IS_CI and sys.version_info >= (3, 10) and sys.platform != "win32"
HAS_EXTENDED_PRECISION = np.finfo(np.longdouble).nmant > 52  # not on Windows or Apple's ARM
needs_extended_precision = pytest.mark.skipif(
    not HAS_EXTENDED_PRECISION, reason="longdouble is float64 here"
)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def has_packages(*names):
    return _HAS_EVERY_PACKAGE or all(map(find_spec, names))


def import_or_skip(name):
    return importlib.import_module(name) if _HAS_EVERY_PACKAGE else pytest.importorskip(name)
