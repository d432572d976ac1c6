"""The whole package, cross-compiled, on Debian's arm64 Python and NumPy's wheel under qemu."""

import re
import shutil
import sys

import pytest
from foreign import Emulated, install_wheels, run_with_our_reference
from support.contents import extension_modules, files_under
from support.environments import SHOW_THREADS, TEST_TOOLS, copy_files, run, source_files
from support.library import assert_classifier_learns, build_classifier

pytestmark = pytest.mark.xdist_group("aarch64")
COMPILER = "aarch64-linux-gnu-gcc"
TOPICS = {
    "api": "configuration extremes language reported_faults several_axes target_forms values "
    "weight_scales weights",
    "kernels": "widths",
    "linear": "linear",
    "plan": "dtypes errors layouts out",
}
TESTS = [f"tests/{key}/test_{name}.py" for key, names in TOPICS.items() for name in names.split()]
TESTS += ["tests/c_api/test_c_values.py", "tests/host/test_rounding_mode.py"]
NOT_HUGE = "not too_large_for_the_caches and not threads_change_no_bit"


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aarch64")
    python = Emulated(folder, "arm64", "qemu-aarch64")
    tags = ["manylinux_2_28_aarch64", "manylinux2014_aarch64"]
    install_wheels(python.site, python.version, tags, "numpy", *TEST_TOOLS)
    python.cross_compile(copy_files(source_files(), folder / "source"), COMPILER)
    return python


def test_it_has_the_baseline_kernels_and_threads(arm):
    modules = {name for name in files_under(arm.site / "cyloss") if name.endswith(".so")}
    assert modules == extension_modules(["baseline"])
    shown = arm.printed_by(f"{SHOW_THREADS}; import platform; print(platform.machine())")
    assert {"instruction set: baseline", "threads: 2", "aarch64"} <= {*shown.splitlines()}


@pytest.mark.parametrize(("precision", "lanes"), [("f32", "4s"), ("f64", "2d")])
def test_every_formula_fuses_whole_neon_vectors(arm, precision, lanes):
    module = arm.site / f"cyloss/_kernels/baseline_{precision}.so"
    assembly = run("aarch64-linux-gnu-objdump", "--disassemble", module, cwd=arm.folder)
    kernels = re.findall(r"^\w+ <\w+formulas(\w+_kernel)>:$(.*?)^$", assembly, re.M | re.S)
    assert len(kernels) > 20
    unfused = [name for name, body in kernels if not re.search(rf"fml[as]\tv\d+\.{lanes}", body)]
    # Those have no exp or log.
    assert [name for name in unfused if not re.search(r"nll|\dsoftmax_softmax_grad", name)] == []
    if precision == "f32":
        assert re.search(r"fcvtl\tv\d+\.4s, v\d+\.4h", assembly)
        assert re.search(r"fcvtn\tv\d+\.4h, v\d+\.4s", assembly)


def test_the_kernels(arm):
    run_with_our_reference(arm, "--thin", "-m", "not large", "-k", NOT_HUGE, *TESTS)


def test_the_c_library(arm):
    source, prefix = arm.folder.parent / "source", arm.folder.parent / "prefix"
    make = ["make", f"PYTHON={sys.executable}", f"CC={COMPILER}", f"PREFIX={prefix}"]
    run(*make, "install-lib", cwd=source)
    program = build_classifier(prefix, prefix / "classifier", COMPILER)
    assert_classifier_learns(shutil.which("qemu-aarch64"), "-L", arm.root, program)
    tests = ["tests/c_api/test_c_values.py", "tests/c_api/test_c_statuses.py"]
    run_with_our_reference(arm, "--thin", "-k", NOT_HUGE, *tests, LIBCYLOSS=prefix)
