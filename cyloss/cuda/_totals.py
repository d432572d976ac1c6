"""Records the launches of kernels/totals.cu, which give a loss its divisor and scales."""

from __future__ import annotations

import ctypes
from typing import Any

from cyloss._plan.plan import Plan
from cyloss.cuda._arguments import Dtype, Summed
from cyloss.cuda._program import Program
from cyloss.cuda._tiling import THREADS, divide_up

WEIGHTS_PER_THREAD = 16
# By estimate, a block counts this many labels in the time that one more launch would take.
LABELS_FOR_ONE_BLOCK = 64 * THREADS
EXACT_DTYPES = Dtype.FLOAT64, Dtype.INT64, Dtype.INT32  # these kernels read them unrounded


class Totals:
    """Records the launches before the loss whose `Problem` is `p`, and points `p` at their results.

    The `CallState` must begin the scratch memory, so make this object first. `arrays.call_state`
    is that of an earlier call with the same weights, which spares this call its `set_scales`.
    """

    def __init__(self, plan: Plan, choices: Any, program: Program, p: Any, arrays: Any) -> None:
        self.plan, self.choices, self.program, self.p = plan, choices, program, p
        self.is_weighted = any((plan.weight, plan.class_weight, plan.pos_weight))
        gpu_sets_scales = self.is_weighted or plan.weight_sum or arrays.divisor
        if arrays.call_state and not choices.needs_outcome:
            p.state = arrays.call_state.address
        elif gpu_sets_scales or choices.needs_outcome:
            p.state = program.scratch(ctypes.sizeof(program.structs.CallState))
            program.has_call_state = True
        # The loss's kernels round each weight to the working precision and then multiply it by one
        # power of two. Where that could lose a weight that matters, they get a scaled copy instead.
        is_wide = plan.weight and plan.weight.code in (Dtype.FLOAT64, Dtype.LONGDOUBLE)
        self.copies_weights = bool(
            plan.class_weight or choices.weights_cancel and (is_wide or not plan.weight_sum)
        )

    def set_scales(self, normalizer: Any, validates: bool) -> None:
        """Launch the kernels that derive the scales, unless those are known already.

        `normalizer` is an `Operand`. If `validates`, weights and class labels are checked first.
        """
        p = self.p
        t = self.program.structs.Totals(
            p,
            normalizer=normalizer,
            positions=p.count,
            is_weighted=self.is_weighted,
            is_fg_num=self.choices.is_fg_num,
            only_label_counts=self.choices.only_label_counts,
            weights_cancel=self.choices.weights_cancel,
        )
        only_divisor = self.plan.settings["only_divisor"]
        if only_divisor:
            t.divisor_out, t.normalizer.data = normalizer.data, 0
        if self.copies_weights:
            self._reserve_copies(t)
        if self.program.has_call_state:
            own = type(t).from_buffer_copy(t)
            if p.count and (self.plan.weight_sum or validates and (p.has_labels or p.weight.data)):
                self._sum_weights(own)
            self.program.launch("totals.cu", "set_scales", own)
        if self.copies_weights and p.count and not only_divisor:
            self._scale_weights(t)

    def _sum_weights(self, t: Any) -> None:
        """Tell `set_scales` what to sum. If that is too much for its one block, sum it first."""
        p, weight_sum = t.p, self.plan.weight_sum
        t.summed = Summed.ELEMENT_WEIGHTS
        if not (p.has_labels or p.has_ignored_target):
            # Nothing is ignored, so sum each broadcast weight once and multiply by `repeats`.
            p.count, p.weight.repeat = _length_of(p.weight, p.count), 1
        elif weight_sum == "kept_elements":
            p.weight.data = 0
        elif weight_sum == "elements_of_rows":
            p.weight.data, p.count, p.classes = 0, p.count // p.classes, 1
        elif weight_sum != "element_weights":
            is_weighted = p.weight.data or p.class_weight.data
            t.summed = Summed.SAMPLE_WEIGHTS if is_weighted else Summed.KEPT_LABELS
        t.repeats = t.positions // p.count if weight_sum else 0
        blocks = self.program.blocks(divide_up(p.count, WEIGHTS_PER_THREAD * THREADS))
        if blocks > 1 and (t.summed != Summed.KEPT_LABELS or p.count > LABELS_FOR_ONE_BLOCK):
            p.partials, t.partial_count = self.program.new_partials(blocks), blocks
            self.program.launch("totals.cu", "sum_weights", t, blocks)

    def _reserve_copies(self, t: Any) -> None:
        """Reserve room for scaled weights. Those of an elementwise loss are still broadcast."""
        p, size = self.p, self.program.real_size
        is_elementwise = self.plan.row["is_elementwise"]
        t.weight_count = _length_of(p.weight, p.count) if is_elementwise and p.count else p.count
        t.scaled_weights = self.program.scratch(t.weight_count * size)
        if p.class_weight.data:
            t.scaled_class_weights = self.program.scratch((p.highest_label + 1) * size)

    def _scale_weights(self, t: Any) -> None:
        p = self.p
        if self.plan.row["is_elementwise"]:
            t.p.has_labels, t.p.weight.repeat = False, 1
        else:
            p.weight.repeat, p.weight.period = 1, 0
        items = max(t.weight_count, p.highest_label + 1 if p.class_weight.data else 0)
        blocks = self.program.blocks(divide_up(items, THREADS))
        self.program.launch("totals.cu", "scale_weights", t, blocks)
        p.weight.data, p.weight.dtype = t.scaled_weights, self.program.real
        p.class_weight.data = t.scaled_class_weights


def _length_of(operand: Any, positions: int) -> int:
    """Return the number of items in an operand that is broadcast to so many positions."""
    return operand.period or positions // operand.repeat
