"""Runs a plan on a GPU: finds its device and its program, allocates, and launches.

A `stream` here is a handle, or 0 for a call that waits.
"""
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from cyloss._core.problem cimport OPERANDS
from cyloss._plan.plan cimport Plan
from cyloss._plan.to_problem cimport holds_classes
from cyloss._plan.view cimport MAX_DIMS, View, view_of_output
from cyloss.cuda._context cimport (
    LEGACY_STREAM, Context, current_context, current_device, is_capturing, launch, locate,
)
from cyloss.cuda._options cimport CallNumbers, Choices, number_slots, split_options

from functools import partial
from types import SimpleNamespace

import numpy as np

from cyloss.cuda import _transfers
from cyloss.cuda._device import device_of
from cyloss.cuda._driver import call, forks, pycuda_driver
from cyloss.cuda._launches import Arrays, Recorder
from cyloss.cuda._program import Program, placeholder_address
from cyloss.cuda._results import Result, prototype
from cyloss.cuda._tiling import PACK_BYTES, THREADS, divide_up

cdef enum:
    ARRAYS = OPERANDS + 3  # how many fields `Arrays` has
    ARGUMENT_WORDS = 512  # of 8 bytes: the most that CUDA allows a kernel
    KEPT_PROGRAMS = 256
    KEPT_SCRATCH = 65536  # the most bytes that a lender keeps for the sake of a `CallState`

# A place in a kernel's argument that each call fills in, as `Launch` in _program.py lists them.
ctypedef struct Blank:
    int offset, slot, real_bytes

cdef dict NUMBER_SLOTS = number_slots()
cdef object float64 = np.dtype(np.float64), uint8 = np.dtype(np.uint8)


cdef inline bint is_current(device) except -1:
    return current_context() == (<Context>device.context).handle


cdef (int, size_t) place_of(View view, int index) except *:
    """Returns an array's GPU and context, or 0 for the primary. `index` is that GPU, or -1."""
    # The query may fail while a graph is captured. So where the GPU is known, it is made only if
    # the caller has a context of its own on that GPU.
    if index < 0 or (current_device() == index and not is_current(device_of(index))):
        return locate(view.name, view.data)
    return index, 0


cdef object common_device(tuple views, index, bint trusts_index):
    """Returns the `Device` that holds all the views on a GPU, or None if there are none."""
    cdef View view, first = None
    cdef (int, size_t) place, first_place = (-1, 0)
    device = None
    for view in views:
        if view is None or not view.on_device or view.gpu < 0 and view.size() == 0:
            continue
        if first is not None and 0 <= view.gpu == first.gpu and not first_place[1]:
            continue  # both have named the same GPU, whose primary context serves
        place = place_of(view, index if trusts_index and view.gpu < 0 else view.gpu)
        if first is None:
            first, first_place, device = view, place, device_of(place[0], place[1], view.name)
            if index is not None and index != place[0]:
                raise ValueError(f"device is 'cuda:{index}', but {view.name} is on cuda:{place[0]}")
        elif place[0] != first_place[0] or place[1] != first_place[1]:
            if device_of(place[0], place[1], view.name) is not device:
                raise ValueError(
                    f"{view.name} is on cuda:{place[0]} and {first.name} on cuda:{device.index}; "
                    "expected both on one GPU, in one context"
                )
    return device


def download(View view):
    """Copies a device array to the host, once all the work in its context has finished."""
    pycuda_driver()  # raises in a forked child
    with common_device((view,), None, False).context:
        call("cuCtxSynchronize")
        return _transfers.downloaded(view)


def scale(View source, View target, View factor, size_t stream, /):
    """Enqueues `target = factor * source`, for two dense tensors with their axes in one order.

    `source` has the dtype of `target`, or its working precision. `factor` is a float64.
    """
    cdef uint64_t[3] addresses = [<size_t>source.data, <size_t>target.data, <size_t>factor.data]
    device, count, stream = device_of(target.gpu), target.size(), stream or LEGACY_STREAM
    with device.context:
        program = Program(device, target.code, 3, NUMBER_SLOTS, not is_capturing(stream))
        first, *others = map(placeholder_address, range(3))
        operand = program.structs.Operand(first, dtype=source.code)
        blocks = program.blocks(divide_up(count * target.dtype.itemsize, THREADS * PACK_BYTES))
        argument = program.structs.Scaling(operand, *others, count)
        program.launch("scaling.cu", "scale", argument, blocks)
        fill_and_launch(program.launches[0], addresses, NULL, stream)


def execute(Plan plan not None, bint value, bint gradient, bint hessian, View divisor, lender, /):
    """Runs a plan and returns its results. The flags choose which results of a loss to compute.

    `divisor` is a `normalizer` or `fg_num` on the GPU, which replaces the plan's. `lender` is
    None, or a `Lender` of _api/function.py.
    """
    if forks:
        pycuda_driver()  # which raises
    plan.request(value, gradient, hessian)
    index, views = plan.device_index, plan.operands() + (divisor,) + plan.out_views()
    device = common_device(views, index, index is not None and plan.stream is not None)
    if device is None:
        device = device_of(max(current_device(), 0) if index is None else index)
    if is_current(device):
        return run_in_context(plan, device, divisor, lender)
    with device.context:
        return run_in_context(plan, device, divisor, lender)


def new_result(pool, stream, shape, dtype, /):
    """Like `np.empty`, for a `GPUArray` in the pool's memory."""
    like = prototype(pool, shape, dtype)
    result = object.__new__(Result)
    result.__dict__ = like.__dict__.copy()
    if like.nbytes:
        result.gpudata = pool(like.nbytes, stream)
    return result


cdef object run_in_context(Plan plan, device, View divisor, lender):
    """Does the rest of `execute`, in the device's context."""
    stream = 0 if plan.stream is None else plan.stream_handle or LEGACY_STREAM
    cdef View loss = None, call_state = None
    if lender is not None:
        empty, call_state = lender.empty, lender.call_state
        if call_state is not None and is_capturing(stream):
            call_state = None  # a replay may come after its memory has been freed
    else:
        empty = partial(new_result, device.pool, stream) if plan.prediction.on_device else np.empty
    plan.bind_outputs(empty)
    if stream and plan.returns_a_number():
        loss = view_of_output("loss", empty((), float64 if lender is None else lender.loss_dtype))
    arrays = plan.operands() + (loss, divisor, call_state)  # the fields of `Arrays`
    if not stream:
        return plan.deliver(run_and_wait(plan, arrays, device))
    launch_program(plan, arrays, device, stream, lender)
    results = plan.deliver(None if loss is None else loss.owner)
    # A library that imports a result must wait for its stream. An `out` may be an earlier result.
    for result in <tuple>results if isinstance(results, tuple) else (results,):
        if isinstance(result, Result):
            (result if result.base is None else result._whole)._written_on = stream, plan.stream
    return results


cdef object run_and_wait(Plan plan, tuple given, device):
    """Runs a call that has no stream, and returns its reduced loss. Bad input raises an error."""
    cdef View view
    # PyTorch and PyCUDA do not say which stream made an array, so this waits for them all.
    call("cuCtxSynchronize")
    moved = given
    if not all([view is None or view.on_device for view in given]):
        moved = tuple(_transfers.on_device(Arrays._make(given), plan.axis_order, device.pool))
    program, scratch = launch_program(plan, moved, device, 0, None)
    loss, is_bad = program.outcome(scratch)
    if is_bad:
        raise plan.bad_input_error(tuple([
            view and view.moved_to_host(_transfers.downloaded(view)) for view in plan.checked_inputs
        ]))
    if not plan.prediction.on_device:
        _transfers.download_outputs(Arrays._make(moved), Arrays._make(given), plan.axis_order)
    return loss


cdef bytes key_of(Plan plan, tuple arrays, Choices* choices):
    """Returns bytes that are equal for two calls only if they can share a program."""
    cdef Py_ssize_t[(ARRAYS + 2) * (MAX_DIMS + 1)] words
    cdef int axis, count = 2
    cdef View view
    words[0], words[1] = plan.prediction.ndim, plan.axis
    for axis in range(plan.prediction.ndim):
        words[count] = 2 * plan.order[axis] + holds_classes(plan, axis)
        words[count + 1] = plan.prediction.lengths[axis]
        count += 2
    for view in arrays:
        words[count] = -1
        if view is not None:
            words[count] = view.ndim << 16 | view.is_indirect << 8 | view.code
            memcpy(&words[count + 1], view.steps, view.ndim * sizeof(Py_ssize_t))
            count += view.ndim
        count += 1
    return (<char*>choices)[:sizeof(Choices)] + (<char*>words)[:count * sizeof(Py_ssize_t)]


cdef tuple launch_program(Plan plan, tuple arrays, device, size_t stream, lender):
    """Launches a call's kernels. Returns its program, and the scratch memory that it uses."""
    cdef uint64_t[ARRAYS + 1] addresses  # the last is the scratch memory's
    cdef uint64_t all_bits = 0
    cdef CallNumbers numbers
    cdef Choices choices
    cdef View view
    cdef int i
    split_options(plan, &numbers, &choices)
    for i, view in enumerate(arrays):
        addresses[i] = 0 if view is None else <size_t>view.data
        all_bits |= addresses[i]
    choices.is_aligned = all_bits % <int>PACK_BYTES == 0
    for view in plan.values, plan.result, plan.hessian:
        choices.in_place |= view is not None and <size_t>view.data == addresses[0]
    view = arrays[ARRAYS - 2]  # the divisor
    choices.is_fg_num = view is not None and view.name == "fg_num"

    cdef dict programs = device.programs
    key = key_of(plan, arrays, &choices)
    program = programs.get(key)
    if program is None:
        may_load = not (stream and is_capturing(stream))
        if may_load and stream and plan.device_index is not None:  # `execute` trusted that index
            common_device(arrays, plan.device_index, False)  # raises if it is wrong
        if len(programs) >= KEPT_PROGRAMS:
            programs.clear()
        program = Program(device, plan.prediction.code, ARRAYS, NUMBER_SLOTS, may_load)
        Recorder(plan, SimpleNamespace(**<object>choices), Arrays._make(arrays), program).record()
        programs[key] = program

    size, scratch = program.scratch_bytes, None
    if size and lender is None:
        scratch = device.pool.take(size, stream, True)
        addresses[ARRAYS] = scratch.address
    elif size:
        scratch = view = view_of_output("scratch", lender.empty((size,), uint8))
        addresses[ARRAYS] = <size_t>view.data
        if program.has_call_state and size <= KEPT_SCRATCH:
            lender.call_state = scratch
    for each in <list>program.launches:
        fill_and_launch(each, addresses, <double*>&numbers, stream or LEGACY_STREAM)
    return program, scratch


cdef fill_and_launch(recorded, const uint64_t* addresses, const double* numbers, size_t stream):
    cdef uint64_t[ARGUMENT_WORDS] words
    cdef char* argument = <char*>words
    cdef bytes template, listed
    cdef Blank blank
    kernel, blocks, shared_bytes, template, listed = recorded
    memcpy(argument, <const char*>template, len(template))
    for blank in (<const Blank*><const char*>listed)[:len(listed) // sizeof(Blank)]:
        if blank.real_bytes == 0:
            words[blank.offset // 8] += addresses[blank.slot]
        elif blank.real_bytes == 4:
            (<float*>(argument + blank.offset))[0] = <float>numbers[blank.slot]
        else:
            (<double*>(argument + blank.offset))[0] = numbers[blank.slot]
    launch(kernel, blocks, shared_bytes, stream, argument, len(template))
