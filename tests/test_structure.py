"""What cannot be derived from the table of operations agrees with it, and the layers stay apart."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import pytest
from support import reference
from support.catalog import LOSS_NAMES, VARIANTS

import cyloss
from cyloss import _losses
from cyloss._plan import OPERATIONS
from cyloss.cuda._kernel_index import INDEX

PACKAGE = Path(cyloss.__file__).parent
needs_source = pytest.mark.skipif(not (PACKAGE / "_cpu.pyx").exists(), reason="needs the source")
each_operation = pytest.mark.parametrize("name", OPERATIONS)


def test_the_battery_has_every_operation():
    assert {*OPERATIONS} == {variant.name for variant in VARIANTS}
    assert {*OPERATIONS} == {*LOSS_NAMES, *reference.PLAIN}


@each_operation
def test_a_signature_has_the_tables_options_and_defaults(name):
    every_option = {option for row in OPERATIONS.values() for option in row["defaults"]}
    parameters = inspect.signature(getattr(cyloss, name)).parameters
    defaults = {key: each.default for key, each in parameters.items() if key in every_option}
    assert defaults == OPERATIONS[name]["defaults"]


def test_the_linear_loss_has_the_options_of_softmax_cross_entropy():
    parameters = inspect.signature(cyloss.linear_cross_entropy).parameters
    defaults = OPERATIONS["softmax_cross_entropy"]["defaults"]
    assert {key: parameters[key].default for key in defaults} == defaults


def test_type_checkers_are_told_of_every_hessian():
    declared = re.findall(r"@loss_with_hessian\ndef (\w+)", inspect.getsource(_losses))
    assert {*declared} == {name for name, row in OPERATIONS.items() if row["has_hessian"]}


def test_the_gpu_has_a_kernel_for_each_variant_and_no_other():
    assert {*INDEX} == {
        f"{variant}_{name}".removeprefix("general_")
        for name, row in OPERATIONS.items()
        for variant in row["variants"]
    }


@needs_source
def test_both_devices_keep_a_formula_in_a_file_of_the_same_name():
    on_cpu = {
        f"{variant}_{name}".lower().removeprefix("general_"): path.stem
        for path in PACKAGE.glob("_kernels/formulas/*.pxd")
        for name, variant in re.findall(r"code == (\w+) \| (\w+)", path.read_text())
    }
    assert on_cpu == {name: Path(kernels.source).stem for name, kernels in INDEX.items()}


def imports_of(path):
    """The modules of cyloss that a file names, even inside a function or only for its types."""
    if path.suffix != ".py":
        return set(re.findall(r"^ *from (cyloss[\w.]*) c?import", path.read_text(), re.M))
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in ("cyloss", "cyloss.cuda"):
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("cyloss"):
            found.add(node.module)
    return found


def import_graph(pattern):
    return {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): imports_of(path)
        for path in PACKAGE.glob(pattern)
    }


@pytest.mark.parametrize(
    "pattern", ["cuda/*.py", pytest.param("_kernels/**/*.pxd", marks=needs_source)]
)
def test_no_import_cycle(pattern):
    order = list(graphlib.TopologicalSorter(import_graph(pattern)).static_order())
    assert len(order) > 8


@needs_source
@pytest.mark.parametrize(
    ("pattern", "unknown"),
    [
        ("cuda/*.py", "cyloss._cpu"),
        ("_cpu.pyx", "cyloss.cuda"),
        *((f"_kernels/{folder}/*.pxd", "formulas.") for folder in ("loops", "tiling", "io")),
    ],
)
def test_what_a_layer_must_not_know(pattern, unknown):
    imported = set().union(*import_graph(pattern).values())
    assert imported
    assert [name for name in imported if unknown in name] == []
