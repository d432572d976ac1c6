"""An index of the kernels, built from the `..._KERNELS` lines that end each file of formulas."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from cyloss._plan.plan import Plan
from cyloss.cuda._compiler import SOURCES


class Kernels(NamedTuple):
    """The kernels of one variant of an operation. Their names all begin with `name`."""

    source: str
    name: str
    reads_rows: bool  # False if the formulas read only each sample's labelled entry
    has_label_rows: bool  # whether there is a leaner row kernel for labels without class weights
    prepass: str | None  # the prefix of the prepass's kernels


INDEX = {
    name: Kernels(
        f"formulas/{path.name}",
        name,
        reads_rows=macro != "LABEL_ONLY",
        has_label_rows=macro == "LABELS_OR_DENSE",
        prepass=f"{path.stem}_prepass" if macro == "WITH_PREPASS" else None,
    )
    for path in SOURCES.glob("formulas/*.cu")
    for macro, name in re.findall(r"^(\w+)_KERNELS\((\w+)", path.read_text(), re.MULTILINE)
}


def kernels_for(plan: Plan, choices: Any) -> Kernels:
    """Return the kernels of the plan's variant. A small cap has quicker ones of its own."""
    name = plan.name if plan.variant == "general" else f"{plan.variant}_{plan.name}"
    if choices.has_small_cap:
        is_labelled = plan.row["is_loss"] and choices.has_plain_labels
        name = f"labelled_small_{name}" if is_labelled else f"small_{name}"
    if name not in INDEX:
        raise plan.missing_kernel_error("GPU")
    return INDEX[name]


def part_holding(source: str, kernel: str) -> str | None:
    """Return the CYLOSS_ONLY that selects a kernel (see common.cuh), or None for its whole file."""
    return re.sub("_(plain|weighted|map)$", "", kernel) if source.startswith("formulas/") else None
