"""Compiled kernels on disk."""

import os
import shutil

import pytest
from processes import PACKAGE, finish, run, start

# Prints how many modules the process compiled.
COUNTING = """
    import pycuda.compiler
    from unittest import mock
    with mock.patch("pycuda.compiler.compile", wraps=pycuda.compiler.compile) as compile:
        step()
    print(compile.call_count)
"""


def compilations(cache, **options):
    return int(run(COUNTING, CYLOSS_CACHE_DIR=cache, **options))


@pytest.fixture(scope="module")
def filled_once(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    assert compilations(cache) == len(list(cache.glob("*.cubin"))) > 0
    return cache


@pytest.fixture
def cache(filled_once, tmp_path):
    return shutil.copytree(filled_once, tmp_path / "cache")


def test_a_second_process_compiles_nothing(cache):
    assert compilations(cache) == 0


def test_processes_that_miss_together_compile_once(filled_once, tmp_path):
    processes = [start(COUNTING, CYLOSS_CACHE_DIR=tmp_path) for _ in range(3)]
    assert sum(int(finish(each)) for each in processes) == len(list(filled_once.glob("*.cubin")))
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(filled_once))
    assert compilations(tmp_path) == 0


def test_a_call_compiles_only_its_own_kernels(filled_once):
    names = {entry.name.split("-")[0] for entry in filled_once.glob("*.cubin")}
    assert names == {"softmax_rows"}


def test_a_process_that_dies_while_compiling_blocks_no_other(tmp_path):
    script = """
        import os, pycuda.compiler
        pycuda.compiler.compile = lambda *_, **__: os._exit(0)
        step()
    """
    run(script, CYLOSS_CACHE_DIR=tmp_path)
    assert any(tmp_path.glob("*.lock"))
    assert compilations(tmp_path) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-10], lambda data: data[:-9] + b"?" + data[-8:]],
    ids=["empty", "truncated", "one byte"],
)
def test_a_corrupt_entry_is_rebuilt(cache, damage):
    entry = min(cache.glob("*.cubin"))
    entry.write_bytes(damage(entry.read_bytes()))
    assert compilations(cache) == 1
    assert compilations(cache) == 0


def test_the_cache_is_in_the_users_cache_folder(filled_once, tmp_path):
    shutil.copytree(filled_once, tmp_path / ".cache" / "cyloss")
    assert compilations(None, XDG_CACHE_HOME=tmp_path / ".cache") == 0
    assert compilations(None, XDG_CACHE_HOME=None, HOME=tmp_path) == 0


def test_a_home_that_cannot_be_written(tmp_path):
    home = tmp_path / "home"
    home.touch()  # Permissions do not stop root, but nobody can make a folder in a file.
    assert compilations(None, XDG_CACHE_HOME=None, PYCUDA_CACHE_DIR=None, HOME=home) > 0


def test_a_changed_header_is_compiled_again(cache, tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "installed" / "cyloss")
    assert compilations(cache, package=package) == 0
    with open(package / "cuda/kernels/formulas/exponentials.cuh", "a") as header:
        header.write("#error the header has changed\n")
    script = """
        try:
            step()
        except RuntimeError as error:
            print(error)
    """
    message = run(script, package=package, CYLOSS_CACHE_DIR=cache)
    assert "could not compile formulas/softmax.cu" in message
    assert "the header has changed" in message


def test_a_stream_needs_no_cache_of_pycudas(tmp_path):
    script = """
        from support import gpu
        logits = gpu.upload(x)
        result = cyloss.softmax(logits, stream=0)
        np.testing.assert_allclose(gpu.download(result), exact, rtol=2e-13)
        del logits
        print("right")
    """
    assert run(script, CYLOSS_CACHE_DIR=tmp_path, PYCUDA_DISABLE_CACHE=1) == "right"
