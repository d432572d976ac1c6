"""What cannot be derived from the table of operations agrees with it."""

import inspect
import re
from pathlib import Path

import pytest
from support import reference
from support.catalog import LOSS_NAMES, VARIANTS, function_named

import cyloss
from cyloss._api import losses
from cyloss._api.function import FUNCTIONS
from cyloss._api.signature import ARRAY_PARAMETERS, SCORE_UPSTREAMS, STORED_SUMS
from cyloss._plan.plan import OPERATIONS
from cyloss.cuda._kernel_index import INDEX

PACKAGE = Path(cyloss.__file__).parent
needs_source = pytest.mark.skipif(not (PACKAGE / "_cpu.pyx").exists(), reason="needs the source")
each_operation = pytest.mark.parametrize("name", OPERATIONS)


def test_the_catalog_has_every_operation():
    assert {*OPERATIONS} == {variant.name for variant in VARIANTS}
    assert {*OPERATIONS} == {*LOSS_NAMES, *reference.PLAIN}


@each_operation
def test_a_signature_has_the_tables_options_and_defaults(name):
    every_option = {option for row in OPERATIONS.values() for option in row["defaults"]}
    parameters = inspect.signature(function_named(name)).parameters
    defaults = {key: each.default for key, each in parameters.items() if key in every_option}
    assert defaults == OPERATIONS[name]["defaults"]


def test_the_linear_loss_has_the_options_of_softmax_cross_entropy():
    parameters = inspect.signature(cyloss.linear_cross_entropy).parameters
    defaults = OPERATIONS["softmax_cross_entropy"]["defaults"]
    assert {key: parameters[key].default for key in defaults} == defaults


def test_the_parameters_that_take_arrays_are_those_annotated_so():
    parameters = [p for each in FUNCTIONS.values() for p in each.signature.parameters.values()]
    annotated = {p.name for p in parameters if p.annotation.startswith("Array")}
    assert {*annotated, *SCORE_UPSTREAMS, *STORED_SUMS} == ARRAY_PARAMETERS


def test_type_checkers_are_told_of_every_hessian():
    declared = re.findall(r"@loss_with_hessian\ndef (\w+)", inspect.getsource(losses))
    assert {*declared} == {name for name, row in OPERATIONS.items() if row["has_hessian"]}


def test_the_gpu_has_a_kernel_for_each_variant_and_no_other():
    assert {name for name in INDEX if "small_capped" not in name} == {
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
    on_gpu = {re.sub(".*small_", "", name): each.source for name, each in INDEX.items()}
    assert on_cpu == {name: Path(source).stem for name, source in on_gpu.items()}
