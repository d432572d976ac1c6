"""Records the launches of kernels/totals.cu: a loss's divisor and scales, and then its sum."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

from cyloss.cuda._arguments import Dtype
from cyloss.cuda._tiling import THREADS, divide_up

if TYPE_CHECKING:
    from cyloss._plan.plan import Plan
    from cyloss.cuda._options import Choices
    from cyloss.cuda._program import ProgramBuilder

WEIGHTS_PER_THREAD = 16
EXACT_DTYPES = Dtype.FLOAT64, Dtype.INT64, Dtype.INT32  # these kernels read them unrounded


class Totals:
    """Records the launches around the loss whose `Problem` is `p`, and points `p` at their results.

    The `CallState` must be the program's first block of scratch memory, so make this object first.
    """

    def __init__(self, plan: Plan, choices: Choices, builder: ProgramBuilder, p: Any) -> None:
        self.plan, self.choices, self.builder, self.p = plan, choices, builder, p
        self.state = builder.scratch(ctypes.sizeof(builder.structs.CallState))
        # The kernels of totals.cu read the caller's weights. The loss's kernels need a scaled copy
        # if there are class weights, or if sample weights can cancel in the divisor and are either
        # float64 or divided by a normalizer.
        is_wide = plan.weight and plan.weight.code in (Dtype.FLOAT64, Dtype.LONGDOUBLE)
        self.copies_weights = bool(
            plan.class_weight or choices.weights_cancel and (is_wide or not choices.weight_sum)
        )

    def _argument(self, **fields: Any) -> Any:
        return self.builder.structs.Totals(
            self.p,
            self.state,
            is_weighted=any((self.plan.weight, self.plan.class_weight, self.plan.pos_weight)),
            only_label_counts=self.choices.only_label_counts,
            weights_cancel=self.choices.weights_cancel,
            **fields,
        )

    def _launch(self, kernel: str, argument: Any, blocks: int = 1) -> None:
        self.builder.launch("totals.cu", kernel, argument, blocks)

    def set_scales(self, normalizer: Any, is_fg_num: bool, validates: bool) -> None:
        """Launch the kernels that derive the scales, unless the host already knows them.

        `normalizer` is an `Operand`. If `validates`, weights and class labels are checked first.
        """
        p, t = self.p, self._argument(normalizer=normalizer, is_fg_num=is_fg_num)
        if self.copies_weights:
            self._reserve_copies(t)
        has_work = self.choices.weight_sum or (validates and (p.has_labels or p.weight.data))
        if p.count and has_work:
            self._sum_weights(t)
        elif not (t.is_weighted or normalizer.data):
            return
        if not self.choices.weight_sum:
            t.repeats = 0
        self._launch("set_scales", t)
        p.state = self.state
        if self.copies_weights and p.count:
            self._scale_weights(t)

    def _sum_weights(self, t: Any) -> None:
        """Launch the kernel that sums and validates the weights, and give `t` its partial sums."""
        own, kernel = type(t).from_buffer_copy(t), "sum_sample_weights"
        p = own.p
        if not (p.has_labels or p.has_ignored_target):
            # Nothing is ignored, so sum each broadcast weight once and multiply by `repeats`.
            p.count, p.weight.repeat = _length_of(p.weight, p.count), 1
            kernel = "sum_element_weights"
        elif self.choices.weight_sum == "element_weights":
            kernel = "sum_element_weights"
        elif self.choices.weight_sum == "kept_elements":
            kernel, p.weight.data = "sum_element_weights", 0
        elif self.choices.weight_sum == "elements_of_rows":
            kernel, p.weight.data = "sum_element_weights", 0
            p.count, p.classes = p.count // p.classes, 1
        elif not (p.weight.data or p.class_weight.data):
            kernel = "count_labels"
        blocks = self.builder.new_partials(p, divide_up(p.count, WEIGHTS_PER_THREAD * THREADS))
        self._launch(kernel, own, blocks)
        t.p.partials, t.partial_count, t.repeats = p.partials, blocks, t.p.count // p.count

    def _reserve_copies(self, t: Any) -> None:
        """Reserve room for scaled weights. Those of an elementwise loss are still broadcast."""
        p, size = self.p, self.builder.real_size
        is_elementwise = self.plan.row["is_elementwise"]
        t.weight_count = _length_of(p.weight, p.count) if is_elementwise and p.count else p.count
        t.scaled_weights = self.builder.scratch(t.weight_count * size)
        if p.class_weight.data:
            t.scaled_class_weights = self.builder.scratch(p.classes * size)

    def _scale_weights(self, t: Any) -> None:
        p = self.p
        if self.plan.row["is_elementwise"]:
            t.p.has_labels, t.p.weight.repeat = False, 1
        else:
            p.weight.repeat, p.weight.period = 1, 0
        items = max(t.weight_count, p.classes if p.class_weight.data else 0)
        self._launch("scale_weights", t, self.builder.blocks(divide_up(items, THREADS)))
        p.weight.data, p.weight.dtype = t.scaled_weights, self.builder.real
        p.class_weight.data = t.scaled_class_weights

    def conclude(self, partial_count: int, loss: int) -> None:
        """Launch the kernel that adds the partial sums, and stores the loss in the `CallState`.

        It also stores the loss at the address `loss`, unless that is 0.
        """
        self._launch("conclude", self._argument(loss=loss, partial_count=partial_count))
        self.p.state = self.state


def _length_of(operand: Any, positions: int) -> int:
    """Return the number of items in an operand that is broadcast to so many positions."""
    return operand.period or positions // operand.repeat
