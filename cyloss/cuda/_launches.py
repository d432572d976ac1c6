"""The kernel launches that make up one call."""

from __future__ import annotations

import ctypes
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from cyloss.cuda import _arguments, _tiling
from cyloss.cuda._arguments import Dtype, Phase
from cyloss.cuda._context import pycuda
from cyloss.cuda._kernel_index import kernels_for
from cyloss.cuda._staging import Staging
from cyloss.cuda._tiling import THREADS, divide_up

if TYPE_CHECKING:
    from cyloss._plan import Plan

ITEMSIZES: dict[int, int] = {
    Dtype.FLOAT16: 2,
    Dtype.BFLOAT16: 2,
    Dtype.FLOAT32: 4,
    Dtype.FLOAT64: 8,
}
HOST_PARTIALS = 128  # so few are added up on the host


class BadInput(Exception):
    """A kernel raised its flag."""


class Launches:
    """Runs kernels that leave partial sums, and adds those up."""

    def __init__(self, staging: Staging, plan: Plan) -> None:
        self.staging, self.plan, self.kernels = staging, plan, kernels_for(plan)
        self.argument = staging.structs.ClassProblem()
        self._unsummed: list[tuple[int, int]] = []  # each launch's partials, and how many

    def _launch(
        self, kernel: str, argument: Any, blocks: int, threads: int = THREADS, shared: int = 0
    ) -> None:
        staging = self.staging
        source = self.kernels.source if kernel.startswith(self.kernels.name) else "operands.cu"
        partials = staging.allocate(blocks * ctypes.sizeof(staging.structs.Partial))
        getattr(argument, "p", argument).partials = partials
        staging.device.launch(source, kernel, staging.code, argument, blocks, threads, shared)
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
            answers = np.empty(count, self.staging.structs.Partial)
            pycuda.memcpy_dtoh(answers, partials)
            if answers["bad"].any():
                raise BadInput
            total += sum(answers["total"].tolist())
        return total

    def weight_sum(self) -> float:
        """The mean's divisor, times the class weights' unit if there are labels."""
        p = type(self.argument.p).from_buffer_copy(self.argument.p)
        kernel, elements = "sum_sample_weights", p.count
        if not p.has_labels:
            # Each distinct weight once.
            p.count = p.weight.period or p.count // p.weight.repeat
            p.weight.repeat = 1
        elif self.plan.weight_sum == "element_weights":
            kernel = "sum_element_weights"
        elif self.plan.weight_sum == "elements_of_rows":
            kernel, p.weight.data = "sum_element_weights", 0
            p.count, p.classes = p.count // p.classes, 1
        self._launch_loop(kernel, p, p.count, 4 * THREADS)
        return self._total() * (elements // p.count)

    def run(self) -> float:
        """Writes the outputs that the argument names, and returns the sum of the values."""
        if self.plan.row["is_elementwise"]:
            self._run_elementwise()
        else:
            self._run_class_axis()
        return self._total()

    def _run_elementwise(self) -> None:
        p = self.argument.p
        others = p.weight.data or p.pos_weight.data or p.grad_output.data or p.has_labels
        broadcast = p.target.repeat != 1 or p.target.period
        form = "weighted" if others or broadcast or p.hessian else "plain"
        block_elements = THREADS * 16 // ITEMSIZES[self.staging.code]
        self._launch_loop(f"{self.kernels.name}_{form}", p, p.count, block_elements)

    def _run_class_axis(self) -> None:
        p, staging, kernel = self.argument.p, self.staging, self.kernels.name
        self.argument.tiling = staging.structs.Tiling(team=1)
        if p.classes == 0:
            self._launch_loop(f"{kernel}_merge", self.argument, p.count, THREADS)
            return
        dense = p.target.data and not p.has_labels
        itemsizes = (
            ITEMSIZES[staging.code],
            ITEMSIZES.get(p.target.dtype, 1) if dense else 0,
        )
        shape = (p.count // p.inner, p.classes, p.inner)
        # A loss that reads no rows is tiled all the same, so that every method adds in one order.
        tiling = _tiling.choose(shape, itemsizes, staging.device.limits, self.kernels.max_threads)
        fields = self.argument.tiling
        _arguments.fill(fields, {**tiling._asdict(), "segment_sums": 0, "factors": 0, "phase": 0})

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
        fields.factors = staging.allocate(p.count * ctypes.sizeof(staging.structs.Factors))
        if self.kernels.reads_rows:
            sums = p.count * tiling.segments * ctypes.sizeof(staging.structs.Sums)
            fields.segment_sums = staging.allocate(sums)
            tiles(Phase.SEGMENT_SUMS)
        merge()
        if "shift_floor" in self.plan.row["defaults"] and p.k.floor > -math.inf:
            # The floor hangs from the whole row's top, which only now is known.
            tiles(Phase.SEGMENT_SUMS_FROM_TOP)
            merge()
        if p.result:
            tiles(Phase.SEGMENT_RESULTS)
