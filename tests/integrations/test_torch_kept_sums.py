"""A backward pass over wide rows starts from the sums that the forward pass kept."""

from functools import partial

import numpy as np
import pytest
from support.catalog import FLOATS, VARIANT, each_dtype, each_variant
from support.checks import assert_between, expected

torch = pytest.importorskip("torch")
layer, calls = pytest.importorskip("cyloss.torch"), pytest.importorskip("support.torch_calls")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode

SHAPE = 9, 17001


def loss_and_logits(call):
    others = [calls.tensor(each) for each in call.arrays[1:]]
    options = {key: calls.tensor(each) for key, each in call.options.items()}
    function = partial(getattr(layer, call.name), **options)
    return lambda x: function(x, *others), calls.tensor(call.prediction).requires_grad_()


def assert_right(gradient, call):
    assert_between(calls.array(gradient, call.prediction.dtype), expected(call)[1], "gradient")


def saved_bytes(function, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(x)
    return sum(each.nbytes for each in saved if each.dtype is torch.float64)


@pytest.mark.torch_layer
@each_variant([VARIANT[id] for id in ("sce_smooth", "sce_capped", "sce_dense", "distil_mixed")])
@each_dtype(FLOATS)
def test_each_backward_pass_is_within_the_bound(variant, dtype):
    call = variant.make(SHAPE, dtype)
    function, x = loss_and_logits(call)
    loss = function(x)
    for _ in range(2):
        assert_right(*torch.autograd.grad(loss, x, retain_graph=True), call)


def test_sums_are_kept_only_where_they_are_small_beside_the_logits():
    for shape, is_kept in (SHAPE, True), ((20, 4096), True), ((200, 1000), False):
        function, x = loss_and_logits(VARIANT["sce"].make(shape))
        assert is_kept == (saved_bytes(function, x) > 0)
        assert saved_bytes(function, x) < x.nbytes / 100


def test_compiled_and_under_a_checkpoint_that_is_traced_only_once():
    call = VARIANT["sce"].make(SHAPE)
    function, x = loss_and_logits(call)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with FlopCounterMode(display=False):
        checkpointed = checkpoint(function, x, use_reentrant=False)
    for loss in compiled(x), checkpointed:
        assert_right(*torch.autograd.grad(loss, x), call)


@pytest.mark.large
def test_a_large_gradient_has_the_layout_of_strided_logits():
    call = VARIANT["sce"].make((70, 17001), np.float32)
    function, x = loss_and_logits(call)
    x = x.detach().T.contiguous().T.requires_grad_()
    (gradient,) = torch.autograd.grad(function(x), x)
    assert gradient.stride() == x.stride()
    assert_right(gradient, call)
