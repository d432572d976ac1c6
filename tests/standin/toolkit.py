"""The real CUDA toolkit, and what its compiler says about a module."""

import json
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

from . import cache

ROOT_VARIABLE = "STANDIN_TOOLKIT"
_PARAMETER_BYTES, _MAX_THREADS = 0x19, 0x05  # Tags in a cubin's .nv.info sections.
_SIZED_FORMAT = 4
UNOPTIMISED = "--Ofast-compile=max"


class Kernel(NamedTuple):
    name: str
    parameter_bytes: int
    max_threads: int
    registers: int
    static_shared_bytes: int
    spilled_bytes: int


class Report(NamedTuple):
    kernels: list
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
        kernels = list(_read_kernels((folder / "kernel.cubin").read_bytes(), log))
        warnings = re.sub(r"(?m)^(ptxas info|\s+\d+ bytes stack frame).*\n", "", log)
        (folder / "report.json").write_text(json.dumps([kernels, warnings]))
        (folder / "kernel.cubin").unlink()

    key = cache.digest(fingerprint(source, options), architecture, Path(__file__).read_text())
    kernels, warnings = json.loads((cache.entry("reports", key, build) / "report.json").read_text())
    return Report([Kernel(*kernel) for kernel in kernels], warnings)


def run(command, folder=None):
    """Everything that a command prints."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, cwd=folder, text=True, check=True, **pipes).stdout


def _read_kernels(cubin, log):
    for section, content in _elf_sections(cubin):
        name = section.removeprefix(".nv.info.")
        usage = re.search(
            rf"entry function '{re.escape(name)}'.*?(\d+) bytes spill stores"
            r".*?Used (\d+) registers(?:[^\n]*?(\d+) bytes smem)?",
            log,
            re.DOTALL,
        )
        if usage:
            spilled, registers, static_shared = map(int, usage.groups("0"))
            yield Kernel(name, *_launch_limits(content), registers, static_shared, spilled)


def _elf_sections(elf):
    (table,) = struct.unpack_from("<Q", elf, 40)
    header_bytes, count, names_index = struct.unpack_from("<3H", elf, 58)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * header_bytes) for i in range(count)]
    names = headers[names_index][1]
    for name, start, size in headers:
        yield elf[names + name : elf.index(0, names + name)].decode(), elf[start : start + size]


def _launch_limits(info):
    parameter_bytes, max_threads, offset = 0, 1024, 0
    while offset < len(info):
        form, tag, value = struct.unpack_from("<BBH", info, offset)
        if tag == _PARAMETER_BYTES:
            parameter_bytes = value
        elif tag == _MAX_THREADS:
            x, y, z = struct.unpack_from("<3I", info, offset + 4)
            max_threads = x * y * z
        offset += 4 + (value if form == _SIZED_FORMAT else 0)
    return parameter_bytes, max_threads
