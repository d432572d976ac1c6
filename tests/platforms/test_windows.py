"""The wheel that MinGW-w64 cross-builds, installed and tested under Wine."""

import os
import re
import sys
import sysconfig
import zipfile

import pytest
from foreign import UnderWine, install_wheels, run_with_our_reference
from support.environments import SHOW_THREADS, TEST_TOOLS, copy_files, run, source_files
from support.library import assert_classifier_learns, build_classifier

from cyloss import _cpu

pytestmark = pytest.mark.xdist_group("windows")
MAKE = ["make", f"PYTHON={sys.executable}", "WINDOWS_PYTHON=.venv-windows"]
OBJDUMP = "x86_64-w64-mingw32-objdump"
# NumPy 2 does not run under Wine 8. The host's pip would leave out colorama and tzdata.
PACKAGES = ["numpy==1.26.4", "colorama", "tzdata", "Cython", "pip", "setuptools", *TEST_TOOLS]
PACKAGES += ["mpmath", "pandas", "scikit-learn", "scipy"]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = copy_files(source_files(), tmp_path_factory.mktemp("source"))
    run(*MAKE, "dist-windows", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout):
    (only,) = checkout.glob("dist/*-win_amd64.whl")
    return only


@pytest.fixture(scope="module")
def windows(checkout, wheel, tmp_path_factory):
    python = UnderWine(tmp_path_factory.mktemp("windows"), checkout / ".venv-windows")
    try:
        install_wheels(python.site, sysconfig.get_python_version(), ["win_amd64"], *PACKAGES)
        python.run(python.python, "-m", "pip", "install", "--no-index", f"Z:{wheel}")
        yield python
    finally:
        python.close()


def test_make_dist_builds_it_too_if_it_can(checkout):
    assert "--plat-name=win_amd64" in run(*MAKE, "--dry-run", "dist", cwd=checkout)
    assert "No wheel for Windows" in run(*MAKE[:2], "--dry-run", "dist", cwd=checkout)


def test_it_needs_no_library_of_mingw_and_has_their_licences(wheel, windows):
    modules = list(windows.site.glob("cyloss/**/*.pyd"))
    assert len(modules) == 17
    headers = run(OBJDUMP, "--private-headers", *modules, cwd=windows.folder)
    python = "python{}{}.dll".format(*sys.version_info)
    assert {*re.findall(r"DLL Name: (\S+)", headers)} == {"KERNEL32.dll", "msvcrt.dll", python}
    with zipfile.ZipFile(wheel) as archive:
        licences = b"".join(archive.read(name) for name in archive.namelist() if "/LICENSE" in name)
    for owner in (b"GCC RUNTIME LIBRARY EXCEPTION", b"GNU GENERAL PUBLIC LICENSE", b"winpthreads"):
        assert owner in licences


@pytest.mark.parametrize(("name", "register"), [("avx2", "ymm"), ("avx512", "zmm")])
def test_no_wide_move_counts_on_an_aligned_stack(windows, name, register):
    modules = windows.site.glob(f"cyloss/_kernels/{name}_*.pyd")
    assembly = run(OBJDUMP, "--disassemble", *modules, cwd=windows.folder)
    assert re.search(f"vfmadd.*%{register}", assembly)
    assert re.findall(r"vmov(?:ap|dqa).*%[yz]mm.*", assembly) == []


def test_it_is_threaded_and_vectorised(windows):
    shown = windows.printed_by(SHOW_THREADS).splitlines()
    assert {f"instruction set: {_cpu._instruction_sets()[-1]}", "threads: 2"} <= {*shown}


def test_openmp_sees_a_variable_that_python_set(windows):
    code = "import os; os.environ['OMP_NUM_THREADS'] = '37'; import cyloss; cyloss.show_config()"
    assert "threads: 37" in windows.printed_by(code).splitlines()


def test_the_gpu_backend_looks_for_the_driver_of_windows(windows):
    (windows.folder / "pycuda.py").touch()
    try:
        assert "driver (nvcuda.dll) could not be loaded" in windows.printed_by(SHOW_THREADS)
    finally:
        (windows.folder / "pycuda.py").unlink()


def test_a_build_without_gcc_says_what_it_needs(checkout, windows):
    for translated in checkout.glob("build/windows/build/generated/**/*.c"):
        translated.touch()  # Cython is slow under Wine
    with pytest.raises(AssertionError, match="error: cyloss needs GCC or Clang.*MinGW-w64"):
        run(windows.python, "setup.py", "build_ext", cwd=checkout / "build/windows")


def test_the_c_library(checkout, windows):
    prefix, compiler = windows.folder / "prefix", "x86_64-w64-mingw32-gcc-posix"
    headers = f"CFLAGS=-I{checkout}/.venv-windows/include"
    run(*MAKE, "install-lib", f"PREFIX={prefix}", f"CC={compiler}", headers, cwd=checkout)
    listed = run(OBJDUMP, "--private-headers", "bin/libcyloss.dll", cwd=prefix)
    assert {*re.findall(r"DLL Name: (\S+)", listed)} == {"KERNEL32.dll", "msvcrt.dll"}
    exported = re.findall(r"^\t\[ *\d+\] (\w+)$", listed, re.M)
    names = *_cpu.__pyx_capi__, "init_options", "version"
    assert {*exported} == {f"cyloss_{name}" for name in names}
    program = build_classifier(prefix, prefix / "bin/classifier.exe", compiler)
    variables = {"WINEPREFIX": windows.prefix, "WINEDEBUG": "-all", "PATH": os.environ["PATH"]}
    assert_classifier_learns("wine", program, **variables)


def test_the_suite(windows):
    run_with_our_reference(windows, "--thin", "--ignore=tests/api/test_types.py")
