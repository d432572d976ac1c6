"""The compiled steps of an eager call: its checks, its saved tensors, and running it on tensors.

Between PyTorch's own calls, little stays in the processor's caches, so for a small loss each step
counts. benchmarks/cuda/host_time.py times them.
"""
cimport cython
from cpython.object cimport PyObject_TypeCheck, PyTypeObject

import numpy as np
import torch
from torch.autograd import forward_ad

from cyloss._api.signature import ARRAY_PARAMETERS
from cyloss._host.large_results import begin_large_call
from cyloss._plan.view import read_tensor
from cyloss.torch._tensors import (
    empty_like, for_gpu, require_cpu_or_cuda, torch_dtype, with_memory_from, working_dtype,
)

cdef enum:
    SMALL_BYTES = 1 << 16
    HUGE_PAGE_BYTES = 1 << 22  # from this size on, NumPy asks for huge pages

# For smaller logits, keeping their sums would take longer than it saves.
LEAST_BYTES_WITH_SUMS = 1 << 18

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter, strided = torch.strided
cdef object is_grad_enabled = torch.is_grad_enabled, scalar_tensor = torch.scalar_tensor
cdef object is_batched = torch._C._functorch.is_legacy_batchedtensor
# Each of these is true while something may record or transform a call.
cdef tuple MODE_QUERIES = (
    torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled,
    torch._C._is_tracing, torch._C._are_functorch_transforms_active,
)


cdef inline bint is_tensor(value) noexcept:
    return PyObject_TypeCheck(value, <PyTypeObject*>Tensor)


cpdef bint is_usual(values) except -1:
    """Whether a call has only plain tensors and options, and is neither traced nor transformed.

    The checks of _modes.py, which `torch.compile` can trace, would then all pass.
    """
    for query in MODE_QUERIES:
        if query():
            return False
    for each in values:
        kind = type(each)
        if kind is Tensor or kind is Parameter:
            if each.is_nested or each.is_meta or each.layout is not strided:
                return False
        elif not (kind is float or kind is int or kind is str or kind is bool or each is None):
            return False
    return forward_ad._current_level < 0


cpdef save(ctx, operators, dict given, list likely_wanted, results, int kept=0):
    """Keeps what the backward pass needs in autograd's context, and takes over `given`.

    A checkpoint may run a call traced, and recompute it directly. So both ways save the same
    tensors in the same order. Only an operator gets numbers as 0-d tensors, so none is saved.
    The last `kept` of an operator's results are in `given` already.
    """
    cdef list names = [], tensors = []
    rule = operators.rule
    for name in <list>operators.names:
        value = given.get(name)
        if not is_tensor(value):
            continue
        if name == rule.prediction:
            value = value if rule.keeps_prediction else results[0]
        elif value.ndim == 0 and value.is_cpu:
            given[name] = value.clone()
            continue
        given[name] = None
        names.append(name)
        # Autograd cannot keep a tensor that was made under inference_mode.
        tensors.append(value.clone() if value.is_inference() else value)
    if len(results) > 1:
        tensors += results[1:len(results) - kept] if rule.has_early_gradients else ()
        ctx.mark_non_differentiable(*results[rule.differentiable_results:])
        ctx.set_materialize_grads(False)
    ctx.call = operators, given, names, likely_wanted
    ctx.save_for_backward(*tensors)


def forward(ctx, tuple call, *inputs):
    """The forward pass of `_Direct`, in _autograd.py."""
    cdef list wanted
    operators, given, wanted = call
    rule, ctx.wanted = operators.rule, wanted
    may_keep = given[rule.prediction].nbytes >= LEAST_BYTES_WITH_SUMS or "autocast" in given
    kept = may_keep and rule.kept(given)
    results = tuple(
        rule.forward_and_keep(given, wanted, kept) if kept else rule.forward(given, wanted)
    )
    save(ctx, operators, given, wanted.copy(), results)
    return results


def usual_gradients(ctx, tuple upstreams, /):
    """Returns the gradients of a plain backward pass of `_Direct`, or None for any other."""
    cdef dict options
    operators, options, names, _ = <tuple>ctx.call
    # What the forward pass left serves once, so that a loss which is kept holds no memory.
    gradient, call_state = options.pop("unit_gradient", None), options.pop("call_state", None)
    rule = operators.rule
    if rule.has_early_gradients or len(upstreams) > 1 or is_grad_enabled():
        return None
    if not is_usual(upstreams) or is_batched(upstreams[0]):
        return None
    saved = ctx.saved_tensors  # which raises if one has changed
    if gradient is not None and ctx.wanted == [rule.prediction] and upstreams[0].item() == 1:
        return gradient,
    cdef dict given = options.copy()
    given.update(zip(names, saved), call_state=call_state)
    return rule.gradients(given, ctx.wanted, upstreams)


def call_directly(operators, dict given, apply, /):
    """Runs a rule, through `apply` if any argument needs a gradient."""
    cdef list wanted = [], inputs = [None]
    for name in <list>operators.names if is_grad_enabled() else ():
        value = given.get(name)
        if is_tensor(value) and value.requires_grad:
            wanted.append(name)
            inputs.append(value)
    inputs[0] = operators, given, wanted
    rule = operators.rule
    return rule.returned(apply(*inputs) if wanted else rule.forward(given, ()))


def run(function, dict given, str method="", *, bint like_input, bint expects_gradient=False):
    """Runs a function of cyloss on tensors. Returns its result as a tensor, or several in a list.

    `like_input` says whether the results have the shape and dtype of the prediction. A loss that
    `expects_gradient` may leave work in `given` for its backward pass: on the CPU a
    "unit_gradient", and on a GPU a "call_state". With "shards" it leaves the "sums" of all ranks.
    """
    if "shards" in given:
        given["shards"].exchange_sums(function, given)
    x = given[function.prediction]
    if x.is_cpu:
        return run_on_cpu(function, given, method, x, like_input, expects_gradient)
    require_cpu_or_cuda(function.prediction, x)
    return run_on_gpu(function, given, method, x, like_input, expects_gradient)


cdef object new_out(x, str method):
    """The view or views of new tensors, for a method whose results have the shape of `x`."""
    # NumPy allocates a large result, for its huge pages fill several times as quickly.
    empty = begin_large_call() if x.nbytes >= HUGE_PAGE_BYTES and x.is_cpu else None
    if method == "grad_and_hess":
        return new_view(x, empty), new_view(x, empty)
    return new_view(x, empty)


cdef object new_view(x, empty):
    out = empty_like(x)
    return read_tensor("out", out if empty is None else with_memory_from(empty, out))


cpdef dict host_arguments(function, dict given, bint as_arrays=False):
    """Replaces each tensor by its view or a NumPy array, or by its number if it is a 0-d option."""
    cdef dict arguments = given.copy()
    for name, value in given.items():
        if not is_tensor(value):
            continue
        if value.ndim == 0 and name not in function.signature.required:
            arguments[name] = value.item()
        else:
            view = read_tensor(name, value if value.is_cpu else value.cpu())
            arguments[name] = view.array if as_arrays else view
    return arguments


def run_on_cpu(function, dict given, str method, x, bint like_input, bint expects_gradient, /):
    cdef dict arguments = host_arguments(function, given)
    if expects_gradient and x.nbytes <= SMALL_BYTES and given.get("reduction") != "none":
        # The upstream gradient is usually 1, and a second call would cost more than this does.
        arguments["out"] = new_out(x, method)
        loss, given["unit_gradient"] = function.run(arguments, "value_and_grad")
        return as_tensor(loss, x)
    if like_input:
        arguments["out"] = new_out(x, method)
    results = function.run(arguments, method)
    if isinstance(results, tuple):
        return [as_tensor(each, x) for each in results]
    return as_tensor(results, x)


cdef object as_tensor(result, x):
    if type(result) is float:
        return scalar_tensor(result, dtype=working_dtype(x), device=x.device)
    return result if is_tensor(result) or result is None else torch.from_numpy(np.asarray(result))


def mean_divisor(function, dict given, /):
    """Runs `Function.mean_divisor` on tensors. On a GPU, the result is a tensor there."""
    if given[function.prediction].is_cpu:
        return function.mean_divisor(host_arguments(function, given))
    cdef Lender lender = lender_for(given[function.prediction], torch.float64, None)
    return function.mean_divisor(stream_arguments(given, lender.x, None), lender)


def run_on_gpu(function, dict given, str method, x, bint like_input, bint expects_gradient, /):
    out = new_out(x, method) if like_input else None
    results = enqueue(function, given, method, out, working_dtype(x), expects_gradient)
    return list(results) if isinstance(results, tuple) else results


@cython.final
cdef class Lender:
    """Gives a call its memory from PyTorch, on the device of `x`. _api/function.py says more."""

    cdef object x
    cdef public object loss_dtype, call_state

    def empty(self, shape, dtype, /):
        return read_tensor("result", self.x.new_empty(shape, dtype=torch_dtype(dtype)))


cdef Lender lender_for(x, loss_dtype, call_state):
    cdef Lender lender = Lender.__new__(Lender)
    lender.x, lender.loss_dtype, lender.call_state = x, loss_dtype, call_state
    return lender


cdef dict stream_arguments(dict given, x, out):
    """The arguments of a call on the current stream of the tensor `x`."""
    cdef dict arguments = given.copy()
    device = x.device
    for name, value in given.items():
        is_array = name in ARRAY_PARAMETERS
        if is_tensor(value) and is_array and name != "alpha" and value.device == device:
            arguments[name] = read_tensor(name, value)
        elif is_tensor(value) or is_array and value is not None:
            value = for_gpu(name, value, device)
            arguments[name] = read_tensor(name, value) if is_tensor(value) else value
    arguments["stream"], arguments["out"] = current_stream(x), out
    return arguments


cpdef object current_stream(x):
    # Unlike `torch.cuda.current_stream`, this builds no Python object for the stream.
    return torch._C._cuda_getCurrentRawStream(x.get_device())


cpdef enqueue(function, dict given, str method, out, loss_dtype, bint expects_gradient=False):
    """Enqueues a call on the current stream of its prediction."""
    cdef Lender lender = lender_for(given[function.prediction], loss_dtype, given.get("call_state"))
    results = function.run(stream_arguments(given, lender.x, out), method, lender)
    if expects_gradient:
        given["call_state"] = lender.call_state
    return results
