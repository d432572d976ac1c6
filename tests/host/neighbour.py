"""Builds neighbour.c."""

import subprocess
from pathlib import Path


def build_neighbour(folder):
    source, library = Path(__file__).with_suffix(".c"), str(folder / "neighbour.so")
    subprocess.run(["cc", "-fopenmp", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
    return library
