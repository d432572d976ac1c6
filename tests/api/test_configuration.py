"""The choice of instruction set at import, the thread count and show_config()."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.devices import INSTRUCTION_SETS

import cyloss

LEVELS = ["baseline", "avx2", "avx512"]


def run_python(code, folder=Path(cyloss.__file__).parents[1], **variables):
    environment = {key: text for key, text in os.environ.items() if key != "CYLOSS_SIMD"}
    return subprocess.run(
        [sys.executable, "-c", f"import cyloss; {code}"],
        cwd=folder,  # so that it imports the copy under test
        env={**environment, **variables},
        capture_output=True,
        text=True,
        check=False,
    )


def shown_config(prelude="pass", **variables):
    process = run_python(f"{prelude}; cyloss.show_config()", **variables)
    assert (process.returncode, process.stderr) == (0, "")
    return dict(line.split(": ", 1) for line in process.stdout.splitlines() if ": " in line)


def test_the_best_instruction_set_is_the_default():
    config = shown_config("cyloss.set_num_threads(3)")
    assert config["instruction set"] == INSTRUCTION_SETS[-1]
    assert config["threads"] == "3"
    assert config["GPU"]


@pytest.mark.parametrize("cap", LEVELS)
def test_the_environment_caps_the_instruction_set(cap):
    allowed = [name for name in LEVELS[: LEVELS.index(cap) + 1] if name in INSTRUCTION_SETS]
    assert shown_config(CYLOSS_SIMD=cap)["instruction set"] == allowed[-1]


def test_an_unknown_instruction_set_fails_the_import():
    process = run_python("pass", CYLOSS_SIMD="mmx")
    error = process.stderr.splitlines()[-1]
    assert process.returncode == 1
    assert error.startswith("ValueError")
    assert all(word in error for word in ["CYLOSS_SIMD", "mmx", *LEVELS])


def test_a_build_without_kernels_that_can_run_fails_the_import(tmp_path):
    ignored = shutil.ignore_patterns("baseline_f*")
    shutil.copytree(Path(cyloss.__file__).parent, tmp_path / "cyloss", ignore=ignored)
    for libraries in Path(cyloss.__file__).parents[1].glob("cyloss.libs"):  # a wheel's
        (tmp_path / libraries.name).symlink_to(libraries)
    error = run_python("pass", tmp_path, CYLOSS_SIMD="baseline").stderr.splitlines()[-1]
    assert error.startswith("ImportError")
    assert "CYLOSS_INSTRUCTION_SETS" in error


def test_the_fixture_really_switches_the_instruction_set(cpu, capsys):
    cyloss.show_config()
    assert f"instruction set: {cpu.name}" in capsys.readouterr().out.splitlines()


def test_none_restores_the_thread_count():
    default = cyloss.get_num_threads()
    try:
        cyloss.set_num_threads(default + 1)
        assert cyloss.get_num_threads() == default + 1
    finally:
        cyloss.set_num_threads(None)
    assert cyloss.get_num_threads() == default >= 1


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), ("2", TypeError)]
)
def test_a_bad_thread_count_changes_nothing(count, error):
    before = cyloss.get_num_threads()
    with pytest.raises(error):
        cyloss.set_num_threads(count)
    assert cyloss.get_num_threads() == before
