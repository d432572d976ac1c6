"""The version, and what this installation uses: its header, instruction set, threads and GPU."""

from __future__ import annotations

import os

from cyloss import _cpu, cuda

__version__ = "0.2.0"


def get_include() -> str:
    """Return the folder that holds `cyloss.h`, for a C compiler's `-I`."""
    return os.path.join(os.path.dirname(os.path.dirname(__file__)), "include")


def show_config() -> None:
    """Print the version, the instruction set in use, the thread count and the GPU's state."""
    print(f"cyloss: {__version__}")
    print(f"instruction set: {_cpu._instruction_set}")
    print(
        f"threads: {_cpu.get_num_threads()}{'' if _cpu._has_openmp else ' (built without OpenMP)'}"
    )
    print(f"GPU: {cuda._describe()}")
