"""Each Python builds from source, installs, and passes some of the tests."""

import os
import sysconfig
from pathlib import Path

import pytest
from support import newest_scipy
from support.contents import assert_installed_whole
from support.environments import (
    BASELINE_ONLY,
    EACH_OPERATION,
    HASTIEST,
    HASTY,
    TEST_TOOLS,
    Environment,
    from_conda_forge,
    script,
)
from support.lent_reference import lending

SHORT_TESTS = [EACH_OPERATION, "tests/api/test_interface.py", "tests/api/test_configuration.py"]
SPECIAL_TESTS = "tests/integrations/test_special.py"
NEWER = ["3.10", "3.11", "3.12", "3.13", "3.14"]


def find_python(version, folder):
    """From pyenv, or else from conda-forge."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for found in pyenv.glob(f"versions/{version}.*[0-9]/bin/python"):
        return found
    wanted = f"python-freethreading={version[:-1]}" if "t" in version else f"python={version}"
    return from_conda_forge(folder / "conda", wanted) / "bin/python"


def installed_on(version, source, flags, *requirements):
    folder = source.parent
    environment = Environment(folder, find_python(version, folder))
    if "--group" in requirements:
        environment.install("pip>=25.1")
    compiler = script(folder / "hasty-cc", f'exec cc "$@" {flags}')
    environment.install(*requirements, source, CC=compiler, **BASELINE_ONLY)
    assert_installed_whole(environment, ["baseline"])
    tag = environment.printed_by("import cyloss; print(cyloss._cpu.__file__)").split("-")[-4]
    assert tag == version.replace(".", "")
    return environment


def test_the_oldest_python_and_numpy_and_then_numpy_2(source):
    environment = installed_on("3.9", source, HASTY, "--group", "test-oldest")
    numpy_version = "import numpy; print(numpy.__version__)"
    assert environment.printed_by(numpy_version) == "1.19.5"
    # That file tests C headers, which need no Python and are not installed.
    left_out = ["kernels/test_vector_math.py"]
    # These are slow, and test the kernels, which are the same on every Python.
    left_out += ["kernels/test_widths.py", "c_api/test_c_memory.py"]
    left_out += [f"host/test_{name}.py" for name in ("guard_pages", "memory", "size", "threads")]
    left_out += ["integrations/test_special.py"]  # which runs next, with a newer SciPy's results
    environment.run_tests("--thin", *(f"--ignore=tests/{name}" for name in left_out))
    with lending(newest_scipy.answer) as variables:
        environment.run_tests(SPECIAL_TESTS, **variables)
    for version in "1.21.6", "1.22.0":  # between which NumPy changed how it picks a ufunc's loop
        environment.install(f"numpy=={version}")
        environment.run_tests(f"{SPECIAL_TESTS}::test_a_float_keeps_its_dtype")

    environment.install("numpy>=2", "ml_dtypes")
    assert environment.printed_by(numpy_version).startswith("2.")
    environment.run_tests(EACH_OPERATION)


@pytest.mark.parametrize("version", [v for v in NEWER if v != sysconfig.get_python_version()])
def test_a_newer_python(source, version):
    installed_on(version, source, HASTIEST, *TEST_TOOLS).run_tests(*SHORT_TESTS)


def test_free_threaded_python_stays_free(source):
    environment = installed_on("3.14t", source, HASTY, *TEST_TOOLS)
    has_gil = "import sys, cyloss, cyloss.special; print(sys._is_gil_enabled())"
    assert environment.printed_by(has_gil) == "False"
    concurrent = ["tests/host/test_threads.py", "-k", "not the_same_bits"]
    # A test tool's own extension module must not bring the GIL back.
    environment.run_tests(*SHORT_TESTS, *concurrent, PYTHON_GIL=0)
