"""Stands in for nvcc. Where a cubin is asked for, it writes the PTX that the real nvcc makes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import cache, toolkit


def write_module(arguments):
    *options, source_name = (argument for argument in arguments if argument != "--cubin")
    source = Path(source_name).read_text()

    def build(folder):
        (folder / "kernel.cu").write_text(source)
        command = [toolkit.nvcc(), "--ptx", "-lineinfo", *options, "kernel.cu"]
        (folder / "warnings.txt").write_text(toolkit.run(command, folder))

    built = cache.entry("ptx", toolkit.fingerprint(source, options), build)
    sys.stderr.write((built / "warnings.txt").read_text())
    shutil.copy(built / "kernel.ptx", Path(source_name).with_suffix(".cubin"))


def main(arguments):
    if "--cubin" in arguments:
        try:
            write_module(arguments)
        except subprocess.CalledProcessError as error:
            sys.exit(error.output)
        return
    if "--version" in arguments:
        # Kernel caches key on this text, so none can take a stand-in module for a cubin.
        print("stand-in that writes PTX", flush=True)
    os.execv(toolkit.nvcc(), [toolkit.nvcc(), *arguments])
