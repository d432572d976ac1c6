"""Runs a plan on a GPU."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from cyloss import _cpu
from cyloss.cuda import _arguments
from cyloss.cuda._arguments import Dtype
from cyloss.cuda._device import Device, device_for, pycuda
from cyloss.cuda._launches import FAMILIES, BadInput, Launches
from cyloss.cuda._staging import Conversion, Staging

if TYPE_CHECKING:
    from cyloss._plan import Plan
    from cyloss._view import View


@contextlib.contextmanager
def _exclusive(device: Device) -> Iterator[None]:
    """Orders a call after whatever produced its arrays, and before whatever reads its results.

    PyTorch and PyCUDA do not say which stream an array was made on, so this waits for them all.
    """
    with device.active():
        try:
            pycuda.Context.synchronize()
            yield
            pycuda.Context.synchronize()
        except pycuda.Error as error:
            raise RuntimeError(f"CUDA failed on cuda:{device.index}: {error}") from error


def download(view: View) -> Any:
    device = device_for([view], None)
    with _exclusive(device):
        return Staging(device, Dtype.FLOAT32, range(view.ndim)).download(view)


def execute(plan: Plan) -> Any:
    checked = (plan.prediction, plan.target, plan.weight, plan.class_weight)
    views = [view for view in (*checked, plan.grad_output, *plan.out_views()) if view is not None]
    device = device_for(views, plan.device_index)

    def empty_on_device(shape: tuple[int, ...], dtype: Any) -> Any:
        from pycuda.gpuarray import GPUArray

        return GPUArray(shape, dtype, allocator=device.pool.allocate)

    with _exclusive(device):
        plan.bind_outputs(empty_on_device if plan.prediction.on_device else np.empty)
        staging = Staging(device, min(plan.prediction.code, Dtype.FLOAT64), plan.axis_order)
        try:
            loss = _run(plan, staging)
        except BadInput:
            raise _cpu._bad_input_error(plan, _on_host(staging, *checked)) from None
    return plan.deliver(loss)


def _on_host(staging: Staging, *views: View | None) -> tuple[View | None, ...]:
    return tuple(view and view.moved_to_host(staging.download(view)) for view in views)


def _run(plan: Plan, staging: Staging) -> float:
    argument = _arguments.class_problem_type(staging.real == Dtype.FLOAT64)()
    p, launches = argument.p, Launches(staging, plan.name, argument)
    class_unit, class_range = 1.0, (1.0, 0.0)
    if plan.class_weight is not None and not launches.elementwise:
        p.class_weight, class_unit, class_range = _class_weights(plan, plan.class_weight, staging)
    _set_sizes(p, plan, staging.ordered(plan.prediction.shape), launches.elementwise)
    if p.count == 0:
        return 0.0
    _set_options(p, plan)
    p.k.z_loss *= class_unit
    _set_inputs(p, plan, staging, launches.elementwise)
    weight_sum = 0.0
    if plan.divides_by_weights:
        weight_sum = launches.weight_sum(plan.options["weight_counts"])
    if plan.needs_rescaling(weight_sum, *class_range):
        labels = plan.target if p.has_labels else None
        inputs = _on_host(staging, labels, plan.weight, plan.class_weight)
        _cpu._rescale_weights(plan, inputs)
        return _run(plan, staging)
    divisor = _set_scales(p, plan, weight_sum, class_unit)
    outputs = {"values": plan.values, "result": plan.result, "hessian": plan.hessian}
    written = {name: staging.output(view) for name, view in outputs.items() if view is not None}
    if plan.name in FAMILIES and any(output.address == p.x for output in written.values()):
        launches.run()  # with no outputs: a call that raises must leave its prediction as it was
    for name, output in written.items():
        setattr(p, name, output.address)
    total = launches.run()
    for name, view in outputs.items():
        if view is not None:
            staging.deliver(written[name], view)
            if view.displaced is not None and view.on_device:
                staging.deliver(written[name], view.displaced)
    return total / divisor if divisor else 0.0


def _class_weights(
    plan: Plan, view: View, staging: Staging
) -> tuple[Any, float, tuple[float, float]]:
    """They are few, so the host checks and scales them. Also gives their unit and their range."""
    weights = staging.download(view).ravel()
    with np.errstate(all="ignore"):
        rounded = weights.astype(f"f{staging.real_size}")
        if not (np.all(weights >= 0) and np.all(np.isfinite(rounded))):
            raise BadInput
        smallest, largest = float(weights[weights > 0].min(initial=1)), rounded.max(initial=0)
        unit = plan.class_unit(largest)
        address = staging.upload(rounded * rounded.dtype.type(unit))
    return _arguments.Operand(address, staging.real, 1, 0), unit, (smallest, largest)


def _set_sizes(p: Any, plan: Plan, shape: list[int], elementwise: bool) -> None:
    p.count, p.classes, p.inner = math.prod(shape), 1, 1
    if plan.axis >= 0:
        place = plan.axis_order.index(plan.axis)
        p.classes, p.inner = shape[place], math.prod(shape[place + 1 :])
        if not elementwise:
            p.count = math.prod(shape[:place]) * p.inner
    p.highest_label = p.classes - (not elementwise)


def _set_options(p: Any, plan: Plan) -> None:
    options, k = plan.options, p.k
    for name in ("has_labels", "has_ignore_index", "ignore_index", "first_label"):
        setattr(p, name, options[name])
    alpha, smoothing = options["alpha"], options["label_smoothing"]
    k.unit, k.floor, k.z_loss = 1, options["floor"], options["z_loss"]
    # By this gamma any power below 1 is 0, and its square is still in range.
    k.gamma = min(options["gamma"], 1e30 if plan.prediction.code > Dtype.FLOAT32 else 1e15)
    k.temperature, k.softcap = options["temperature"], options["softcap"]
    k.coldness = k.wide_coldness = 1 / k.temperature
    k.inverse_softcap = k.softcap and 1 / k.softcap
    k.positive_alpha, k.negative_alpha = (1, 1) if alpha < 0 else (alpha, 1 - alpha)
    k.target_share, k.uniform_share = 1 - smoothing, smoothing / max(p.classes, 1)
    k.label_share = k.target_share if p.has_labels else 0


def _set_inputs(p: Any, plan: Plan, staging: Staging, elementwise: bool) -> None:
    elements = staging.ordered(plan.prediction.shape)
    samples = [1 if axis == plan.axis else n for axis, n in zip(plan.axis_order, elements)]
    positions = elements if elementwise else samples
    prediction = staging.strided(plan.prediction)
    p.x = staging.packed(prediction, elements, [staging.code], Conversion.TO_ANY_NUMBER).address
    if p.has_labels:
        staging.not_a_label = -2 if p.ignore_index == -1 else -1
        p.target = staging.operand(plan.target, samples, Conversion.TO_LABEL)
    elif elementwise:
        p.target = staging.operand(plan.target, elements, Conversion.TO_UNIT_INTERVAL)
    else:
        valid = Conversion.TO_NONNEGATIVE if plan.name in FAMILIES else Conversion.TO_ANY_NUMBER
        p.target = staging.operand(plan.target, elements, valid, whole=True)
    p.weight = staging.operand(plan.weight, positions, Conversion.TO_NONNEGATIVE)
    p.grad_output = staging.operand(plan.grad_output, positions, Conversion.TO_ANY_NUMBER)
    if elementwise:
        p.class_weight = staging.operand(plan.class_weight, positions, Conversion.TO_NONNEGATIVE)


def _set_scales(p: Any, plan: Plan, weight_sum: float, class_unit: float) -> float:
    """Returns the divisor, times the units."""
    scales = plan.scales(p.count, weight_sum, class_unit)
    p.k.unit, p.k.value_scale, p.k.gradient_scale = (
        scales["unit"],
        scales["value"],
        scales["gradient"],
    )
    return scales["divisor"]
