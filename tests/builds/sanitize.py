"""Builds a copy of the package with AddressSanitizer and UBSan, and runs the shared tests on it.

Arguments go to pytest, in place of the default choice of tests. Paths must be absolute.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution

from cyloss._cpu import _instruction_sets
from setup import INSTRUCTION_SETS, BuildForCompiler, extensions

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build/sanitize"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FLAGS = [
    *SANITIZERS,
    "-O1",
    "-g1",
    "-fno-wrapv",  # Python's own flags make signed overflow wrap, which would hide it
    "-Dalways_inline=unused",  # forced inlining takes seven times as long to compile
]
# The others run compilers or fresh interpreters, measure memory, or test the tests.
TESTS = [
    "plan/test_dtypes.py",
    "plan/test_errors.py",
    "api/test_extremes.py",
    "plan/test_layouts.py",
    "api/test_target_forms.py",
    "plan/test_out.py",
    "api/test_several_axes.py",
    "api/test_values.py",
    "api/test_weight_scales.py",
    "api/test_weights.py",
    "kernels/test_widths.py",
    "c_api/test_c_statuses.py",
    "c_api/test_c_values.py",
    "host/test_fuzz.py",
    "host/test_threads.py::test_the_same_bits_on_64_threads",
    "host/test_user_input.py",
]
# Slow, and they reach no code that the rest does not.
LEFT_OUT = "not change_no_bit and not changes_no_bit and not tensor"
# One past the end of a NumPy array, which only a working sanitizer notices.
OVERRUN = """
import numpy as np, cyloss
cyloss.softmax(np.lib.stride_tricks.as_strided(np.zeros(1000), (1001,)))
"""


def build():
    levels = {name: INSTRUCTION_SETS[name] for name in _instruction_sets()}
    modules = extensions(levels)
    for extension in modules:
        extension.extra_compile_args += FLAGS
        extension.extra_link_args += SANITIZERS
        extension.depends.append(__file__)
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "cyloss", FOLDER / "cyloss", ignore=ignored, dirs_exist_ok=True)
    options = {"build_lib": str(FOLDER), "build_temp": str(FOLDER / "objects"), "parallel": 2}
    settings = {"ext_modules": modules, "cmdclass": {"build_ext": BuildForCompiler}}
    Distribution({**settings, "options": {"build_ext": options}}).run_command("build_ext")


def run_sanitized(*arguments, **options):
    """From the copy's folder, which puts it first on Python's path."""
    # The runtime has to load first, and with it C++'s, whose exceptions it intercepts.
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(runtimes),
        # Python frees little at exit; host/test_leaks.py looks for leaks instead.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=8",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    return subprocess.run([sys.executable, *arguments], cwd=FOLDER, env=environment, **options)


def main(arguments):
    build()
    report = run_sanitized("-c", OVERRUN, capture_output=True, text=True).stderr
    if "ERROR: AddressSanitizer" not in report:
        return f"the sanitized build did not report a planted overrun\n{report}"
    tests = arguments or ["-k", LEFT_OUT, *(ROOT / "tests" / name for name in TESTS)]
    # Reports go straight to stderr, and would be lost with the process if pytest captured that.
    return run_sanitized("-m", "pytest", "-q", "-n", "2", "--capture=sys", *tests).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
