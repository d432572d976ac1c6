"""Builds from source. Each is slow, so each tries a way to install and a toolchain at once."""

import os
import subprocess
import sys

from contents import assert_installed_whole, extension_modules, files_under
from environments import EACH_OPERATION, TEST_TOOLS, Environment, run

OLDEST_PYTHON = os.environ.get("OLDEST_PYTHON", "python3.9")
SHOW_THREADS = "import cyloss; cyloss.set_num_threads(2); cyloss.show_config()"
WITHOUT_OPENMP = """#!/bin/sh
case " $* " in *" -fopenmp "*) echo "unsupported option -fopenmp" >&2; exit 1;; esac
exec cc "$@" -O0 -Dalways_inline=unused  # only to build sooner
"""
# For a build that tests the Python around the kernels, and not their optimisation.
HASTY = '#!/bin/sh\nexec cc "$@" -O1 -Dalways_inline=unused\n'
BASELINE_ONLY = {"CYLOSS_INSTRUCTION_SETS": "baseline"}


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def test_a_folder_on_the_oldest_python_and_numpy_and_then_on_numpy_2(source, tmp_path):
    environment = Environment(tmp_path, OLDEST_PYTHON)
    environment.install("pip>=25.1")
    compiler = script(tmp_path / "hasty-cc", HASTY)
    environment.install("--group", "test-oldest", source, CC=compiler, **BASELINE_ONLY)
    versions = "import sys, numpy; print(sys.version_info[:2], numpy.__version__)"
    assert environment.printed_by(versions) == "(3, 9) 1.19.5"
    assert_installed_whole(environment, ["baseline"])
    # That file tests C headers, which need no Python and are not installed.
    left_out = ["test_vector_math.py"]
    # These are slow, and test the kernels, which are the same on every Python.
    left_out += ["test_widths.py", "c_api/test_c_memory.py"]
    left_out += [f"safety/test_{name}.py" for name in ("guard_pages", "memory", "size", "threads")]
    environment.run_tests(*(f"--ignore=tests/{name}" for name in left_out))

    environment.install("numpy>=2", "ml_dtypes")
    assert environment.printed_by(versions).startswith("(3, 9) 2.")
    environment.run_tests(EACH_OPERATION)


def test_a_git_url_with_clang(source, tmp_path):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy", cwd=source)
    environment = Environment(tmp_path)
    environment.install(f"git+{source.as_uri()}", *TEST_TOOLS, CC="clang", LDSHARED="clang -shared")
    assert_installed_whole(environment)
    assert all(b"clang version" in path.read_bytes() for path in environment.package.rglob("*.so"))
    assert "threads: 2" in environment.printed_by(SHOW_THREADS).splitlines()
    environment.run_tests(EACH_OPERATION, "tests/test_extremes.py", "tests/c_api/test_c_values.py")


def test_the_sdist_with_a_compiler_that_has_no_openmp(dist, tmp_path):
    (sdist,) = dist.glob("*.tar.gz")
    compiler = script(tmp_path / "cc-without-openmp", WITHOUT_OPENMP)
    environment = Environment(tmp_path)
    linker = f"{compiler} -shared"
    environment.install(sdist, *TEST_TOOLS, CC=compiler, LDSHARED=linker, **BASELINE_ONLY)
    assert_installed_whole(environment, ["baseline"])
    assert "threads: 1 (built without OpenMP)" in environment.printed_by(SHOW_THREADS).splitlines()
    environment.run_tests(
        EACH_OPERATION, "tests/c_api/test_c_values.py", "-k", "reduction or threads"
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


def test_cross_compiling_for_aarch64(source):
    """Against this machine's Python headers, which suit any 64-bit little-endian Linux."""
    compiler = "aarch64-linux-gnu-gcc"
    # Debian's pyconfig.h includes the one for the compiler's target.
    (source / "aarch64-linux-gnu").symlink_to("/usr/include/x86_64-linux-gnu")
    run(
        sys.executable, "setup.py", "build_ext", "--build-lib=cross", "--include-dirs=.",
        cwd=source,
        CC=f"{compiler} -Werror=implicit-function-declaration",
        LDSHARED=f"{compiler} -shared",
        _PYTHON_HOST_PLATFORM="linux-aarch64",
    )  # fmt: skip
    package = source / "cross/cyloss"
    assert files_under(package) == extension_modules(["baseline"])
    for module in package.rglob("*.so"):
        assert "AArch64" in run("readelf", "--file-header", module, cwd=source)
