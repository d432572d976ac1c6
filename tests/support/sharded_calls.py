"""Makes the calls of the catalog on `DTensor`s, and holds them to the results of the wholes."""

import itertools
import math

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import cyloss.torch as layer
from support import catalog, reference, torch_formulas
from support.catalog import SCORES, SCORES_GRAD, VARIANT, signed, weights
from support.checks import assert_between, expected, is_reduced
from support.torch_calls import NO_GRADIENT, RENAMED, array, tensor

IN_BLOCKS = [
    *map(VARIANT.get, ["sce", "sce_smooth", "sce_capped", "scores", "scores_capped"]),
    *map(VARIANT.get, ["logsumexp", "softmax", "log_softmax"]),
]


def placed(whole, mesh, axes):
    """A `DTensor`, which each dimension of the mesh cuts along one of these axes, or None."""
    placements = [Replicate() if axis is None else Shard(axis % whole.ndim) for axis in axes]
    return distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)


def cuts_of(mesh, *axes):
    return list(itertools.product(axes, repeat=mesh.ndim))


def like_logits(each, x, mesh, axes):
    """Places an argument as users do beside logits whose first axis has the samples."""
    if not isinstance(each, np.ndarray):
        return each
    if each.shape != x.shape:
        has_samples = each.shape[:1] == x.shape[:1]
        axes = [0 if axis == 0 and has_samples else None for axis in axes]
    return placed(tensor(each), mesh, axes)


def sharded_call(mesh, each, axes, wrap=lambda function: function):
    """Returns a function that makes a call of the catalog, and its prediction."""
    x, *others = (like_logits(item, each.prediction, mesh, axes) for item in each.arrays)
    options = {
        key: like_logits(item, each.prediction, mesh, axes)
        for key, item in each.options.items()
        if key not in ("grad_output", "d_log_prob", "d_entropy")
    }
    function = wrap(getattr(layer, RENAMED.get(each.name, each.name.replace(SCORES_GRAD, SCORES))))
    x.requires_grad_(each.name not in NO_GRADIENT)
    return lambda: function(x, *others, **options), x


def assert_within(result, ends, what):
    assert isinstance(result, DTensor), what
    assert_between(array(result.full_tensor(), ends[0].dtype), ends, what)


def upstream_of(result, values):
    whole = torch.tensor(values).to(result.dtype).expand(result.shape).contiguous()
    return distribute_tensor(whole, result.device_mesh, result.placements, src_data_rank=None)


def check(mesh, each, axes, **options):
    """Holds a sharded call and its gradient to the error bound of the whole arrays."""
    run, x = sharded_call(mesh, each, axes, **options)
    result, (ends, gradients), what = run(), expected(each), f"{each.name} cut along {axes}"
    if each.name == SCORES_GRAD:
        names = "d_log_prob", "d_entropy"
        upstreams = [upstream_of(result[0], each.options[name]) for name in names]
        torch.autograd.backward(result[:2], upstreams)
        return assert_within(x.grad, ends, what)
    if each.name == SCORES:
        result = torch.stack([part.to(result[0].dtype) for part in result])
    if is_reduced(each):
        ends = [end.astype(reference.working_dtype(each.prediction)) for end in ends]
    assert_within(result, ends, what)
    if gradients:
        result.backward(upstream_of(result, each.options.get("grad_output", 1.0)))
        assert x.grad.placements == x.placements, what
        assert_within(x.grad, gradients, f"gradient of {what}")


def output_layer(rows=5, classes=7, width=3, dtype=torch.float64):
    shapes = (rows, 2, width), (classes, width), (classes,)
    layer = [torch.tensor(signed(shape, seed)).to(dtype) for seed, shape in enumerate(shapes)]
    labels = catalog.draw_labels(np.random.default_rng(0), (rows, 2), classes, -100)
    return *(each.requires_grad_() for each in layer), torch.tensor(labels)


def placed_layer(mesh, cuts, hidden, weight, bias, labels):
    """Each of the `cuts` is "rows", "classes", "width" or None."""
    axes = {"rows": 0, "width": -1}, {"classes": 0, "width": 1}, {"classes": 0}
    layer = [
        placed(each, mesh, map(own.get, cuts)).requires_grad_()
        for each, own in zip((hidden, weight, bias), axes)
    ]
    return *layer, placed(labels, mesh, map({"rows": 0}.get, cuts))


def scalar_of(result):
    parts = result[:2] if isinstance(result, tuple) else [result]
    parts = (each.full_tensor() if isinstance(each, DTensor) else each for each in parts)
    return sum((3 + i) * each.square().sum() for i, each in enumerate(parts))


LINEAR_CALLS = {
    "mean": ("linear_cross_entropy", {}),
    "smooth": ("linear_cross_entropy", {"label_smoothing": 0.1, "class_weight": weights(7)}),
    "capped": ("linear_cross_entropy", {"softcap": 3.0, "z_loss": 0.01, "reduction": "sum"}),
    "none": ("linear_cross_entropy", {"reduction": "none", "sample_weight": weights((1, 2))}),
    "scores": ("linear_label_scores", {"temperature": 0.7}),
}


def check_layer(mesh, cuts, name, options, wholes, wrap=lambda function: function):
    options = {key: tensor(each) for key, each in options.items()}
    *ours, labels = placed_layer(mesh, cuts, *wholes)
    result = wrap(getattr(layer, name))(*ours[:2], labels, bias=ours[2], **options)
    hidden, weight, bias = (each.double() for each in wholes[:3])
    right = getattr(torch_formulas, name)(hidden, weight, wholes[3], bias, **options)
    if name == "linear_label_scores":
        assert torch.equal(result.rank.full_tensor(), right[2])
    result, right = scalar_of(result), scalar_of(right)
    gradients = [each.full_tensor() for each in torch.autograd.grad(result, ours)]
    rights = right, *torch.autograd.grad(right, wholes[:3])
    for each, right in zip((result, *gradients), rights):
        error = (each - right).abs().max()
        assert error <= 100 * torch.finfo(each.dtype).eps * right.abs().max(), (cuts, error)


def sent_by(step):
    """Runs a step, and lists the number of elements that this rank gave each collective."""
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    events = [each for each in profile.events() if each.name.startswith("gloo:")]
    return [math.prod(each.input_shapes[0]) for each in events]
