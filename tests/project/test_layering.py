"""Imports go down the layers of docs/architecture.md, in Python and Cython alike."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import cyloss

PACKAGE = Path(cyloss.__file__).parent
pytestmark = pytest.mark.skipif(not (PACKAGE / "_cpu.pyx").exists(), reason="needs the source")

# Lowest first. A part may import from lower layers, but not from another part of its own layer.
LAYERS = [
    ["_core", "_cpu.pxd"],
    ["_kernels", "_plan"],
    ["_host", "cuda"],
    ["_cpu.pyx", "_cpu.pyi"],
    ["_api"],
    ["_linear", "boosting", "ctypes.py", "special.py"],
    ["dask", "torch"],
    ["__init__.py", "__init__.pxd"],
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}
KERNEL_FOLDERS = ["io", "loops", "tiling"]


def file_of(module, suffixes):
    if module.partition(".")[0] != "cyloss":
        return None
    stem = PACKAGE.parent.joinpath(*module.split("."))
    paths = [*(stem.with_suffix(suffix) for suffix in suffixes), stem / f"__init__{suffixes[0]}"]
    return next(filter(Path.is_file, paths), None)


def python_imports(text):
    """Even those inside a function, or only for type checkers."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (file_of(alias.name, [".py", ".pyx"]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                modules = f"{node.module}.{alias.name}", node.module
                yield next(filter(None, (file_of(name, [".py", ".pyx"]) for name in modules)), None)


def imports_of(path, text):
    """The files of the package that a file imports, cimports or includes."""
    if path.suffix not in (".py", ".pyi"):
        found = [file_of(name, [".pxd"]) for name in re.findall(r"^from (\S+) cimport", text, re.M)]
        found += [PACKAGE / name for name in re.findall(r'^include "cyloss/(.+)"', text, re.M)]
        imports = re.findall(r"^(?:from \S+ )?import (?:\([^)]*\)|.*)", text, re.M)
        return {*found, *python_imports("\n".join(imports))} - {None}
    return set(python_imports(text)) - {None}


GRAPH = {
    path.relative_to(PACKAGE): {
        each.relative_to(PACKAGE) for each in imports_of(path, path.read_text("utf-8"))
    }
    for path in PACKAGE.rglob("*")
    if path.suffix in (".py", ".pyi", ".pyx", ".pxd", ".pxi")
}
EDGES = [(importer, imported) for importer, files in GRAPH.items() for imported in files]


def test_every_kind_of_import_is_seen():
    assert {
        (Path("_host/c_api.pxi"), Path("_host/threads.pxi")),
        (Path("_cpu.pyx"), Path("_plan/plan.pxd")),
        (Path("_plan/view.pyx"), Path("_plan/dlpack.pyx")),
        (Path("_api/function.py"), Path("_cpu.pyx")),
        (Path("_api/function.py"), Path("cuda/_execute.pyx")),
    } <= set(EDGES)


def test_imports_go_down():
    crossing = [(a, b) for a, b in EDGES if a.parts[0] != b.parts[0]]
    assert [(a, b) for a, b in crossing if HEIGHTS[a.parts[0]] <= HEIGHTS[b.parts[0]]] == []


def test_there_is_no_cycle():
    """An import that only type checkers see cannot cause one."""
    graph = {}
    for path in GRAPH:
        source = (PACKAGE / path).read_text("utf-8")
        text = re.sub(r"(?<=TYPE_CHECKING:\n)(\n|    .*\n)+", "    pass\n", source)
        graph[PACKAGE / path] = imports_of(path, text)
    assert {*graphlib.TopologicalSorter(graph).static_order()} == {*graph}


@pytest.mark.parametrize("part", ["_linear", "dask", "torch"])
def test_what_is_built_on_functions_runs_no_kernel_itself(part):
    imported = {b.parts[0] for a, b in EDGES if a.parts[0] == part}
    assert not imported & {"_core", "_kernels"}


def test_loops_tiling_and_io_know_no_formula():
    imported = {b for a, b in EDGES if a.parts[0] == "_kernels" and a.parts[1] in KERNEL_FOLDERS}
    assert {path.parts[1] for path in imported if path.parts[0] == "_kernels"} == {
        *KERNEL_FOLDERS,
        "job.pxd",
        "vector.pxd",
    }
