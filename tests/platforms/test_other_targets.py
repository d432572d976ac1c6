"""Other compilers, as on macOS and the BSDs, and a processor that no code of cyloss's names."""

import sys
from pathlib import Path

import pytest
from foreign import Emulated
from support.contents import extension_modules, files_under
from support.environments import (
    EACH_OPERATION,
    HASTIEST,
    SHOW_THREADS,
    from_conda_forge,
    run,
    script,
)

from cyloss import _cpu


def build(source, compiler, **variables):
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    run(*command, cwd=source, CC=compiler, LDSHARED=f"{compiler} -shared", **variables)
    modules = {name for name in files_under(source / "cyloss") if name.endswith(".so")}
    return modules, run(sys.executable, "-c", SHOW_THREADS, cwd=source).splitlines()


def test_a_universal_build_with_apples_clang_and_homebrews_libomp(source, tmp_path):
    """As Apple's does, this clang refuses a bare -fopenmp, and compiles for ARM as well."""
    libraries = tmp_path / "brew/opt/libomp/lib"
    libraries.mkdir(parents=True)
    (libraries / "libomp.so").symlink_to(next(Path("/usr/lib").glob("llvm-*/lib/libomp.so")))
    compiler = script(
        tmp_path / "apple-clang",
        'case " $* " in',
        '*" -Xpreprocessor -fopenmp "*) ;;',
        '*" -fopenmp "*) exit 1;;',
        '*" -fsyntax-only "*) exec clang --target=arm64-apple-macos11 "$@";;',
        "esac",
        f'exec clang "$@" {HASTIEST}',
    )
    modules, shown = build(source, compiler, HOMEBREW_PREFIX=tmp_path / "brew")
    assert modules == extension_modules(["baseline"])
    assert {"instruction set: baseline", "threads: 2"} <= {*shown}


def test_a_gcc_that_speaks_c23_on_x86_by_another_name(source, tmp_path):
    gcc = from_conda_forge(tmp_path / "conda", "gcc>=15") / "bin/gcc"
    modules, shown = build(
        source,
        script(tmp_path / "hasty-cc", f'exec {gcc} "$@" {HASTIEST}'),
        _PYTHON_HOST_PLATFORM="freebsd-14.1-amd64",
        CYLOSS_INSTRUCTION_SETS="baseline,avx2",
    )
    assert modules == extension_modules(["baseline", "avx2"])
    assert f"instruction set: {_cpu._instruction_sets()[:2][-1]}" in shown


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CC": "cc -U__GNUC__"}, "cyloss needs GCC or Clang"),
        ({"CC": "cc -ffast-math", "CYLOSS_INSTRUCTION_SETS": "baseline"}, "remove -ffast-math"),
        ({"CC": "aarch64-linux-gnu-gcc", "CYLOSS_INSTRUCTION_SETS": "avx2"}, "must name baseline"),
    ],
)
def test_a_compiler_that_cannot_serve_stops_the_build(source, variables, message):
    with pytest.raises(AssertionError, match=f"error: .*{message}"):
        run(sys.executable, "setup.py", "build_ext", cwd=source, **variables)


def test_every_operation_on_power(source, tmp_path):
    packages = ["python3-numpy", "python3-hypothesis", "python3-pytest"]
    python = Emulated(tmp_path, "ppc64el", "qemu-ppc64le", packages)
    python.cross_compile(source, "powerpc64le-linux-gnu-gcc", HASTIEST)
    python.run_tests("--thin", EACH_OPERATION, "tests/host/test_rounding_mode.py")
