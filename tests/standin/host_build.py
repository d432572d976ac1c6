"""Builds the stand-in driver."""

import importlib.util
import re
from pathlib import Path

from . import cache, toolkit

HERE = Path(__file__).resolve().parent
_NOT_SUPPORTED = 801


def driver():
    """The path of the stand-in libcuda.so.1."""
    sources = sorted((HERE / "driver").iterdir())
    imported = _imported_by_pycuda()

    def build(folder):
        refusals = [f"int {name}() {{ return {_NOT_SUPPORTED}; }}" for name in imported]
        prefix = '__attribute__((weak, visibility("default"))) '
        (folder / "refusals.c").write_text("".join(f"{prefix}{line}\n" for line in refusals))
        # One translation unit compiles several times faster, and inlines across the files.
        units = [path for path in sources if path.suffix == ".cpp"]
        (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in units))
        toolkit.run(["gcc", "-fPIC", "-c", "refusals.c"], folder)
        command = ["g++", "-std=c++20", "-O2", "-fPIC", "-shared", "-fvisibility=hidden"]
        command += ["-Wall", "-Werror", "-Wno-deprecated-declarations", "-march=native"]
        command += ["-ffp-contract=off", "-fno-math-errno"]  # only the PTX decides what is fused
        command += ["-isystem", toolkit.root() / "include"]
        command += ["-Wl,-soname,libcuda.so.1,-Bsymbolic", "all.cpp", "refusals.o"]
        toolkit.run([*command, "-o", "libcuda.so.1"], folder)

    texts = [path.read_text() for path in sources]
    processor = toolkit.run(["g++", "-march=native", "-Q", "--help=target"])
    key = cache.digest(
        texts, imported, processor, Path(__file__).read_text(), toolkit.fingerprint("", [])
    )
    return cache.entry("drivers", key, build) / "libcuda.so.1"


def _imported_by_pycuda():
    """PyCUDA loads only if every one of these is defined."""
    extension = importlib.util.find_spec("pycuda._driver").origin
    return re.findall(r"U (cu[A-Z]\w+)", toolkit.run(["nm", "--dynamic", extension]))
