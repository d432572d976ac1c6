"""Compiles each kernel on first use, and caches the cubins on disk.

PyCUDA's own cache is not atomic, trusts a damaged entry, and runs the preprocessor on every hit. An
entry here is a checksum followed by a cubin. It is written by renaming, so readers need no lock.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cyloss.cuda._driver import pycuda_driver

SOURCES = Path(__file__).with_name("kernels")
_CHECKSUM_BYTES = 32
_LONGEST_WAIT = 120  # seconds, for another process's compilation


class Build(NamedTuple):
    """What to compile."""

    file: str
    part: str | None  # the kernel or kernels to keep, or None for all
    dtype_code: int
    architecture: str


def find_nvcc() -> str:
    """Return nvcc's path. Raise a RuntimeError if it is missing or is newer than the driver."""
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*os.get_exec_path(), *(os.path.join(root, "bin") for root in roots if root)]
    folders.append(os.path.join(sys.prefix, "bin"))  # of a conda environment that is not activated
    folders += [str(path) for entry in sys.path for path in Path(entry).glob("nvidia/*/bin")]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc is None:
        raise RuntimeError(
            "nvcc was not found; install the CUDA toolkit, and put its bin folder on PATH "
            "or set CUDA_HOME"
        )
    release = re.search(rb"release (\d+)", _version(nvcc))
    supported = pycuda_driver().get_driver_version() // 1000
    if release and int(release[1]) > supported:
        raise RuntimeError(
            f"{nvcc} is of CUDA {int(release[1])}, newer than the driver, which supports CUDA "
            f"{supported}; update the driver, or put an nvcc of CUDA {supported} first on PATH"
        )
    return nvcc


@functools.cache
def _version(nvcc: str) -> bytes:
    return subprocess.run([nvcc, "--version"], capture_output=True, check=False).stdout


def options_for(source: str, dtype_code: int, part: str | None = None) -> list[str]:
    """Return nvcc's options for the text of a .cu file."""
    options = ["-std=c++17", f"-DCYLOSS_DTYPE={dtype_code}"]
    options += [f"-DCYLOSS_ONLY={part}"] if part else []
    # An elementwise loss has two kernels, which must give the same bits. nvcc would fuse different
    # products in each, so these files fuse only where they call `fma`.
    return [*options, "--fmad=false"] if "ELEMENTWISE_KERNELS" in source else options


@functools.cache
def _fingerprint(nvcc: str) -> bytes:
    """Return what every cubin depends on besides its own source: nvcc and the headers."""
    headers = [*sorted(SOURCES.rglob("*.cuh")), SOURCES.parents[1] / "_core/scales.h"]
    return _version(nvcc) + b"".join(map(Path.read_bytes, headers))


def _cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CYLOSS_CACHE_DIR") or os.path.join(cache, "cyloss"))


def _read_entry(entry: Path) -> bytes | None:
    """Return the cached cubin, or None if the entry is missing or damaged."""
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    checksum, cubin = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == checksum else None


def _write_entry(entry: Path, cubin: bytes) -> None:
    # A cache that cannot be written costs only time.
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=entry.parent) as folder:
        unfinished = Path(folder, entry.name)
        unfinished.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        unfinished.replace(entry)


@contextlib.contextmanager
def _sole_writer(entry: Path) -> Iterator[None]:
    """Wait until no other process is compiling this entry, and keep them out meanwhile.

    SQLite's is the standard library's only file lock for every platform. It ends with its process.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, sqlite3.Error):  # going without costs only time
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock = sqlite3.connect(entry.with_suffix(".lock"), timeout=_LONGEST_WAIT)
            held.callback(lock.close)
            lock.execute("BEGIN EXCLUSIVE")
        yield


def cubin_of(build: Build, context: Any) -> bytes:
    """Return a build's cubin. Unless it is cached, PyCUDA compiles it, in this `Context`."""
    nvcc, source = find_nvcc(), (SOURCES / build.file).read_text()
    options = options_for(source, build.dtype_code, build.part)
    key = hashlib.sha256(_fingerprint(nvcc) + repr((source, options)).encode()).hexdigest()
    name = build.part or Path(build.file).stem
    entry = _cache_folder() / f"{name}-{build.architecture}-{key[:32]}.cubin"
    if cubin := _read_entry(entry):
        return cubin
    with _sole_writer(entry):
        if cubin := _read_entry(entry):
            return cubin
        with context as known_to_pycuda:
            known_to_pycuda.push()  # PyCUDA needs it on a stack of its own too
            try:
                cubin = _compile(build, source, nvcc, options)
            finally:
                known_to_pycuda.pop()
        _write_entry(entry, cubin)
        return cubin


def _compile(build: Build, source: str, nvcc: str, options: list[str]) -> bytes:
    from pycuda import compiler

    keywords = {"nvcc": nvcc, "options": options, "arch": build.architecture, "no_extern_c": True}
    keywords["include_dirs"] = [str(SOURCES)]
    with tempfile.TemporaryDirectory() as folder:
        try:  # PyCUDA hides its module's handle, so only the cubin that it caches is of use
            compiler.SourceModule(source, cache_dir=folder, **keywords)
        except pycuda_driver().Error as error:
            raise RuntimeError(
                f"{nvcc} could not compile {build.file} for {build.architecture}; check that the "
                f"CUDA toolkit supports this GPU and the host's C++ compiler. {error}"
            ) from error
        cached = next(Path(folder).glob("*.cubin"), None)  # none under PYCUDA_DISABLE_CACHE
        return cached.read_bytes() if cached else compiler.compile(source, **keywords)
