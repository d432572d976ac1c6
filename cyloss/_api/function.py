"""`Function`: one loss or function of cyloss, which takes its arguments as a dict.

The public functions, the linear loss and the PyTorch and Dask modules all call through this class.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Protocol

import numpy as np

from cyloss import _cpu
from cyloss._api.signature import Arguments, Signature
from cyloss._plan.plan import OPERATIONS, Plan, plan_call
from cyloss._plan.view import View, gpu_view, working_dtype

# Whether each method gives a loss's value, its gradient and its Hessian. "" is the plain call.
METHODS = {
    "": (True, False, False),
    "grad": (False, True, False),
    "value_and_grad": (True, True, False),
    "grad_and_hess": (False, True, True),
}
FUNCTIONS: dict[str, Function] = {}  # by name; each is added as it is declared


class Outline(NamedTuple):
    """What follows from a call's shapes, dtypes and options, without reading any array."""

    class_axes: tuple[int, ...]
    whole_axes: tuple[int, ...]  # the axes that a call must see whole to give a final result
    # The shape of each array that varies with the prediction's elements or samples, once it is
    # lined up with the prediction. The two then have the same rank.
    lined_up: dict[str, tuple[int, ...]]
    labels: str | None  # the parameter that holds labels, if one does
    values_shape: tuple[int, ...]  # of a class-axis result with a value for each sample
    working_dtype: np.dtype[Any]
    divisor_inputs: tuple[str, ...]  # what `mean_divisor` reads; empty if the call sums no divisor
    mean_count: int | None  # a mean's divisor, if the shapes alone give it
    takes_blocks: bool  # whether the class axes may be cut too, by the steps of `Function`
    sums_twice: bool  # whether a block's sums then need a first round's
    only_label_counts: bool  # whether a class weight of 0 for a sample's label makes its loss 0


class Lender(Protocol):
    """Gives a call on a GPU's stream all its memory, in place of the pool of cyloss."""

    loss_dtype: Any  # which `empty` gets for a reduced loss: float64, or the working precision
    # A loss leaves its scales here. A gradient with the same arguments and a `grad_output` on the
    # GPU then reads them, and need not sum the weights again.
    call_state: View | None

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any: ...


@functools.cache
def gpu_backend() -> Any:
    import cyloss.cuda._execute as backend  # which loads PyCUDA

    return backend


class Function:
    """An operation of the table, with the Python function that declares its parameters.

    The methods take `given`, the arguments by name. Those that it lacks have their defaults.

    A class-axis operation can run in steps, through four private arguments. The last three hold
    each sample's **stored sums**, as float64 of shape `(parts, *samples, sums_width)`.

    block       `(first_class, all_classes)`, if the prediction holds only some of the classes.
                Labels and `class_weight` still refer to all of them.
    sums_out    receives one part. A call with a `block` then computes nothing else.
    sums        the parts of all blocks, in order. The call joins them, and does no summing of its
                own, so it reads the prediction only if it has a result in that shape.
    first_sums  the parts of a first round, if the outline says that a block `sums_twice`.
    """

    def __init__(self, declaration: Callable[..., Any], operation: str | None = None) -> None:
        self.declaration, self.name = declaration, declaration.__name__
        self.signature = Signature(declaration, self.name)
        self.prediction = self.signature.required[0]
        self.differentiable = [self.prediction]  # what a gradient is taken with respect to
        self.operation = operation or self.name
        row = OPERATIONS[self.operation]
        self.is_loss, self.is_elementwise = row["is_loss"], row["is_elementwise"]
        self.is_summary = row["is_summary"]  # not a loss, but with a result for each sample
        self.sums_width = row["sums_width"]
        self.methods = ["", "grad", "value_and_grad"] if self.is_loss else [""]
        self.methods += ["grad_and_hess"] if row["has_hessian"] else []

    def run(self, given: Arguments, method: str = "", lender: Lender | None = None) -> Any:
        """Computes the results, on the device that the arguments choose."""
        divisor = None
        if "normalizer" in given or "fg_num" in given:
            given, divisor = self.with_divisor_on_host(given)
        plan = plan_call(self.operation, self.signature.defaults, given)
        value, gradient, hessian = METHODS[method]
        if plan.on_gpu:
            return gpu_backend().execute(plan, value, gradient, hessian, divisor, lender)
        return _cpu._execute(plan, value, gradient, hessian)

    def outline(self, given: Arguments) -> Outline:
        """Checks a call and outlines it, without reading its arrays: they may be placeholders."""
        return _outline_of(plan_call(self.operation, self.signature.defaults, given))

    def mean_divisor(self, given: Arguments, lender: Lender | None = None) -> Any:
        """Sums the weights that a mean divides by, and checks them and any labels on the way.

        Only the outline's `divisor_inputs` are read. The sum can be passed as `normalizer`. On the
        CPU it is a float, or a `WideNormalizer` if it lies beyond a float's range. A call on a
        stream needs a lender, and gives a 0-d float64 array, which is then NaN.
        """
        plan = plan_call(self.operation, self.signature.defaults, given)
        plan.only_sum_divisor()
        if lender is None:
            return _cpu._mean_divisor(plan)
        divisor = lender.empty((), np.dtype(np.float64))
        gpu_backend().execute(plan, False, False, False, divisor, lender)
        return divisor.array

    @staticmethod
    def with_divisor_on_host(given: Arguments) -> tuple[Arguments, View | None]:
        """Replaces a `normalizer` or `fg_num` that lies on a GPU, since the planner needs a number.

        A call on a stream must not wait for it. That is planned with 1, and the view is returned.
        """
        left_on_gpu = None
        for name in "normalizer", "fg_num":
            source = given.get(name)
            view = None if source is None or type(source) is float else gpu_view(name, source)
            if view is None or set(view.shape) - {1}:  # the planner refuses several elements
                continue
            if given.get("stream") is None:
                given = {**given, name: gpu_backend().download(view)}
            else:
                given, left_on_gpu = {**given, name: 1}, view
        return given, left_on_gpu


def _outline_of(plan: Plan) -> Outline:
    settings, target = plan.settings, str(plan.target_parameter)
    class_axes = plan.class_axes or ((plan.axis,) if plan.axis >= 0 else ())
    upstreams = plan.grad_output, plan.second_grad_output
    lined_up = {
        target if view.name == "labels" else view.name: view.shape
        for view in (plan.target, plan.weight, plan.pos_weight, *upstreams)
        if view and view.own_shape and view.name != "alpha"
    }
    may_ignore = settings["has_labels"] or settings["has_ignored_target"]
    weights = "sample_weight", "class_weight"
    return Outline(
        class_axes=class_axes,
        whole_axes=(plan.prediction.ndim - 1,) if settings["has_class_alphas"] else class_axes,
        lined_up=lined_up,
        labels=target if settings["has_labels"] else None,
        values_shape=plan.values_shape,
        working_dtype=working_dtype([plan.prediction.dtype]),
        divisor_inputs=((target, *weights) if may_ignore else weights) if plan.weight_sum else (),
        mean_count=plan.mean_count,
        takes_blocks=plan.takes_blocks,
        sums_twice=plan.sums_twice,
        only_label_counts=plan.only_label_counts,
    )


def placeholder(shape: tuple[int, ...], dtype: Any, value: float = 1) -> np.ndarray:
    """An array that holds one value throughout, and so takes no memory."""
    return np.ndarray(shape, dtype, np.array(value, dtype).tobytes(), strides=(0,) * len(shape))
