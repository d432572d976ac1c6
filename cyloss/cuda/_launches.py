"""The kernel launches that make up one call."""

from __future__ import annotations

import ctypes
import math
from enum import IntEnum
from typing import Any

import numpy as np

from cyloss.cuda import _arguments, _tiling
from cyloss.cuda._arguments import Dtype
from cyloss.cuda._device import pycuda
from cyloss.cuda._staging import Staging
from cyloss.cuda._tiling import THREADS, divide_up

ITEMSIZES: dict[int, int] = {
    Dtype.FLOAT16: 2,
    Dtype.BFLOAT16: 2,
    Dtype.FLOAT32: 4,
    Dtype.FLOAT64: 8,
}
HOST_PARTIALS = 128  # so few are added up on the host
# The .cu file of each operation that is not in softmax.cu.
FAMILIES = {
    "binary_cross_entropy": "elementwise_losses",
    "binary_cross_entropy_with_logits": "elementwise_losses",
    "sigmoid_focal_loss": "elementwise_losses",
    "cross_entropy": "probability_losses",
    "nll_loss": "probability_losses",
    "softmax_cross_entropy": "softmax_losses",
    "softmax_focal_loss": "softmax_losses",
    "softmax_kl_divergence": "tempered_losses",
}


class Phase(IntEnum):
    """As in class_axis.cuh."""

    WHOLE_ROWS = 0
    SEGMENT_SUMS = 1
    SEGMENT_SUMS_FROM_TOP = 2
    SEGMENT_RESULTS = 3


class BadInput(Exception):
    """A kernel raised its flag."""


class Launches:
    """Runs kernels that leave partial sums, and adds those up."""

    def __init__(self, staging: Staging, name: str, argument: Any) -> None:
        self.staging, self.name, self.argument = staging, name, argument
        self.family = FAMILIES.get(name, "softmax")
        self.elementwise = self.family == "elementwise_losses"
        self._unsummed: list[tuple[int, int]] = []  # each launch's partials, and how many

    def _launch(
        self, kernel: str, argument: Any, blocks: int, threads: int = THREADS, shared: int = 0
    ) -> None:
        staging, family = self.staging, "operands" if kernel.startswith("sum_") else self.family
        partials = staging.allocate(blocks * ctypes.sizeof(_arguments.Partial))
        getattr(argument, "p", argument).partials = partials
        staging.device.launch(family, kernel, staging.code, argument, blocks, threads, shared)
        self._unsummed.append((partials, blocks))

    def _launch_loop(self, kernel: str, argument: Any, positions: int, per_block: int) -> None:
        """For the kernels that loop over their grid."""
        self._launch(kernel, argument, self.staging.blocks(divide_up(positions, per_block)))

    def _total(self) -> float:
        """Waits for the launches since the last total, and returns their sum."""
        total = 0.0
        while self._unsummed:
            partials, count = self._unsummed.pop()
            if count > HOST_PARTIALS:
                summing = type(self.argument.p)(values=partials, count=count)
                self._launch_loop("sum_partials", summing, count, 4 * THREADS)
                continue
            answers = np.empty(count, _arguments.Partial)
            pycuda.memcpy_dtoh(answers, partials)
            if answers["bad"].any():
                raise BadInput
            total += sum(answers["total"].tolist())
        return total

    def weight_sum(self, weight_counts: bool) -> float:
        """The mean's divisor, times the class weights' unit if there are labels."""
        p = type(self.argument.p).from_buffer_copy(self.argument.p)
        kernel, elements = "sum_sample_weights", p.count
        if not p.has_labels:
            # Each distinct weight once.
            p.count = p.weight.period or p.count // p.weight.repeat
            p.weight.repeat = 1
        elif self.elementwise and weight_counts:
            kernel = "sum_element_weights"
        elif self.elementwise:
            # The rows that are not ignored. The loss's own kernel knows which labels matter.
            kernel, p.weight.data = "sum_element_weights", 0
            p.count, p.classes = p.count // p.classes, 1
        self._launch_loop(kernel, p, p.count, 4 * THREADS)
        return self._total() * (elements // p.count)

    def run(self) -> float:
        """Writes the outputs that the argument names, and returns the sum of the values."""
        if self.elementwise:
            self._run_elementwise()
        else:
            self._run_class_axis()
        return self._total()

    def _run_elementwise(self) -> None:
        p = self.argument.p
        others = p.weight.data or p.class_weight.data or p.grad_output.data or p.has_labels
        broadcast = p.target.repeat != 1 or p.target.period
        form = "weighted" if others or broadcast or p.hessian else "plain"
        block_elements = THREADS * 16 // ITEMSIZES[self.staging.code]
        self._launch_loop(f"{self.name}_{form}", p, p.count, block_elements)

    def _run_class_axis(self) -> None:
        p, staging = self.argument.p, self.staging
        labelled = (
            p.has_labels and p.k.uniform_share == 0 and p.k.target_share == 1 and not p.k.z_loss
        )
        kernel = f"labelled_{self.name}" if labelled else self.name
        if self.name == "softmax_cross_entropy" and (p.k.softcap or p.k.temperature != 1):
            self.family = "tempered_losses"
            kernel = f"{'capped' if p.k.softcap else 'tempered'}_{self.name}"
        # A loss that reads no rows is tiled all the same, so that every method adds in one order.
        reads_rows = not (labelled and self.family == "probability_losses")
        self.argument.tiling = _arguments.Tiling(team=1)
        if p.classes == 0:
            self._launch_loop(f"{kernel}_merge", self.argument, p.count, THREADS)
            return
        dense = p.target.data and not p.has_labels
        itemsizes = (
            ITEMSIZES[staging.code],
            ITEMSIZES.get(p.target.dtype, 1) if dense else 0,
        )
        shape = (p.count // p.inner, p.classes, p.inner)
        max_threads = THREADS if p.k.softcap else _tiling.MAX_THREADS
        tiling = _tiling.choose(shape, itemsizes, staging.device.limits, max_threads)
        fields = self.argument.tiling
        for field in _arguments.TILING_FIELDS.split():
            setattr(fields, field, getattr(tiling, field))

        def tiles(phase: Phase) -> None:
            fields.phase, fields.team = phase, tiling.team
            name = f"{kernel}_rows" if phase == Phase.WHOLE_ROWS else f"{kernel}_segments"
            self._launch(name, self.argument, tiling.tiles, tiling.threads, tiling.shared_bytes)

        def merge() -> None:
            fields.team = min(_tiling.power_of_two(tiling.segments // 2), THREADS)
            self._launch_loop(f"{kernel}_merge", self.argument, p.count * fields.team, THREADS)

        if tiling.segments == 1:
            tiles(Phase.WHOLE_ROWS)
            return
        row_of_reals = p.count * staging.real_size
        fields.factors = staging.allocate(row_of_reals * _arguments.FACTORS_REALS)
        if reads_rows:
            sums = row_of_reals * tiling.segments * _arguments.SUMS_REALS
            fields.segment_sums = staging.allocate(sums)
            tiles(Phase.SEGMENT_SUMS)
        merge()
        if self.name == "log_softmax" and p.k.floor > -math.inf:
            # The floor hangs from the whole row's top, which only now is known.
            tiles(Phase.SEGMENT_SUMS_FROM_TOP)
            merge()
        if p.result:
            tiles(Phase.SEGMENT_RESULTS)
