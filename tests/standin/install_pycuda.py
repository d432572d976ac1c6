"""Installs PyCUDA into this interpreter's environment, on a machine with or without a driver.

PyCUDA's own build needs a driver to link against. This one takes minutes, so its wheel is kept.
`--wheel-only` stops there, and may run beside other installs.
"""

import importlib.util
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from . import cache, toolkit

VERSION = "2026.1"

_SITE_CONFIGURATION = """
CUDA_ROOT = {toolkit!r}
CUDADRV_LIB_DIR = [{placeholder!r}]
CUDA_ENABLE_CURAND = False
CXXFLAGS = ["-O1", "-g0", "-w"]
LDFLAGS = ["-s", "-L" + {placeholder!r}, "-Wl,--no-as-needed", "-lcuda"]
"""


def pip(command, *arguments):
    quiet = ["--quiet", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", command, *quiet, *arguments], check=True)


def build_wheel(destination):
    print(f"Building PyCUDA {VERSION}. This takes minutes, once.", flush=True)
    with tempfile.TemporaryDirectory() as work:
        pip("download", "--no-deps", "--no-binary=pycuda", f"--dest={work}", f"pycuda=={VERSION}")
        source = Path(work, f"pycuda-{VERSION}")
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(work)
        # An empty library is enough for the linker to record the driver's name.
        link = ["gcc", "-shared", "-xc", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so"]
        toolkit.run(link, work)
        settings = _SITE_CONFIGURATION.format(toolkit=str(toolkit.root()), placeholder=work)
        (source / "siteconf.py").write_text(settings)
        pip("wheel", "--no-deps", f"--wheel-dir={destination}", source)


def main():
    if importlib.util.find_spec("pycuda") is None:
        key = f"{VERSION}-{sys.implementation.cache_tag}-{platform.machine()}"
        wheels = cache.entry("pycuda", key, build_wheel)
        if "--wheel-only" not in sys.argv:
            pip("install", f"--find-links={wheels}", "--only-binary=pycuda", f"pycuda=={VERSION}")


if __name__ == "__main__":
    main()
