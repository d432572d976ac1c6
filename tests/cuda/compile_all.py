"""Fills the kernel cache with every kernel for the first GPU, using all the cores."""

import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from cyloss.cuda import _compiler, _device
from cyloss.cuda._arguments import Dtype
from cyloss.cuda._kernel_index import part_holding

DTYPES = [Dtype.FLOAT32, Dtype.FLOAT16, Dtype.BFLOAT16, Dtype.FLOAT64]


def builds_of(path, dtype, architecture):
    """The builds that hold a file's kernels, whose names the preprocessor spells out."""
    options = [*_compiler.options_for("", dtype), f"-I{_compiler.SOURCES}"]
    text = subprocess.check_output([_compiler.find_nvcc(), "-E", *options, path], text=True)
    file = path.relative_to(_compiler.SOURCES).as_posix()
    kernels = re.findall(r"\)\s+(\w+)\(const \w+ \w\)", text)
    parts = {part_holding(file, kernel) for kernel in kernels}
    return [_compiler.Build(file, part, dtype, architecture) for part in parts]


def main():
    device, start = _device.device_of(0), time.monotonic()

    def compile_one(build):
        _compiler.cubin_of(build, device.context)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        files = [(path, dtype) for dtype in DTYPES for path in _compiler.SOURCES.rglob("*.cu")]
        listed = pool.map(lambda file: builds_of(*file, device.architecture), files)
        builds = [build for of_file in listed for build in of_file]
        list(pool.map(compile_one, builds))
    print(f"{len(builds)} modules for {device.architecture} in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
