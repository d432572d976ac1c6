"""Compiled consumers, built against the installed wheel as their own comments say."""

import json
import shutil
import subprocess
import sysconfig

import numpy as np
import pytest
from support.catalog import BCEL, SCE, call
from support.checks import assert_between, expected
from support.environments import ROOT, run

import cyloss


@pytest.fixture(scope="module")
def regression(installed, tmp_path_factory):
    """Runs `fit` on JSON arguments, on three threads."""
    folder = tmp_path_factory.mktemp("regression")
    shutil.copy(ROOT / "examples/softmax_regression.pyx", folder)
    run(installed.python.with_name("cythonize"), "-i", "softmax_regression.pyx", cwd=folder)
    code = """
import json, numpy as np
from softmax_regression import fit
try:
    print(json.dumps([array.tolist() for array in fit(np.array({}), np.array({}), *{})]))
except ValueError as error:
    print(json.dumps(str(error)))
"""
    return lambda features, labels, *rest: json.loads(
        run(
            installed.python,
            "-c",
            code.format(features, labels, rest),
            cwd=folder,
            OMP_NUM_THREADS="3",
        )
    )


def test_cython_regression_learns_what_python_does(regression):
    rng, classes, steps, rate = np.random.default_rng(0), 10, 20, 0.5
    features = rng.normal(size=(200, 6))
    labels = (features @ rng.normal(size=(6, classes))).argmax(axis=1)
    weights, history = np.zeros((6, classes)), []
    for _ in range(steps):
        loss, grad = cyloss.softmax_cross_entropy.value_and_grad(features @ weights, labels)
        weights -= rate * features.T @ grad
        history.append(loss)

    fitted, losses = regression(features.tolist(), labels.tolist(), classes, steps, rate)
    np.testing.assert_allclose(fitted, weights, rtol=0, atol=1e-12)
    np.testing.assert_allclose(losses, history, rtol=1e-12)
    assert losses[0] == pytest.approx(np.log(classes))
    assert losses[-1] < losses[0] / 2


def test_cython_regression_reports_a_bad_label(regression):
    assert regression([[1.0], [2.0]], [0, 3], 3, 1, 0.1) == "row 1: a label names no class"


@pytest.fixture(scope="module")
def embedded(installed):
    """Runs the program. It finds the environment through PATH."""
    variables = sysconfig.get_config_vars()
    config = f"{variables['BINDIR']}/python{variables['LDVERSION']}-config"
    flags = installed.run(config, "--includes", "--ldflags", "--embed").split()
    include = installed.printed_by("import cyloss; print(cyloss.get_include())")
    flags += [f"-I{include}", f"-Wl,-rpath,{variables['LIBDIR']}", "-std=c99", "-Wall", "-Werror"]
    installed.run("cc", "tests/distribution/embedded.c", "-o", "embedded", *flags)
    return lambda *arguments, **variables: subprocess.run(
        [installed.folder / "embedded", *map(str, arguments)],
        env={"PATH": str(installed.python.parent), **variables},
        capture_output=True,
        text=True,
    )


def assert_as_in_python(case, loss, grad):
    python_loss, python_grad = getattr(cyloss, case.name).value_and_grad(
        *case.arrays, **case.options
    )
    assert (loss, grad) == (python_loss, python_grad.tolist())
    for result, ends in zip((python_loss, python_grad), expected(case)):
        assert_between(result, ends, case.name)


def test_the_c_program_prints_what_python_returns(embedded):
    logits = [2.0, 0.5, -1.0, 7.25]
    done = embedded(1, *logits)
    assert (done.returncode, done.stderr) == (0, "")
    loss, *grad = map(float, done.stdout.split())
    assert_as_in_python(call(SCE, np.array(logits), 1, label_smoothing=0.1), loss, grad)


def test_the_c_program_reports_a_bad_label(embedded):
    done = embedded(2, 0.5, 0.5)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "a label names no class\n")


def test_the_c_program_reports_a_failed_import(embedded):
    done = embedded(0, 0.5, 0.5, CYLOSS_SIMD="mmx")
    assert (done.returncode, done.stdout) == (1, "")
    assert "ValueError: CYLOSS_SIMD" in done.stderr


def test_ctypes_returns_what_python_does(installed):
    logits, targets = [2.0, -1.0, 0.5, -30.0], [1, 0, 0.25, 0]
    code = f"""
from examples.with_ctypes import value_and_grad
loss, grad = value_and_grad({logits}, {targets})
print([loss, grad.tolist()])
"""
    loss, grad = json.loads(installed.printed_by(code))
    assert_as_in_python(call(BCEL, np.float32(logits), np.float32(targets)), loss, grad)


def test_ctypes_reports_a_bad_target(installed):
    code = """
import pytest
from examples.with_ctypes import value_and_grad
print(pytest.raises(ValueError, value_and_grad, [0, 0, 0], [0, 1, 2]).value)
"""
    assert installed.printed_by(code).startswith("index 2: a target is")


def test_the_recipe_for_numba_needs_only_the_wheel(installed):
    installed.install("numba")
    installed.run_tests("tests/c_api/test_ctypes.py")
