"""Programs in C and C++, built through pkg-config and CMake, and run with an empty environment."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.environments import ROOT, run
from support.library import assert_classifier_learns, build_classifier, run_alone

import cyloss

CPP = Path(__file__).with_name("cpp")


@pytest.fixture(scope="module")
def classifier(prefix, tmp_path_factory):
    return build_classifier(prefix, tmp_path_factory.mktemp("c") / "classifier", "cc")


def test_the_example_learns(classifier):
    assert_classifier_learns(classifier)


def test_the_example_reports_a_bad_label(classifier):
    assert run_alone(classifier, given="2 1 2  0 1  2 1") == (
        1,
        "",
        "row 1: a label names no class\n",
    )


def test_an_unknown_instruction_set_is_refused(classifier):
    status, _, errors = run_alone(classifier, given="1 1 2  0 1", CYLOSS_SIMD="mmx")
    assert status == 1
    assert "CYLOSS_SIMD" in errors


def test_the_example_under_address_sanitizer(prefix, tmp_path):
    program = build_classifier(prefix, tmp_path / "classifier", "gcc", "-fsanitize=address")
    assert_classifier_learns(program)


def test_first_calls_from_many_threads_of_a_cmake_project(prefix, tmp_path):
    moved = shutil.copytree(prefix, tmp_path / "moved elsewhere", symlinks=True)
    run("cmake", CPP, f"-DCMAKE_PREFIX_PATH={moved}", cwd=tmp_path)
    run("cmake", "--build", ".", cwd=tmp_path)
    assert str(moved) in run("ldd", "first_calls", cwd=tmp_path)
    assert {run_alone(tmp_path / "first_calls") for _ in range(20)} == {(0, "16 right\n", "")}


@pytest.mark.parametrize(
    ("wanted", "pointer_bytes", "is_found"),
    [
        *[(each, 8, True) for each in ("", "0.1", "0.3", "0.3.0 EXACT", "0.1...0.3", "0.3...<1")],
        *[(each, 8, False) for each in ("0.4", "0.1 EXACT", "0.1...0.2", "0.1...<0.3", "1...2")],
        ("0.1", "", True),
        ("0.1", 4, False),
        ("", 4, False),
    ],
)
def test_which_projects_cmake_gives_release_0_3(prefix, tmp_path, wanted, pointer_bytes, is_found):
    folder = shutil.copytree(prefix / "lib/cmake/cyloss", tmp_path / "lib/cmake/cyloss")
    file = folder / "cyloss-config-version.cmake"
    file.write_text(file.read_text().replace(cyloss.__version__, "0.3.0"))
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.19)
        project(user NONE)
        set(CMAKE_SIZEOF_VOID_P {pointer_bytes})
        find_package(cyloss {wanted} QUIET PATHS {folder} NO_DEFAULT_PATH)
        message("found: ${{cyloss_FOUND}}")
    """)
    assert f"found: {is_found:d}" in run("cmake", ".", cwd=tmp_path)


def test_the_benchmark_times_it(prefix):
    command = [sys.executable, "-m", "benchmarks.overhead", "--toy", f"--library={prefix}"]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    assert len(re.findall(r"libcyloss +\| +[\d.]+ ns", table)) == 2
