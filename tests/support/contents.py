"""What an installed cyloss consists of."""

import platform
import re
from fnmatch import fnmatch

from support.environments import source_files

INSTRUCTION_SETS = (
    ["baseline", "avx2", "avx512"] if platform.machine() == "x86_64" else ["baseline"]
)
INSTALLED_KINDS = ["*.py", "*.pyi", "*.cu", "*.cuh"]
OTHER_FILES = {"py.typed", "__init__.pxd", "_cpu.pxd", "include/cyloss.h", "_core/scales.h"}


def extension_modules(instruction_sets):
    kernels = [f"_kernels/{name}_f{bits}" for name in instruction_sets for bits in (32, 64)]
    planner = [f"_plan/{name}" for name in ("conversion", "dlpack", "plan", "view")]
    host = ["_cpu", "_host/large_results", "_host/ufuncs"]
    gpu = [f"cuda/_{name}" for name in ("context", "execute", "memory")]
    return {f"{name}.so" for name in [*host, *planner, *gpu, "torch/_eager", *kernels]}


def untagged(name):
    return re.sub(r"\.cpython-[^.]+\.so$", ".so", name)


def files_under(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {untagged(str(path.relative_to(folder))) for path in paths}


def assert_installed_whole(environment, instruction_sets=INSTRUCTION_SETS):
    package = environment.package
    assert environment.prefix in package.parents
    own = [name.removeprefix("cyloss/") for name in source_files() if name.startswith("cyloss/")]
    copied = {name for name in own if any(fnmatch(name, kind) for kind in INSTALLED_KINDS)}
    assert files_under(package) == copied | OTHER_FILES | extension_modules(instruction_sets)
