"""Runs a plan on a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from cyloss.cuda._arguments import Conversion, Dtype, fill
from cyloss.cuda._context import pycuda
from cyloss.cuda._device import Device, device_for
from cyloss.cuda._launches import BadInput, Launches
from cyloss.cuda._staging import Staging

if TYPE_CHECKING:
    from cyloss._plan import Plan
    from cyloss._view import View


@contextlib.contextmanager
def _exclusive(device: Device) -> Iterator[None]:
    """Orders a call after whatever produced its arrays, and before whatever reads its results.

    PyTorch and PyCUDA do not say which stream an array was made on, so this waits for them all.
    """
    with device.context.active():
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


def execute(plan: Plan, value: bool = False, gradient: bool = False, hessian: bool = False) -> Any:
    """The flags are for a loss."""
    plan.request(value, gradient, hessian)
    checked = plan.checked_inputs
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
            raise plan.bad_input_error(_on_host(staging, *checked)) from None
    return plan.deliver(loss)


def _on_host(staging: Staging, *views: View | None) -> tuple[View | None, ...]:
    return tuple(view and view.moved_to_host(staging.download(view)) for view in views)


def _run(plan: Plan, staging: Staging) -> float:
    launches = Launches(staging, plan)
    p, class_unit, class_range = launches.argument.p, 1.0, (1.0, 0.0)
    if plan.class_weight is not None:
        p.class_weight, class_unit, class_range = _class_weights(plan, plan.class_weight, staging)
    p.count, p.classes, p.inner, p.highest_label = plan.sizes
    if p.count == 0:
        return 0.0
    _set_inputs(p, plan, staging)
    p.k.unit = 1  # the weights' sum decides it
    weight_sum = launches.weight_sum() if plan.weight_sum else 0.0
    if plan.needs_rescaling(weight_sum, *class_range):
        labels = plan.target if p.has_labels else None
        inputs = _on_host(staging, labels, plan.weight, plan.class_weight)
        plan.rescale_weights((plan.prediction, *inputs))  # of which only the dtype is read
        return _run(plan, staging)
    scales = plan.scales(weight_sum, class_unit)
    fill(p.k, {**plan.constants(class_unit), **scales})
    outputs = {"values": plan.values, "result": plan.result, "hessian": plan.hessian}
    written = {name: staging.output(view) for name, view in outputs.items() if view is not None}
    if plan.row["is_loss"] and any(output.address == p.x for output in written.values()):
        launches.run()  # with no outputs: a call that raises must leave its prediction as it was
    for name, output in written.items():
        setattr(p, name, output.address)
    total = launches.run()
    for name, view in outputs.items():
        if view is not None:
            staging.deliver(written[name], view)
            if view.displaced is not None and view.on_device:
                staging.deliver(written[name], view.displaced)
    return total / scales["divisor"] if scales["divisor"] else 0.0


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
    return staging.structs.Operand(address, staging.real, 1, 0), unit, (smallest, largest)


def _set_inputs(p: Any, plan: Plan, staging: Staging) -> None:
    elementwise, is_loss = plan.row["is_elementwise"], plan.row["is_loss"]
    settings = plan.settings
    for name in ("has_labels", "has_ignore_index", "ignore_index", "first_label"):
        setattr(p, name, settings[name])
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
        valid = Conversion.TO_NONNEGATIVE if is_loss else Conversion.TO_ANY_NUMBER
        p.target = staging.operand(plan.target, elements, valid, whole=True)
    p.weight = staging.operand(plan.weight, positions, Conversion.TO_NONNEGATIVE)
    p.grad_output = staging.operand(plan.grad_output, positions, Conversion.TO_ANY_NUMBER)
    p.pos_weight = staging.operand(plan.pos_weight, positions, Conversion.TO_NONNEGATIVE)
