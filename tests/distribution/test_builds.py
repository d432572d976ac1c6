"""Builds from source. Each is slow, so each tries a way to install and a toolchain at once."""

import os
import subprocess
import sys

from support.contents import assert_installed_whole
from support.environments import (
    BASELINE_ONLY,
    EACH_OPERATION,
    HASTIEST,
    SHOW_THREADS,
    TEST_TOOLS,
    Environment,
    run,
    script,
)


def test_a_git_url_with_clang(source, tmp_path):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy", cwd=source)
    environment = Environment(tmp_path)
    environment.install(f"git+{source.as_uri()}", *TEST_TOOLS, CC="clang", LDSHARED="clang -shared")
    assert_installed_whole(environment)
    assert all(b"clang version" in path.read_bytes() for path in environment.package.rglob("*.so"))
    assert "threads: 2" in environment.printed_by(SHOW_THREADS).splitlines()
    environment.run_tests(
        EACH_OPERATION, "tests/api/test_extremes.py", "tests/c_api/test_c_values.py"
    )


def test_the_sdist_with_a_compiler_that_has_no_openmp(dist, tmp_path):
    (sdist,) = dist.glob("*.tar.gz")
    compiler = script(
        tmp_path / "cc-without-openmp",
        'case " $* " in *" -fopenmp "*) echo "unsupported option -fopenmp" >&2; exit 1;; esac',
        f'exec cc "$@" {HASTIEST}',
    )
    environment = Environment(tmp_path)
    linker = f"{compiler} -shared"
    environment.install(sdist, *TEST_TOOLS, CC=compiler, LDSHARED=linker, **BASELINE_ONLY)
    assert_installed_whole(environment, ["baseline"])
    assert "threads: 1 (built without OpenMP)" in environment.printed_by(SHOW_THREADS).splitlines()
    environment.run_tests(
        "--thin", EACH_OPERATION, "tests/c_api/test_c_values.py", "-k", "reduction or threads"
    )


def test_an_unknown_instruction_set_stops_the_build(source):
    done = subprocess.run(
        [sys.executable, "setup.py", "build_ext"],
        cwd=source,
        env={**os.environ, "CYLOSS_INSTRUCTION_SETS": "baseline,mmx"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "CYLOSS_INSTRUCTION_SETS names 'mmx'; expected some of baseline" in done.stderr
