"""`make install-lib` on a fresh copy of the source."""

import shutil
import sys

from support.environments import HASTY, run, script
from support.library import assert_classifier_learns, build_classifier


def test_a_staged_build_with_clang_outlives_the_source(source, tmp_path):
    prefix, staging = tmp_path / "prefix", tmp_path / "staging"
    run("make", "install-lib", f"PREFIX={prefix}", f"DESTDIR={staging}", "CC=clang", cwd=source)
    shutil.rmtree(source)
    assert not prefix.exists()
    (staging / prefix.relative_to("/")).rename(prefix)
    assert [path for path in staging.rglob("*") if not path.is_dir()] == []
    assert b"clang version" in (prefix / "lib/libcyloss.so").read_bytes()
    assert_classifier_learns(build_classifier(prefix, tmp_path / "classifier", "cc"))


def test_the_library_itself_under_the_sanitizers(source, tmp_path):
    # Watching the variables would keep those of Cython's module, which refer to Python.
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all --param=asan-globals=0"
    compiler = script(tmp_path / "sanitizing-cc", f'exec gcc "$@" {HASTY} {flags}')
    make = ["make", f"PYTHON={sys.executable}", f"CC={compiler}"]
    run(*make, "install-lib", f"PREFIX={tmp_path}/prefix", cwd=source)
    assert b"__asan_report" in (tmp_path / "prefix/lib/libcyloss.so").read_bytes()
    program = build_classifier(tmp_path / "prefix", tmp_path / "classifier", compiler)
    assert_classifier_learns(program, OMP_NUM_THREADS="2")
