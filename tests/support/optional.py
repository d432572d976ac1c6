"""Test dependencies that are left out on Python 3.9, and required everywhere else."""

import importlib
import sys

import pytest

HAS_BOOSTERS_AND_DASK = sys.version_info >= (3, 10)


def import_or_skip(name):
    if not HAS_BOOSTERS_AND_DASK:
        pytest.skip(f"{name} is tested on Python 3.10 and later", allow_module_level=True)
    return importlib.import_module(name)
