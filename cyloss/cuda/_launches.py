"""Decides which kernels a call launches, and with which arguments.

A call copies any inputs that the kernels cannot read in place, computes the divisor, runs the
operation, and copies out any results that could not be written in place. Nothing runs here: the
launches are recorded in a `Program`, which needs no help from the host between them.
"""

from __future__ import annotations

import ctypes
import functools
from collections import namedtuple
from typing import Any, cast

from cyloss._plan.plan import INPUTS, OUTPUTS, Plan
from cyloss.cuda import _tiling
from cyloss.cuda._arguments import Conversion, Dtype, Phase
from cyloss.cuda._kernel_index import kernels_for
from cyloss.cuda._operands import Copier, Strided, is_dense, rows_of
from cyloss.cuda._program import Program, placeholder_address
from cyloss.cuda._tiling import PACK_BYTES, THREADS, divide_up
from cyloss.cuda._totals import EXACT_DTYPES, Totals

_SETTINGS = (
    "has_labels", "first_label", "has_ignore_index", "ignore_index",
    "has_ignored_target", "ignored_target", "parts",
)  # fmt: skip
# Only a call on a stream has these, each of one item. The divisor is a `normalizer` or an `fg_num`,
# or else the result of a call that only sums it.
_NUMBERS = "loss", "divisor", "call_state"
# One entry for each array of a call: a `View` or a `Strided`, or None if it is absent.
Arrays: Any = cast(Any, namedtuple)("Arrays", [*INPUTS, *OUTPUTS, *_NUMBERS])


class Recorder:
    """Records a call's launches in `program`. `p` is the kernels' `Problem`, which each copies.

    Calls with other numeric options and addresses share the program, so it may learn of those only
    through `choices`, which _options.pxd declares.
    """

    def __init__(self, plan: Plan, choices: Any, views: Arrays, program: Program) -> None:
        self.plan, self.choices, self.kernels = plan, choices, kernels_for(plan, choices)
        self.program, self.structs = program, program.structs
        self.argument = self.structs.ClassProblem()
        self.p = self.argument.p
        self.arrays = Arrays(*(view and self._strided(view, i) for i, view in enumerate(views)))
        self.totals = Totals(plan, choices, program, self.p, self.arrays)
        self.copier = Copier(program, -2 if plan.settings["ignore_index"] == -1 else -1)
        # Shapes, with their axes in the prediction's memory order.
        self.elements = [plan.prediction.shape[axis] for axis in plan.axis_order]
        class_axes = plan.class_axes or (plan.axis,)
        self.samples = [1 if i in class_axes else plan.prediction.shape[i] for i in plan.axis_order]
        self.positions = self.elements if plan.row["is_elementwise"] else self.samples

    def _strided(self, view: Any, index: int) -> Strided:
        is_number = Arrays._fields[index] in _NUMBERS
        strides = [] if is_number else [view.strides[axis] for axis in self.plan.axis_order]
        if view.name == "sums":  # whose axes are then (parts, *samples, width)
            axis = self.plan.axis_order.index(self.plan.axis)
            strides = [strides[axis], *strides[:axis], 0, *strides[axis + 1 :], view.dtype.itemsize]
        return Strided(placeholder_address(index), view.code, view.dtype.itemsize, strides)

    def record(self) -> None:
        plan, p = self.plan, self.p
        self._set_options()
        if p.count == 0:
            return self._set_scales(validates=False)
        self._set_target()
        if plan.settings["only_divisor"]:
            return self._set_scales(validates=False)
        self._set_inputs()
        written = {name: self._output(name) for name in OUTPUTS if getattr(self.arrays, name)}
        # A call that raises must not have overwritten its prediction, so an in-place call is
        # validated first: by summing the weights if that suffices, or by a run without outputs.
        checks_first = self.choices.in_place and plan.checks_values and p.stops_on_error
        self._set_scales(validates=checks_first and plan.labels_decide_validity)
        if checks_first and not plan.labels_decide_validity:
            self._compute()
        for name, output in written.items():
            setattr(p, name, output.address)
        self._compute()
        guard = p.state if p.stops_on_error else 0
        for name, output in written.items():
            if output is not (array := getattr(self.arrays, name)):
                self.copier.copy(output, array, self._shape_of(name), skip_if_failed=guard)

    def _set_options(self) -> None:
        plan, p, settings = self.plan, self.p, self.plan.settings
        p.count, p.classes, p.inner, p.highest_label = plan.sizes
        for name in _SETTINGS:
            setattr(p, name, settings[name])
        p.stops_on_error = self.choices.stops_on_error
        if loss := self.arrays.loss:
            p.loss, p.loss_is_double = loss.address, loss.code == Dtype.FLOAT64

    def _set_scales(self, validates: bool) -> None:
        """Point the problem at the weights, and launch the kernels that derive the scales."""
        p, arrays, valid = self.p, self.arrays, Conversion.TO_NONNEGATIVE
        operand = functools.partial(self.copier.operand, more_codes=EXACT_DTYPES)
        if p.count:
            codes = EXACT_DTYPES if self.totals.copies_weights else ()
            p.weight = operand(arrays.weight, self.positions, valid, more_codes=codes)
        shape = [p.highest_label + 1 if i == self.plan.axis else 1 for i in self.plan.axis_order]
        p.class_weight = operand(arrays.class_weight, shape, valid, expand=True)
        self.totals.set_scales(operand(arrays.divisor, [], Conversion.TO_ANY_NUMBER), validates)

    def _rows(self, array: Strided) -> Any:
        """Return the array's `Rows`, or None if the row kernels cannot use the array in place."""
        if self.plan.row["is_elementwise"] or array.code != self.program.code:
            return None
        if self.plan.class_axes not in (None, (self.plan.axis,)):
            return None
        rows = rows_of(array, self.elements, self.plan.axis_order.index(self.plan.axis))
        return rows and self.structs.Rows(*rows)

    def _dense_rows(self) -> Any:
        p = self.p
        if p.inner > 1:
            return self.structs.Rows(1, p.inner, p.classes * p.inner)
        return self.structs.Rows(p.classes)

    def _set_target(self) -> None:
        p, row, target, copier = self.p, self.plan.row, self.arrays.target, self.copier
        if p.has_labels:
            p.target = copier.operand(target, self.samples, Conversion.TO_LABEL, expand=True)
        elif row["is_elementwise"]:
            p.target = copier.operand(target, self.elements, Conversion.TO_ANY_NUMBER)
        else:
            is_checked = row["has_checked_targets"]
            valid = Conversion.TO_NONNEGATIVE if is_checked else Conversion.TO_ANY_NUMBER
            p.target = copier.operand(target, self.elements, valid, expand=True)

    def _set_inputs(self) -> None:
        """Point the problem at the other inputs, copying those that the kernels cannot read."""
        p, arrays, copier = self.p, self.arrays, self.copier
        x, rows = arrays.prediction, self._rows(arrays.prediction)
        if not rows:
            x = copier.as_dense(x, self.elements, [self.program.code], Conversion.TO_ANY_NUMBER)
        p.x, p.x_rows, p.result_rows = x.address, rows or self._dense_rows(), self._dense_rows()
        self.itemsize, self.has_pitch = x.itemsize, not is_dense(x, self.elements)
        if arrays.sums:
            shape, codes = self._sums_shape(p.parts), [Dtype.FLOAT64]
            p.sums = copier.as_dense(arrays.sums, shape, codes, Conversion.AS_IT_IS).address
        has_alphas = self.plan.settings["has_class_alphas"]
        valid = Conversion.TO_UNIT_INTERVAL if has_alphas else Conversion.TO_NONNEGATIVE
        p.pos_weight = copier.operand(arrays.pos_weight, self.positions, valid)
        p.grad_output, p.second_grad_output = (
            copier.operand(upstream, self.positions, Conversion.TO_ANY_NUMBER)
            for upstream in (arrays.grad_output, arrays.second_grad_output)
        )

    def _sums_shape(self, parts: int) -> list[int]:
        return [parts, *self.samples, self.plan.row["sums_width"]]

    def _shape_of(self, output: str) -> list[int]:
        if output == "sums_out":
            return self._sums_shape(1)
        return self.elements if output in ("result", "hessian") else self.positions

    def _output(self, name: str) -> Strided:
        """Return where the kernels write an output: the array itself, or dense scratch memory."""
        array, shape = getattr(self.arrays, name), self._shape_of(name)
        is_direct = not getattr(self.plan, name).is_indirect
        if is_direct and is_dense(array, shape):
            return array
        rows = is_direct and name == "result" and self._rows(array)
        if rows and self._chosen_tiling().kernel == "rows":
            self.p.result_rows = rows
            return array
        return self.copier.new(shape, array.code, array.itemsize)

    def _launch(
        self, suffix: str, blocks: int, shared: int = 0, *, concludes: bool, prefix: Any = None
    ) -> None:
        """Launch a kernel. One that `concludes` adds up the loss, if anything reads that."""
        blocks, name = self.program.blocks(blocks), f"{prefix or self.kernels.name}_{suffix}"
        is_read = concludes and self.choices.needs_outcome
        self.p.partials = self.program.new_partials(blocks) if is_read else 0
        argument = self.p if self.plan.row["is_elementwise"] else self.argument
        self.program.launch(self.kernels.source, name, argument, blocks, shared)

    def _compute(self) -> None:
        """Launch the operation's own kernels."""
        if self.plan.row["is_elementwise"]:
            return self._compute_elementwise()
        if self.p.classes == 0 or self.choices.only_picks:
            return self._merge(self._takes_sums(), is_last=True)
        # Even a loss that reads only labelled entries is tiled, so that its value is summed in the
        # same order with and without the gradient.
        tiling = self._chosen_tiling()
        self.argument.tiling = self.structs.Tiling(
            **{name: getattr(tiling, name, 0) for name, _ in self.structs.Tiling._fields_}
        )
        if self.plan.settings["all_classes"] or self.p.parts:
            # The kernels "narrow" and "columns" take only whole rows.
            kernel = "rows" if tiling.kernel == "rows" else "tiles"
            return self._compute_split(tiling._replace(kernel=kernel))
        if tiling.segments > 1:
            return self._compute_split(tiling)
        self._sweep(tiling, Phase.WHOLE_ROWS)

    def _compute_elementwise(self) -> None:
        p = self.p
        blocks = divide_up(p.count * self.itemsize, THREADS * PACK_BYTES)
        others = p.weight.data or p.pos_weight.data or p.grad_output.data
        masks = p.has_labels or p.has_ignored_target
        broadcast = p.target.repeat != 1 or p.target.period
        is_scaled = self.choices.needs_weight_scales or self.arrays.divisor
        is_plain = not (others or masks or broadcast or is_scaled or p.hessian)
        kernel = "plain" if is_plain and self.choices.is_aligned else "weighted"
        self._launch(kernel if self.plan.row["is_loss"] else "map", blocks, concludes=True)

    def _reads_operands(self) -> bool:
        """Whether the kernel reads dense targets or class weights alongside each row."""
        p = self.p
        if p.has_labels:
            return bool(self.kernels.has_label_rows and p.class_weight.data)
        return bool(p.target.data)

    def _chosen_tiling(self) -> _tiling.Tiling:
        p, limits = self.p, self.program.device.limits
        shape = p.count // p.inner, p.classes, p.inner
        traits = self.has_pitch, self._reads_operands(), bool(self.kernels.prepass)
        return _tiling.choose(shape, self.itemsize, limits, *traits)

    def _sweep(self, tiling: _tiling.Tiling, phase: int, prefix: str | None = None) -> None:
        """Launch one phase over the whole array. `prefix` selects the kernels of a prepass."""
        kernel = tiling.kernel
        if kernel == "rows" and self.kernels.has_label_rows and not self._reads_operands():
            kernel = "label_rows"
        self.argument.tiling.phase, self.argument.tiling.team = phase, tiling.team
        concludes = phase == Phase.WHOLE_ROWS
        self._launch(kernel, tiling.blocks, tiling.shared_bytes, concludes=concludes, prefix=prefix)

    def _takes_sums(self) -> bool:
        return bool(self.p.parts and not self.plan.settings["sums_again"])

    def _merge(self, joins_parts: bool, is_last: bool, prefix: str | None = None) -> None:
        """Launch the kernel that joins each sample's segments, or else its stored parts.

        Only the last merge has the loss, or stores the sums.
        """
        p, fields = self.p, self.argument.tiling
        parts = p.parts if joins_parts else fields.segments
        fields.team = min(_tiling.next_power_of_two(parts // 2), THREADS)
        fields.joins_parts, p.only_sums = joins_parts, is_last and self.plan.settings["only_sums"]
        blocks = divide_up(p.count * fields.team, THREADS)
        self._launch("merge", blocks, concludes=is_last, prefix=prefix)

    def _sum_segments(self, tiling: _tiling.Tiling) -> None:
        """Launch the phases that leave each segment's sums."""
        prepass, takes_top = self.kernels.prepass, self.choices.takes_top
        size = self.p.count * tiling.segments * ctypes.sizeof(self.structs.Sums)
        self.argument.tiling.segment_sums = self.program.scratch(size)
        if not takes_top:
            self._sweep(tiling, Phase.SEGMENT_SUMS, prefix=prepass)
        # A prepass's stats, and the top that `shift_floor` is relative to, need their own merge.
        has_floor = "shift_floor" in self.plan.row["defaults"] and self.choices.has_floor
        if prepass or takes_top or (has_floor and not self.plan.settings["only_sums"]):
            self._merge(takes_top, is_last=False, prefix=prepass)
            self._sweep(tiling, Phase.SEGMENT_SUMS_FROM_TOP)

    def _compute_split(self, tiling: _tiling.Tiling) -> None:
        """Launch the phases for samples whose sums and results take a pass each."""
        size = self.p.count * ctypes.sizeof(self.structs.Factors)
        self.argument.tiling.factors = self.program.scratch(size)
        if self.kernels.reads_rows and not self._takes_sums():
            self._sum_segments(tiling)
        self._merge(self._takes_sums(), is_last=True)
        if self.p.result:
            self._sweep(tiling, Phase.SEGMENT_RESULTS)
