"""Runs a plan on a GPU: finds the device, moves host arrays, launches kernels and raises errors."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from cyloss._plan.view import View, view_of_input
from cyloss.cuda import _transfers
from cyloss.cuda._arguments import Dtype, Status, structs
from cyloss.cuda._context import pycuda
from cyloss.cuda._device import Device, device_for
from cyloss.cuda._launches import OUTPUTS, Arrays, program_for
from cyloss.cuda._options import options_of
from cyloss.cuda._results import mark_written_on, result_factory
from cyloss.cuda._streams import LendingStream, Stream, stream_of
from cyloss.cuda._tiling import PACK_BYTES

if TYPE_CHECKING:
    from cyloss._plan.plan import Plan

KEPT_PROGRAMS = 256
_STATE_DTYPES = [np.dtype(structs(in_double).CallState) for in_double in (False, True)]
_outputs_of = operator.attrgetter(*OUTPUTS)


def download(view: View) -> Any:
    """Copy a device array to the host, once all the work in its context has finished."""
    with device_for([view], None).context:
        pycuda.Context.synchronize()
        return _transfers.downloaded(view)


def execute(plan: Plan, value: bool, gradient: bool, hessian: bool, divisor: View | None) -> Any:
    """Run a plan and return its results. The flags choose which results of a loss to compute.

    `divisor` is a `normalizer` or `fg_num` on the GPU, which replaces the plan's.
    """
    plan.request(value, gradient, hessian)
    views = *_inputs_of(plan), divisor, *plan.out_views()
    device = device_for([view for view in views if view], plan.device_index)
    with device.context:
        stream = None if plan.stream is None else stream_of(plan.stream_handle, plan.stream)
        empty = result_factory(device.pool, stream) if plan.prediction.on_device else np.empty
        if isinstance(plan.stream, LendingStream):
            empty = plan.stream.empty
        plan.bind_outputs(empty)
        if stream is None:
            # PyTorch and PyCUDA do not say which stream made an array, so this waits for them all.
            pycuda.Context.synchronize()
            return plan.deliver(_run_and_wait(plan, device))
        loss = empty((), np.float64) if plan.returns_a_number else None
        arrays = _arrays_of(plan, None if loss is None else view_of_input("loss", loss))
        arrays = arrays._replace(**{divisor.name: divisor}) if divisor else arrays
        device.pool.give_back(_launch(plan, arrays, device, stream))
        return mark_written_on(plan.deliver(loss), stream)


def _inputs_of(plan: Plan) -> tuple[View | None, ...]:
    return *plan.checked_inputs, plan.grad_output, plan.second_grad_output


def _arrays_of(plan: Plan, loss: View | None) -> Arrays:
    """Collect a call's views. `loss` receives the reduced loss of a call on a stream."""
    outputs = _outputs_of(plan)
    displaced = [view.displaced if view and view.on_device else None for view in outputs[:3]]
    return Arrays._make((*_inputs_of(plan), *outputs, *displaced, loss, None, None))


def _launch(plan: Plan, arrays: Arrays, device: Device, stream: Stream | None) -> list[Any]:
    """Launch the call's kernels, building their program unless one is cached for this layout.

    Returns the scratch blocks, which the caller must give back to the pool. The first block holds
    the `CallState`. The list is empty if a `LendingStream` provided the memory.
    """
    addresses = [view.address if view else 0 for view in arrays]
    choices, options_key, numbers = options_of(plan)
    # A program depends on the arrays' alignment, and on which of them alias the prediction.
    key = (
        options_key,
        stream is None,
        functools.reduce(operator.or_, addresses) % PACK_BYTES == 0,
        addresses.count(addresses[0]) > 1 and tuple(at == addresses[0] for at in addresses),
        *[view and (view.code, view.strides) for view in arrays],
    )
    program = device.programs.get(key)
    if program is None:
        if len(device.programs) >= KEPT_PROGRAMS:
            device.programs.clear()
        is_capturing = bool(stream and stream.is_capturing)
        program = device.programs[key] = program_for(plan, choices, arrays, device, is_capturing)
    if stream and isinstance(stream.owner, LendingStream):
        lent = [stream.owner.empty((size,), np.uint8) for size in program.scratch_sizes]
        addresses += [view_of_input("scratch", each).address for each in lent]
        program.run(addresses, numbers, stream.handle)
        return []
    scratch = device.pool.take_scratch(program.scratch_sizes, stream)
    addresses += [block.address for block in scratch]
    try:
        program.run(addresses, numbers, stream and stream.handle)
    except BaseException:
        device.pool.give_back(scratch)
        raise
    return scratch


def _run_and_wait(plan: Plan, device: Device) -> float:
    """Run a call that has no stream, and return its reduced loss. Bad input raises an error."""
    given = arrays = _arrays_of(plan, None)
    outputs = _outputs_of(plan)
    if not all(view.on_device for view in given if view):
        arrays = Arrays._make(_on_device(view, view in outputs, plan, device) for view in given)
    state = np.empty(1, _STATE_DTYPES[plan.prediction.code >= Dtype.FLOAT64])
    scratch = _launch(plan, arrays, device, None)
    try:
        pycuda.memcpy_dtoh(state, scratch[0].address)
    finally:
        device.pool.give_back(scratch)
    _, loss, status, *_ = state.item()
    if status == Status.BAD_INPUT:
        raise plan.bad_input_error(_on_host(*plan.checked_inputs))
    if not plan.prediction.on_device:
        for on_device, view in zip(_outputs_of(arrays), outputs):
            if view:
                _transfers.download_output(on_device, view, plan.axis_order)
    return float(loss)


def _on_device(view: View | None, is_output: bool, plan: Plan, device: Device) -> View | None:
    if view is None or view.on_device:
        return view
    move = _transfers.allocate_output if is_output else _transfers.uploaded
    return move(view, plan.axis_order, device.pool)


def _on_host(*views: View | None) -> tuple[View | None, ...]:
    return tuple(view and view.moved_to_host(_transfers.downloaded(view)) for view in views)
