"""Programs written against a release keep working. Never change what is in frozen/."""

import ctypes
import inspect
import math
import operator
import pickle
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.optional import linux_only

import cyloss

FROZEN = Path(__file__).with_name("frozen")
SIGNATURES = dict(re.findall(r"([\w.]+)\((.*)\)", (FROZEN / "signatures.txt").read_text()))
FUNCTIONS = re.findall(r"^cdef int (\w+)\(", (FROZEN / "cyloss/_cpu.pxd").read_text(), re.M)
MAKE_TARGETS = "build demo dist test test-wide test-dist test-cuda sanitize torch lint bench"
MAKE_TARGETS += " bench-cuda clean"
# Two equal logits, so log(2) and z_loss's 0.5 log(2)^2. It is the last field of the options.
EXPECTED = math.log(2) + 0.5 * math.log(2) ** 2

CYTHON_CONSUMER = f"""
from libc.stdint cimport int64_t
cimport cyloss

# Cython compares the signature of each function that is used, when this module is imported.
addresses = [{", ".join(f"<size_t>cyloss.{name}" for name in FUNCTIONS)}]

cdef double[2] logits = [0, 0]
cdef int64_t label = 1
cdef double loss
cdef cyloss.Options options = cyloss.default_options()
options.z_loss = 0.5
status = cyloss.softmax_cross_entropy_f64(
    logits, &label, NULL, 1, 2, 1, &options, &loss, NULL, NULL, NULL
)
print(status, len(set(addresses)), loss)
"""
C_CONSUMER = """
#include <cyloss.h>

int run(int64_t label, double *loss) {
    const double logits[2] = {0, 0};
    cyloss_options options = cyloss_default_options();
    options.z_loss = 0.5;
    if (cyloss_import()) return -1;
    return cyloss_softmax_cross_entropy_f64(
        logits, &label, NULL, 1, 2, 1, &options, loss, NULL, NULL, NULL);
}
"""


def breaks(released, current):
    """The parameters on which a call that suits `released` would fail or mean something else."""
    old, new = (inspect.signature(each).parameters for each in (released, current))
    positional = [each for each in new.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    broken = [
        name
        for name, each in new.items()
        if name not in old and each.default is each.empty and each.kind is not each.VAR_KEYWORD
    ]
    for place, (name, was) in enumerate(old.items()):
        now = new.get(name)
        if (
            now is None
            or now.kind not in (was.kind, was.POSITIONAL_OR_KEYWORD)
            or (was.kind <= was.POSITIONAL_OR_KEYWORD and positional[place : place + 1] != [now])
            or (was.default is not was.empty and now.default != was.default)
        ):
            broken.append(name)
    return broken


@pytest.mark.parametrize("name", SIGNATURES)
def test_python_signature(name):
    assert breaks(eval(f"lambda {SIGNATURES[name]}: 0"), operator.attrgetter(name)(cyloss)) == []


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        (lambda x, /, axis=-1, new=0, *, out=None, more=1: 0, []),
        (lambda x, /, axis=None, *, out=None: 0, ["axis"]),
        (lambda x, /, new=0, axis=-1, *, out=None: 0, ["axis"]),
        (lambda x, /, *, axis=-1, out=None: 0, ["axis"]),
        (lambda x, /, axis=-1: 0, ["out"]),
        (lambda x, /, axis=-1, *, out=None, needed: 0, ["needed"]),
    ],
)
def test_a_break_would_show(current, broken):
    assert breaks(lambda x, /, axis=-1, *, out=None: 0, current) == broken


def test_pickles_of_functions_and_their_results():
    """The objectives for boosters are in tests/boosting/."""
    stored = pickle.loads((FROZEN / "functions.pickle").read_bytes())
    scores = stored.pop("scores")
    assert (type(scores), scores.rank) == (type(cyloss.label_scores([[0.0]], [0])), 3)
    assert len(stored) == 19
    assert stored == {name: getattr(cyloss, name) for name in stored}


def test_make_targets():
    makefile = (Path(__file__).parents[2] / "Makefile").read_text()
    assert set(MAKE_TARGETS.split()) <= set(re.findall(r"^([\w-]+):", makefile, re.M))


def compile_library(source):
    library = source.with_suffix(".so")
    includes = [f"-I{FROZEN}", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(["cc", "-shared", "-fPIC", *includes, source, "-o", library], check=True)
    return library


@linux_only
def test_a_cython_module_compiled_against_the_release(tmp_path):
    pytest.importorskip("Cython")
    (tmp_path / "consumer.pyx").write_text(CYTHON_CONSUMER)
    translate = [sys.executable, "-m", "cython", "-3", "-M", f"-I{FROZEN}", "consumer.pyx"]
    subprocess.run(translate, cwd=tmp_path, check=True)
    assert "frozen/cyloss/_cpu.pxd" in (tmp_path / "consumer.c.dep").read_text()
    compile_library(tmp_path / "consumer.c")
    code = f"import sys; sys.path.append({str(tmp_path)!r}); import consumer"
    beside_cyloss = Path(cyloss.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=beside_cyloss)
    assert list(map(float, printed.split())) == [0, 34, pytest.approx(EXPECTED, rel=1e-14)]


@linux_only
def test_a_c_library_compiled_against_the_release(tmp_path):
    (tmp_path / "consumer.c").write_text(C_CONSUMER)
    run, loss = ctypes.PyDLL(str(compile_library(tmp_path / "consumer.c"))).run, ctypes.c_double()
    assert run(ctypes.c_int64(1), ctypes.byref(loss)) == 0
    assert loss.value == pytest.approx(EXPECTED, rel=1e-14)
    assert run(ctypes.c_int64(2), ctypes.byref(loss)) == 8  # STATUS_BAD_LABEL
