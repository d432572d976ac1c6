"""Takes the `DTensor`s of a call apart into this rank's shards, and makes its results `DTensor`s.

Each dimension of the mesh cuts one axis of the logits, or none. Every argument is redistributed to
match, which moves nothing if it matches already. `_sharded.py` then runs the call on the shards.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._pytree import tree_leaves

from cyloss._api.function import Outline
from cyloss._api.signature import ARRAY_PARAMETERS, Arguments
from cyloss.torch._autograd import OPERATORS, call_operator, operators_of
from cyloss.torch._operators import STRUCTURAL, Operators
from cyloss.torch._rules import ModuleLoss, Rule
from cyloss.torch._sharded import ShardedRule
from cyloss.torch._tensors import placeholder_of


@functools.cache
def _sharded_operators(name: str) -> Operators:
    operators = operators_of(ShardedRule(OPERATORS[name].rule))
    # Ranks with uneven shards compile different graphs, but must exchange in the same order.
    for each in operators.forward, operators.backward:
        _register_effectful_op(each._opoverload, _EffectType.ORDERED)
    return operators


class _ToShard(torch.autograd.Function):
    """Like `to_local`, which up to PyTorch 2.11 gives an uneven shard's gradient wrong strides.

    Autograd would then gather that gradient, to copy it.
    """

    @staticmethod
    def forward(ctx: Any, whole: DTensor, gradient_placements: Any) -> Tensor:
        like = torch.empty_strided(whole.shape, whole.stride(), device="meta")
        ctx.layout = {"shape": whole.shape, "stride": torch.empty_like(like).stride()}
        ctx.mesh, ctx.placements = whole.device_mesh, gradient_placements
        return whole.to_local().detach()

    @staticmethod
    def backward(ctx: Any, shard: Tensor) -> Any:
        return DTensor.from_local(shard, ctx.mesh, ctx.placements, **ctx.layout), None


class _OnWholes(torch.autograd.Function):
    """Passes a call's results on, and does for its `DTensor`s what their shards cannot.

    It saves them, since autograd sees an in-place change to a `DTensor` but not to its shard. And
    if the backward pass of a module is recorded, PyTorch's own loss gives it here.
    """

    @staticmethod
    def forward(ctx: Any, rule: Rule, given: Arguments, x: Tensor, *results: Tensor) -> Any:
        results = tuple(each.detach() for each in results)
        given = given | {rule.prediction: x if rule.keeps_prediction else results[0]}
        saved = {k: v for k, v in given.items() if _is_array(v) and not v.is_inference()}
        ctx.call = rule, given | dict.fromkeys(saved), list(saved)
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        rule, options, names = ctx.call
        given = options | dict(zip(names, ctx.saved_tensors))  # which raises if one has changed
        # For None, PyTorch 2.8 would hand `from_local` a plain tensor of zeros, which it refuses.
        used = next((each for each in upstreams if each is not None), None)
        if isinstance(rule, ModuleLoss) and torch.is_grad_enabled() and used is not None:
            return None, None, *rule.pytorchs_gradients(given, used), torch.zeros_like(used)
        if used is not None:
            upstreams = tuple(torch.zeros_like(used) if x is None else x for x in upstreams)
        return None, None, None, *upstreams


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _matched_axes(lined_up: Sequence[int], own: Sequence[int]) -> dict[int, int]:
    """Maps the axes of the logits to an array's own, where its length is not 1."""
    long_axes = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (lined_up, own))
    return dict(zip(*long_axes))


class _Cuts(NamedTuple):
    """The axis of the logits that each dimension of the mesh cuts, or None."""

    mesh: Any
    axes: list[int | None]

    def placements(self, own_axes: dict[int, int], otherwise: Any = Replicate) -> tuple[Any, ...]:
        """The placements of an array. It is `otherwise` where it lacks the axis that is cut."""
        by_axis = {axis: Shard(own) for axis, own in own_axes.items()} | {None: Replicate()}
        return tuple(by_axis.get(axis) or otherwise() for axis in self.axes)

    def shard_of(self, tensor: Tensor, own_axes: dict[int, int]) -> Tensor:
        """This rank's part of an argument."""
        placements = self.placements(own_axes)
        if not isinstance(tensor, DTensor):  # a number
            return tensor
        if tensor.placements != placements:
            tensor = tensor.redistribute(self.mesh, placements)
        return _ToShard.apply(tensor, self.placements(own_axes, Partial))

    def joined(self, shard: Tensor, shape: Sequence[Any], own_axes: dict[int, int]) -> Tensor:
        """A result of this shape, from this rank's part."""
        return DTensor.from_local(
            shard.contiguous(), self.mesh, self.placements(own_axes), run_check=False,
            shape=torch.Size(shape), stride=torch.empty(shape, device="meta").stride(),
        )  # fmt: skip

    def described(self) -> list[Any]:
        """For `Shards`: each cut's axis and process group, the group's size, and this rank."""
        ranks = self.mesh.get_coordinate()
        return [
            (axis, self.mesh.get_group(dim).group_name, self.mesh.size(dim), ranks[dim])
            for dim, axis in enumerate(self.axes)
            if axis is not None and self.mesh.size(dim) > 1
        ]


def _common_mesh(rule: Rule, given: Arguments) -> Any:
    first = next(name for name, each in given.items() if isinstance(each, DTensor))
    mesh = given[first].device_mesh
    for name, each in given.items():
        if isinstance(each, DTensor) and each.device_mesh != mesh:
            raise ValueError(f"{name} and {first} are on different meshes; expected one mesh")
        # Under data parallelism such a tensor differs between the ranks, so it is no whole one.
        is_plain = isinstance(each, Tensor) and not isinstance(each, DTensor)
        if is_plain and name in rule.function.differentiable:
            raise TypeError(
                f"{first} is a DTensor, but {name} is not; use DTensor.from_local to say how "
                f"{name} is placed"
            )
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank is not in the mesh of {first}; call only on those that are")
    return mesh


def _outline_of_wholes(rule: Rule, given: Arguments) -> Outline:
    """Checks and outlines the shapes. It leaves out numeric options, which a tracer cannot read."""
    arguments = {name: each for name, each in given.items() if name in STRUCTURAL}
    lengths: dict[int, Any] = {}
    for name, each in given.items():
        if isinstance(each, Tensor) and name in ARRAY_PARAMETERS:
            arguments[name] = placeholder_of(each)
            # Comparing symbolic lengths guards them, so that a later mismatch is checked here too,
            # on every rank. In the shards it might show on only one.
            for present, length in zip(arguments[name].shape, each.shape):
                bool(lengths.setdefault(present, length) == length)
    if given.get("background") is not None:
        arguments["background"] = 0
    return rule.function.outline(arguments)


def _cut_axis(rule: Rule, given: Arguments, outline: Outline, dim: int) -> int | None:
    """The axis of the logits that a dimension of the mesh goes on cutting, if any."""
    x = given[rule.prediction]
    placement = x.placements[dim]
    axis = placement.dim if type(placement) is Shard else None
    if rule.prediction == "hidden":  # whose last axis is not that of the classes
        if given["weight"].placements[dim] == Shard(0):
            return x.ndim - 1
        return None if axis == x.ndim - 1 else axis
    return None if axis in outline.whole_axes and not outline.takes_blocks else axis


def _result_shape(rule: Rule, given: Arguments, outline: Outline, shape: Sequence[int]) -> Any:
    """A result's shape when it is lined up with the logits, and its own."""
    if given.get("reduction", "none") != "none":
        return [], []
    if rule.function.is_elementwise or not (rule.function.is_loss or rule.function.is_summary):
        return shape, shape
    return [1 if i in outline.class_axes else n for i, n in enumerate(shape)], outline.values_shape


def _local_arguments(
    rule: Rule, given: Arguments, outline: Outline, shape: Sequence[int], cuts: _Cuts
) -> Arguments:
    """The arguments for this rank's shards, in forms that no shard's shape makes ambiguous."""
    local, last = dict(given), len(shape) - 1
    for name, each in given.items():
        if name in outline.lined_up:
            own_axes = _matched_axes(outline.lined_up[name], each.shape)
            shard = cuts.shard_of(each, own_axes)
            dropped = outline.class_axes if name == outline.labels else ()
            axes = [axis for axis in range(len(shape)) if axis not in dropped]
            local[name] = shard.reshape(
                [shard.shape[own_axes[i]] if i in own_axes else 1 for i in axes]
            )
        elif name == rule.prediction:
            local[name] = cuts.shard_of(each, {i: i for i in range(last + (name != "hidden"))})
        elif isinstance(each, Tensor):
            local[name] = cuts.shard_of(each, {last: 0} if name in rule.differentiable else {})
    if "axis" in given and len(outline.class_axes) == 1:
        (local["axis"],) = outline.class_axes
    return local


def _layout(given: Arguments, outline: Outline, cuts: _Cuts) -> str:
    """What `Shards` reads. Only lengths of 1 matter in its shapes, so the others become 2."""
    shapes = {
        name: [[1 if n == 1 else 2 for n in each] for each in (lined_up, given[name].shape)]
        for name, lined_up in outline.lined_up.items()
    }
    class_axes = outline.class_axes if outline.takes_blocks else ()
    return json.dumps({"cuts": cuts.described(), "class_axes": class_axes, "shapes": shapes})


@torch.compiler.allow_in_graph  # so that only the compiler's later stages trace it, as plain Python
def call_on_shards(name: str, *values: Any) -> list[Tensor]:
    """Runs the rule of this name on `DTensor`s. The `values` are those that its operators take."""
    rule, given = OPERATORS[name].rule, OPERATORS[name].named(values)
    mesh, outline = _common_mesh(rule, given), _outline_of_wholes(rule, given)
    for key, each in given.items():  # a plain tensor stands for the whole
        if _is_array(each) and not isinstance(each, DTensor):
            given[key] = DTensor.from_local(each, mesh, run_check=False)
    shape = list(given[rule.prediction].shape)
    if rule.prediction == "hidden":
        shape[-1] = given["weight"].shape[0]
    axes = [_cut_axis(rule, given, outline, dim) for dim in range(mesh.ndim)]
    has_classes = all(shape[axis] > 0 for axis in outline.class_axes)
    cuts = _Cuts(
        mesh, [i if has_classes and i is not None and shape[i] > 1 else None for i in axes]
    )
    local = _local_arguments(rule, given, outline, shape, cuts)
    local.update(whole_shape=shape, layout=_layout(given, outline, cuts))
    results = tree_leaves(call_operator(_sharded_operators(name), local))

    lined_up, own = _result_shape(rule, given, outline, shape)
    own_axes = _matched_axes(lined_up, own)
    lengths = {own_axis: shape[axis] for axis, own_axis in own_axes.items()}
    result_shape = [lengths.get(axis, 1) for axis in range(len(own))]
    if results[0].ndim < len(own):  # the labels had a class axis of length 1
        results = [each.unsqueeze(outline.class_axes[0]) for each in results]
    results = [cuts.joined(each, result_shape, own_axes) for each in results]
    if results[0].requires_grad:
        tracked = slice(rule.differentiable_results)
        results[tracked] = _OnWholes.apply(rule, given, given[rule.prediction], *results[tracked])
    return results
