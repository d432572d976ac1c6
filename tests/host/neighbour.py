"""Builds neighbour.c."""

import subprocess
from pathlib import Path


def build_neighbour(folder):
    source, library = Path(__file__).with_suffix(".c"), str(folder / "neighbour.so")
    subprocess.run(["cc", "-fopenmp", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
    return library


def build_old_openmp(folder):
    """A copy of the system's libgomp in which OpenMP 5.0 cannot be found, as in PyTorch 2.6's."""
    system = subprocess.check_output(["cc", "-print-file-name=libgomp.so.1"], text=True).strip()
    code, copy = Path(system).read_bytes(), folder / "libgomp-old.so.1"
    for name in b"OMP_5.", b"omp_pause_resource":
        assert name in code
        code = code.replace(name, name.swapcase())
    copy.write_bytes(code)
    return str(copy)
