"""Builds and runs programs on an installed libcyloss, as its users would."""

import re
import subprocess

import numpy as np

from support import reference
from support.environments import ROOT, run

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]


def pkg_config(prefix, *arguments):
    variables = {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
    return run("pkg-config", *arguments, "cyloss", cwd=prefix, **variables).split()


def build_classifier(prefix, program, *compiler):
    (libraries,) = pkg_config(prefix, "--variable=libdir")
    flags = [*pkg_config(prefix, "--cflags", "--libs"), f"-Wl,-rpath,{libraries}"]
    source = ROOT / "examples/softmax_classifier.c"
    run(*compiler, "-std=c99", "-O1", *WARNINGS, source, "-o", program, *flags, cwd=prefix)
    return program


def run_alone(*command, given="", **variables):
    """With an empty environment. Return the exit status, and what it wrote to each stream."""
    options = {"input": given, "capture_output": True, "text": True, "timeout": 300}
    done = subprocess.run(command, env=variables, **options)
    return done.returncode, done.stdout, done.stderr


def assert_classifier_learns(*command, **variables):
    """On enough rows for two threads, and as the same descent does in NumPy."""
    rng, rows, classes = np.random.default_rng(0), 1100, 30
    features = rng.normal(size=(rows, 4))
    labels = (features @ rng.normal(size=(4, classes))).argmax(axis=1)
    lines = [
        " ".join(map(repr, [label, *row]))
        for label, row in zip(*map(np.ndarray.tolist, (labels, features)))
    ]
    given = "\n".join([f"{rows} 4 {classes}", *lines])
    status, printed, errors = run_alone(*command, given=given, **variables)
    assert (status, errors) == (0, "")

    x, weights = np.c_[features, np.ones(rows)], np.zeros((5, classes))
    targets = 0.95 * np.eye(classes)[labels] + 0.05 / classes
    for _ in range(100):
        log_probs = reference.log_softmax(x @ weights).value.astype(np.float64)
        weights -= 0.5 * x.T @ (np.exp(log_probs) - targets) / rows
    wanted = -(targets * log_probs).sum() / rows, np.mean((x @ weights).argmax(axis=1) == labels)
    loss, accuracy = map(float, re.fullmatch(r"loss (.+), accuracy (.+)\s+", printed).groups())
    assert abs(loss / wanted[0] - 1) < 1e-11
    assert accuracy == round(wanted[1], 4) > 0.5
