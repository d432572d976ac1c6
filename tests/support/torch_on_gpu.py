"""Sends the calls of `cyloss.torch` down its GPU branch, though the tests hold CPU tensors.

On a real GPU, each call's tensors are copied there and back. On the stand-in, they pose as CUDA
tensors for the length of the call.
"""

import contextlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import standin
import torch
from pycuda import driver
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cyloss._interface import ARRAY_PARAMETERS
from cyloss.torch import _layer, _tensors
from support import gpu

CUDA = torch.device("cuda", 0)
WAITS = (
    Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.nonzero,
    Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__,
)  # fmt: skip


def held_on_gpu(given, on_host):
    """The names of the tensors that a user would hold on the GPU: the arrays, not the options."""
    return [
        name
        for name, each in given.items()
        if isinstance(each, Tensor) and name in ARRAY_PARAMETERS and name not in on_host
        if each.ndim or name != "alpha"
    ]


def tensors_in(results):
    return [each for each in tree_leaves(results) if isinstance(each, Tensor)]


def run_on_real_gpu(entry, function, given, *arguments, **options):
    moved = {name: given[name].cuda() for name in held_on_gpu(given, ())}
    results = entry(function, {**given, **moved}, *arguments, **options)
    return tree_map_only(Tensor, Tensor.cpu, results)


class Posing(TorchFunctionMode):
    """Runs a call on tensors that pose. Whatever would make the host wait is an error."""

    def __init__(self, on_host=(), is_capturing=False):
        super().__init__()
        self.on_host, self.is_capturing = on_host, is_capturing

    def run(self, entry, function, given, *arguments, **options):
        self.storages, self.pinned, self.adoptions = {}, [], contextlib.ExitStack()
        with gpu.current():
            self.stream = driver.Stream(gpu.NON_BLOCKING)
        for name in held_on_gpu(given, self.on_host):
            self.adopt(given[name])
        cuda = mock.patch.multiple(
            torch.cuda,
            current_stream=lambda _: SimpleNamespace(cuda_stream=self.stream.handle),
            is_current_stream_capturing=lambda: self.is_capturing,
        )
        self.start_work()
        with self.adoptions, cuda:
            try:
                with self:
                    results = entry(function, given, *arguments, **options)
            finally:
                self.finish_work()
                with gpu.current():
                    del self.stream
        assert all(map(self.poses, tensors_in(results)))
        self.storages.clear()
        return results

    def start_work(self):
        if self.is_capturing:
            gpu.begin_capture(self.stream)

    def finish_work(self):
        """PyTorch's own operations run at once, so the work before them is a graph of its own."""
        if self.is_capturing:
            gpu.end_capture(self.stream)(self.stream)
        with gpu.current():
            self.stream.synchronize()

    def adopt(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self.storages:
            self.storages[id(storage)] = storage
            if tensor._is_zerotensor():  # which has no memory
                return tensor
            with gpu.current():
                self.adoptions.enter_context(standin.adopting(storage.data_ptr(), storage.nbytes()))
        return tensor

    def poses(self, item):
        return isinstance(item, Tensor) and id(item.untyped_storage()) in self.storages

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, first = dict(kwargs or {}), args[0] if args else None
        if kwargs.pop("pin_memory", False):
            self.pinned.append(function(*args, **kwargs))
            return self.pinned[-1]
        if kwargs.get("device") == CUDA:
            assert function in (torch.empty, torch.full, torch.arange), f"{function} copies"
            return self.adopt(function(*args, **{**kwargs, "device": "cpu"}))
        if function is Tensor.to and args[1] == CUDA:
            return first if self.poses(first) else self.uploaded(first, **kwargs)
        operands = tensors_in([args, kwargs])
        if not any(map(self.poses, operands)):
            return function(*args, **kwargs)
        assert function not in WAITS, f"{function} waits for the GPU"
        for name, value in ("is_cuda", True), ("is_cpu", False), ("device", CUDA):
            if function == getattr(Tensor, name).__get__:
                return value
        if function == Tensor.__cuda_array_interface__.__get__:
            return interface_of(first)
        assert all(self.poses(each) or not each.ndim for each in operands), "two devices"
        if function.__name__ not in ("__get__", "detach", "is_neg", "_is_zerotensor"):
            self.finish_work()
            self.start_work()
        if "out_dtype" in kwargs:  # which only a GPU's product takes
            assert args[0].dtype == args[1].dtype and kwargs.pop("out_dtype") is torch.float32
            args = [each.float() for each in args]
        result = function(*args, **kwargs)
        return self.adopt(result) if isinstance(result, Tensor) else result

    def uploaded(self, tensor, non_blocking=False):
        assert non_blocking and any(tensor is each for each in self.pinned), "the copy would wait"
        assert not self.is_capturing, "a replay would copy from freed memory"
        return self.adopt(tensor.clone())


def interface_of(tensor):
    """What PyTorch gives for a CUDA tensor."""
    assert not tensor.requires_grad
    name = str(tensor.dtype).removeprefix("torch.")
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return {
        "typestr": "<V2" if name == "bfloat16" else np.dtype(name).str,
        "shape": tuple(tensor.shape),
        "strides": None if tensor.is_contiguous() else strides,
        "data": (tensor.data_ptr() if tensor.numel() else 0, False),
        "version": 2,
    }


def gpu_branch(**options):
    """A context in which every call takes that branch. The options are those of `Posing`."""
    run = Posing(**options).run if standin.is_active() else run_on_real_gpu

    def run_layer(function, given, method, wanted):
        results = run(_layer.run_layer, function, given, method, wanted)
        if method != "value_and_grad":
            return results
        # A tracer has seen CPU tensors, for which these gradients have at least 32 bits.
        wide = [each.to(_layer.layer_dtype(given)) for each in results.gradients]
        return results._replace(gradients=wide)

    return mock.patch.multiple(
        "cyloss.torch._rules", run=partial(run, _tensors.run), run_layer=run_layer
    )
