"""Sends the calls of `cyloss.torch` down its GPU branch, though the tests hold CPU tensors.

On a real GPU, autograd itself moves the tensors there and the results back, so it saves CUDA
tensors and runs the backward pass on its GPU thread. On the stand-in, CPU tensors pose as CUDA ones
for the length of each pass.
"""

import contextlib
from functools import partial
from unittest import mock

import standin
import torch
from pycuda import driver
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.dlpack import to_dlpack

from cyloss._api.signature import ARRAY_PARAMETERS
from cyloss.torch import _eager, _functions, _layer, _modules
from support import gpu

CUDA = torch.device("cuda", 0)
ARRAYS = {*ARRAY_PARAMETERS, _layer.KEPT}
WAITS = (
    Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.nonzero,
    Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__,
)  # fmt: skip
NO_WORK = "__get__", "detach", "is_neg", "_is_zerotensor", "new_empty", "empty_like"


def held_on_gpu(given, on_host):
    """The names of the tensors that a user would hold on the GPU: the arrays, not the options."""
    return [
        name
        for name, each in given.items()
        if isinstance(each, Tensor) and name in ARRAYS and name not in on_host
        if each.ndim or name != "alpha"
    ]


def tensors_in(results):
    return [each for each in tree_leaves(results) if isinstance(each, Tensor)]


def moving(call):
    """Wraps one of the ways into autograd, whose second argument holds the tensors."""

    def call_on_gpu(operators, given, *others):
        if given[operators.rule.prediction].is_cuda:
            return call(operators, given, *others)
        moved = {name: given[name].cuda() for name in held_on_gpu(given, ())}
        return tree_map_only(Tensor, Tensor.cpu, call(operators, {**given, **moved}, *others))

    return call_on_gpu


class Posing(TorchFunctionMode):
    """Runs a call on tensors that pose. Whatever would make the host wait is an error."""

    def __init__(self, on_host=(), is_capturing=False, capability=(9, 0)):
        super().__init__()
        self.on_host, self.is_capturing, self.capability = on_host, is_capturing, capability

    def run(self, entry, function, given, *arguments, **options):
        self.storages, self.pinned, self.adoptions = {}, [], contextlib.ExitStack()
        with gpu.current():
            self.stream = driver.Stream(gpu.NON_BLOCKING)
        for name in held_on_gpu(given, self.on_host):
            self.adopt(given[name])
        if given.get("call_state"):
            self.adopt(given["call_state"].array)
        for name, replacement in {
            "_C._cuda_getCurrentRawStream": lambda _: self.stream.handle,
            "cuda.is_current_stream_capturing": lambda: self.is_capturing,
            "cuda.get_device_capability": lambda _: self.capability,
            "utils.dlpack.to_dlpack": self.exported,
        }.items():
            self.adoptions.enter_context(mock.patch(f"torch.{name}", replacement, create=True))
        self.start_work()
        with self.adoptions:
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

    def exported(self, tensor):
        capsule = to_dlpack(tensor)
        with torch._C.DisableTorchFunction():
            if self.poses(tensor):
                gpu.device_of(capsule)[:] = gpu.DLPACK_CUDA, 0
        return capsule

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
        if function is Tensor.get_device:
            return CUDA.index
        assert all(self.poses(each) or not each.ndim for each in operands), "two devices"
        if function.__name__ not in NO_WORK:
            self.finish_work()
            self.start_work()
        if "out_dtype" in kwargs:  # which only a GPU's product takes
            assert args[-2].dtype == args[-1].dtype and kwargs.pop("out_dtype") is torch.float32
            assert args[-1].dtype is torch.float16 or self.capability >= (8, 0)
            args = [each.float() for each in args]
        result = function(*args, **kwargs)
        return self.adopt(result) if isinstance(result, Tensor) else result

    def uploaded(self, tensor, non_blocking=False):
        assert non_blocking and any(tensor is each for each in self.pinned), "the copy would wait"
        assert not self.is_capturing, "a replay would copy from freed memory"
        return self.adopt(tensor.clone())


@contextlib.contextmanager
def on_real_gpu():
    with contextlib.ExitStack() as patches:
        for module, name in (_functions, "call"), (_modules, "call"), (_eager, "call_directly"):
            patches.enter_context(mock.patch.object(module, name, moving(getattr(module, name))))
        yield


def choosing_for_a_gpu():
    """A context in which a linear function picks a GPU's dtypes and chunks for CPU tensors."""
    return mock.patch("cyloss.torch._chunk_sizes.is_on_gpu", lambda hidden: True)


@contextlib.contextmanager
def on_stand_in(run):
    def scaled(gradient, factor, dtype):
        given = {"x": gradient, "grad_output": factor}
        return run(lambda *_: _layer.scaled(gradient, factor, dtype), None, given)

    entries = {"run": partial(run, _eager.run), "run_layer": partial(run, _layer.run_layer)}
    with (
        mock.patch.multiple("cyloss.torch._rules", scaled=scaled, **entries),
        mock.patch("cyloss.torch._autograd.scaled", scaled),
        choosing_for_a_gpu(),
    ):
        yield


def gpu_branch(**options):
    """A context in which every call takes that branch. The options are those of `Posing`."""
    return on_stand_in(Posing(**options).run) if standin.is_active() else on_real_gpu()
