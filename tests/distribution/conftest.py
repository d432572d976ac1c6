"""One `make dist`, and one installation of its wheel, for all the tests that can share them."""

import sys

import pytest
from support.environments import TEST_TOOLS, Environment, copy_files, run, source_files


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # Each parallel worker has fixtures of its own, so these tests have to share a worker.
    for item in items:
        if "dist" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("dist"))


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    source = copy_files(source_files(), tmp_path_factory.mktemp("source"))
    # What a build in place leaves behind must not be packed.
    (source / "cyloss/_kernels/stale.so").touch()
    (source / "cyloss/_cpu.c").touch()
    run("make", "dist", f"PYTHON={sys.executable}", cwd=source)
    return source / "dist"


@pytest.fixture(scope="session")
def wheel(dist):
    (only,) = dist.glob("*linux*.whl")
    return only


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.install(wheel, *TEST_TOOLS, "Cython", "setuptools")
    return environment
