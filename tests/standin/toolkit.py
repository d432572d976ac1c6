"""The real CUDA toolkit, and what its compiler says about a module."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from . import cache

ROOT_VARIABLE = "STANDIN_TOOLKIT"
UNOPTIMISED = "--Ofast-compile=max"


class Report(NamedTuple):
    spilled_bytes: dict  # by kernel
    warnings: str


def root():
    nvcc = shutil.which("nvcc")
    candidates = [os.environ.get(name) for name in (ROOT_VARIABLE, "CUDA_ROOT", "CUDA_HOME")]
    candidates += [nvcc and Path(nvcc).resolve().parent.parent, "/usr/local/cuda"]
    for folder in map(Path, filter(None, candidates)):
        if (folder / "bin/nvcc").exists() and (folder / "include/cuda.h").exists():
            return folder
    raise RuntimeError("the GPU tests need the CUDA toolkit: put nvcc on PATH, or set CUDA_ROOT")


def nvcc():
    return root() / "bin/nvcc"


def fingerprint(source, options):
    """Changes with the source, the options, the toolkit and any header outside the toolkit."""
    folders = [Path(option[2:]) for option in options if option.startswith("-I")]
    texts, unread = {}, [(source, [])]
    while unread:
        text, own_folder = unread.pop()
        for name in re.findall(r'#\s*include\s*["<]([^">]+)', text):
            paths = (folder / name for folder in own_folder + folders)
            path = next((path.resolve() for path in paths if path.is_file()), None)
            if path and path not in texts:
                texts[path] = path.read_text()
                unread.append((texts[path], [path.parent]))
    flags = sorted(option for option in options if not option.startswith("-I"))
    return cache.digest(source, flags, list(texts.values()), nvcc().stat().st_mtime)


def compile_report(source, options, architecture):
    """Compile for a real GPU. Raises CalledProcessError, with the compiler's output."""
    if "-DCYLOSS_DTYPE=3" in options:
        # Kernels in double take longest to optimise, and nothing counts their registers.
        options = sorted({*options, UNOPTIMISED})

    def build(folder):
        (folder / "kernel.cu").write_text(source)
        command = [nvcc(), "--cubin", "-Xptxas=-v", f"-arch={architecture}", *options, "kernel.cu"]
        log = run(command, folder)
        spills = re.findall(r"(?s)entry function '(\w+)'.*?(\d+) bytes spill stores", log)
        warnings = re.sub(r"(?m)^(ptxas info|\s+\d+ bytes stack frame).*\n", "", log)
        (folder / "report.json").write_text(
            json.dumps([{name: int(n) for name, n in spills}, warnings])
        )
        (folder / "kernel.cubin").unlink()

    key = cache.digest(fingerprint(source, options), architecture, Path(__file__).read_text())
    return Report(*json.loads((cache.entry("reports", key, build) / "report.json").read_text()))


def run(command, folder=None):
    """Everything that a command prints."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, cwd=folder, text=True, check=True, **pipes).stdout
