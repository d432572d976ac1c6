"""cyloss.torch on `DTensor`s: the results of the whole tensors, and what the ranks exchange."""

# ruff: noqa: E402
import contextlib
import itertools
import math

import numpy as np
import pytest
from support import catalog
from support.catalog import (
    SCE,
    SCORES,
    SCORES_GRAD,
    VARIANT,
    call,
    each_dtype,
    each_variant,
    signed,
    weights,
)
from support.ranks import MESHES, Mesh, Ranks, on_each_rank, on_meshes

torch = pytest.importorskip("torch")
layer = pytest.importorskip("cyloss.torch")
from support import torch_formulas
from support.sharded_calls import (
    IN_BLOCKS,
    LINEAR_CALLS,
    check,
    check_layer,
    cuts_of,
    like_logits,
    output_layer,
    placed,
    placed_layer,
    sent_by,
    sharded_call,
    upstream_of,
)
from support.torch_calls import tensor
from torch.distributed.tensor import (
    DTensor,
    Partial,
)
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

F = torch.nn.functional


@pytest.fixture(scope="module")
def ranks():
    with Ranks() as ranks:
        yield ranks


@pytest.fixture(params=MESHES)
def mesh(request, ranks):
    return Mesh(ranks, request.param)


@each_variant(catalog.VARIANTS)
@on_each_rank
def test_any_cut_gives_the_result_of_the_whole(mesh, variant):
    """Of 3 ranks, the last has 1 of 7 samples, and none of 4 classes or of 2 columns."""
    shape = 7, 4, 2
    upstream = np.round(8 * signed(variant.loss_shape(shape, 1))) / 8
    cuts = cuts_of(mesh, None, 0, 1, 2) if mesh.ndim == 1 else [(0, 1), (1, 1), (2, 0), (0, 0)]
    for axes in cuts:
        check(mesh, variant.make(shape, np.float32, 1), axes)
        if variant.is_loss:
            options = {"reduction": "none", "grad_output": upstream}
            check(mesh, variant.make(shape, np.float64, 1, **options), axes)


@each_variant(IN_BLOCKS)
@each_dtype(catalog.FLOATS)
@on_meshes("3")
@on_each_rank
def test_wide_rows_in_each_dtype(mesh, variant, dtype):
    for axes in cuts_of(mesh, 0, 1):
        check(mesh, variant.make((31, 7001), dtype), axes)


@each_variant([each for each in catalog.VARIANTS if not each.is_loss and "_grad" not in each.name])
@on_meshes("3", "2x2")
@on_each_rank
def test_the_gradients_of_the_other_functions(mesh, variant):
    each = variant.make((5, 7), np.float64)
    options = {key: tensor(item) for key, item in each.options.items()}
    whole, *others = map(tensor, each.arrays)
    for axes in cuts_of(mesh, 0, 1):
        run, x = sharded_call(mesh, each, axes)
        right = getattr(torch_formulas, each.name)(whole.requires_grad_(), *others, **options)
        result, right = (item[1] if each.name == SCORES else item for item in (run(), right))
        upstream = signed(result.shape)
        result.backward(upstream_of(result, upstream))
        (gradient,) = torch.autograd.grad(right, whole, torch.tensor(upstream))
        torch.testing.assert_close(x.grad.full_tensor(), gradient, rtol=1e-10, atol=1e-14)


HARD_ROWS = {
    "a shard of -inf": ([-np.inf, -np.inf, -np.inf, 1, 2, 0.5], 4),
    "all but the label -inf": ([-np.inf] * 5 + [3], 5),
    "a label of -inf": ([-np.inf, 0, 1, 2, 3, 4], 0),
    "ties across shards": ([2, 1, 2, 2, 1, 2], 3),
    "a loss of 1e-12": ([0, 0, 0, 0, math.log(5e12), 0], 4),
    "far apart": ([-1e30, -1e30, 1e30, 1e30, 0, 0], 2),
    "NaN in one shard": ([0, 1, 2, 3, 4, np.nan], 0),
    "ignored NaN": ([0, 1, 2, 3, 4, np.nan], -100),
}


@each_dtype(catalog.PRECISIONS)
@on_each_rank
def test_hard_rows(mesh, dtype):
    rows, labels = zip(*HARD_ROWS.values())
    x, labels = np.array(rows, dtype), np.array(labels)
    calls = [call(name, x, axis=-1) for name in ("softmax", "log_softmax", "logsumexp")]
    calls += [
        call(SCE, x, labels, reduction="none", grad_output=np.ones(len(x))),
        call(SCE, x[4:5], labels[4:5]),
        call(SCORES, x, labels),
        call(SCORES_GRAD, x, labels, d_log_prob=1.0, d_entropy=-0.5),
    ]
    for each in calls:
        check(mesh, each, [1] * mesh.ndim)


@on_each_rank
def test_a_mean_divides_by_the_weights_of_all_ranks(mesh):
    each = VARIANT["sce"].make((8, 5), np.float64)
    unevenly, wholly = np.array([-100] * 5 + [1, 4, 0]), np.full(8, -100)
    for axes in cuts_of(mesh, 0, 1):
        check(mesh, each.but(target=unevenly), axes)
        check(mesh, each.but(target=wholly), axes)
        check(mesh, each.but(target=unevenly, normalizer=11.0), axes)
        check(mesh, each.but(target=unevenly, reduction="sum", sample_weight=weights(8)), axes)
        for scale in 1e-200, 1, 1e200:
            scaled = {"sample_weight": scale * weights(8), "class_weight": scale * weights(5)}
            check(mesh, each.but(**scaled), axes)


@on_meshes("3", "2x2")
@on_each_rank
def test_weights_that_broadcast_are_cut_only_where_they_vary(mesh):
    shape = 3, 3, 3
    for axes, own in itertools.product(cuts_of(mesh, 0, 1, 2), [(1, 3), (3, 1), (1, 1), (3, 1, 3)]):
        each = VARIANT["bcel"].make(shape, weight=weights(own), pos_weight=weights(3))
        check(mesh, each, axes)
        check(mesh, VARIANT["sce"].make(shape, axis=1, sample_weight=weights(own)), axes)
        check(mesh, VARIANT["logsumexp"].make(shape, axis=(0, 2), weights=weights(own)), axes)
    for axes in cuts_of(mesh, 0, 1, 2):
        check(mesh, VARIANT["focal"].make(shape, alpha=weights(3) / 3), axes)
        check(mesh, VARIANT["logsumexp"].make(shape, axis=1, keepdims=True), axes)
        each = VARIANT["sce"].make(shape, axis=1, reduction="none")
        check(mesh, each.but(target=each.target[:, None], grad_output=np.ones((3, 1, 3))), axes)


@pytest.mark.parametrize("shape", [(0, 5), (1, 5), (2, 2), (5,), (3, 1, 4)], ids=str)
@on_meshes("3", "2x2")
@on_each_rank
def test_tensors_with_fewer_items_than_there_are_ranks(mesh, shape):
    for id, axes in itertools.product(["sce", "bcel", "scores"], cuts_of(mesh, 0, -1)):
        each = VARIANT[id].make(shape)
        check(mesh, each, [axis % len(shape) for axis in axes])


@on_meshes("2")
@on_each_rank
def test_other_placements_and_plain_arguments(mesh):
    whole, labels = torch.tensor(signed((4, 6)), requires_grad=True), torch.tensor([0, 5, -100, 2])
    class_weight = torch.tensor(weights(6))
    right = F.cross_entropy(whole, labels, class_weight)
    (gradient,) = torch.autograd.grad(right, whole)
    halves = DTensor.from_local(whole.detach() / 2, mesh, [Partial()])
    for x, held in itertools.product(
        [halves, placed(whole, mesh, [0]), placed(whole, mesh, [1])],
        [lambda t: t, torch.Tensor.tolist, lambda t: placed(t, mesh, [0])],
    ):
        x = x.detach().requires_grad_()
        loss = layer.softmax_cross_entropy(x, held(labels), class_weight=held(class_weight))
        loss.backward()
        torch.testing.assert_close(loss.full_tensor(), right, rtol=1e-13, atol=0)
        torch.testing.assert_close(x.grad.full_tensor(), gradient, rtol=1e-13, atol=0)
    with pytest.raises(TypeError, match="labels is a DTensor, but logits is not"):
        layer.label_scores(whole, placed(labels, mesh, [0]))
    with pytest.raises(ValueError, match=r"shape \(3,\).*\(4, 6\)"):
        layer.softmax_cross_entropy(placed(whole, mesh, [0]), labels[:3])


@pytest.mark.parametrize("reduction", catalog.REDUCTIONS)
@on_each_rank
def test_the_modules(mesh, reduction):
    x, labels = torch.tensor(signed((5, 4, 3))), torch.tensor(np.arange(15).reshape(5, 3) % 5 - 1)
    options = {"ignore_index": -1, "label_smoothing": 0.1, "weight": torch.tensor(weights(4))}
    for axes, (name, target, own) in itertools.product(
        cuts_of(mesh, 0, 1),
        [
            ("CrossEntropyLoss", labels, options),
            ("CrossEntropyLoss", (2 * x).softmax(1), {}),
            ("BCEWithLogitsLoss", (1 - x).sigmoid(), {"pos_weight": torch.tensor([2.0, 1, 3])}),
        ],
    ):
        ours, whole = placed(x, mesh, axes).requires_grad_(), x.clone().requires_grad_()
        sharded_target = like_logits(target.numpy(), x, mesh, axes)
        loss = getattr(layer, name)(**own, reduction=reduction)(ours, sharded_target).full_tensor()
        right = getattr(torch.nn, name)(**own, reduction=reduction)(whole, target)
        (loss.square().sum() + right.square().sum()).backward()
        results = loss, ours.grad.full_tensor()
        torch.testing.assert_close(results, (right, whole.grad), rtol=1e-11, atol=0)


@pytest.mark.parametrize("name", ["CrossEntropyLoss", "BCEWithLogitsLoss"])
@on_meshes("2")
@on_each_rank
def test_a_gradient_penalty_through_a_module(mesh, name):
    def penalised(library, x, target):
        loss = getattr(library, name)()(x.requires_grad_(), target)
        (gradient,) = torch.autograd.grad(loss.square(), x, create_graph=True)
        return torch.autograd.grad(loss + gradient.square().sum(), x)[0]

    x = torch.tensor(signed((4, 6)))
    target = torch.tensor([0, 5, 1, 2]) if name == "CrossEntropyLoss" else (1 - x).sigmoid()
    for axes in cuts_of(mesh, 0, 1):
        ours = penalised(layer, placed(x, mesh, axes), like_logits(target.numpy(), x, mesh, axes))
        right = penalised(torch.nn, x.clone(), target)
        torch.testing.assert_close(ours.full_tensor(), right, rtol=1e-11, atol=0)


@on_meshes("2")
@on_each_rank
def test_a_gradient_penalty_beside_plain_labels_and_weights(mesh):
    whole, labels = torch.tensor(signed((4, 6)), requires_grad=True), torch.tensor([0, 5, 1, 3])
    x, weight = placed(whole, mesh, [0]).requires_grad_(), torch.tensor(weights(6))
    for library, each in (layer, x), (torch.nn, whole):
        loss = library.CrossEntropyLoss(weight)(each, labels)
        torch.autograd.grad(loss, each, create_graph=True)[0].square().sum().backward()
    torch.testing.assert_close(x.grad.full_tensor(), whole.grad, rtol=1e-11, atol=0)


@on_meshes("2")
@on_each_rank
def test_an_in_place_change_raises_where_the_backward_pass_needs_the_tensor(mesh):
    hidden, weight, _, labels = placed_layer(mesh, ["classes"], *output_layer())
    x = 1 * placed(torch.tensor(signed((5, 2, 7))), mesh, [2]).requires_grad_()
    probabilities = layer.softmax(x)
    for result, changed in [
        (probabilities, probabilities),
        (layer.linear_label_scores(hidden, weight, labels).entropy, weight),
        (layer.softmax_cross_entropy(x, labels), labels),
        (layer.logsumexp(x), x),
    ]:
        with torch.no_grad():
            changed.mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
    probabilities, loss = layer.softmax(x), layer.softmax_cross_entropy(x.clone(), labels)
    x.mul_(2)
    loss /= 4
    (probabilities.sum() + loss).backward()


@pytest.mark.parametrize("scale", [1e-5, 1e8])
@on_meshes("2")
@on_each_rank
def test_weights_cancel_in_a_mean_under_float16_autocast(mesh, scale):
    *wholes, labels = output_layer(dtype=torch.float32)
    hidden, weight, _, _ = placed_layer(mesh, ["rows"], *wholes, labels)
    with torch.autocast("cpu", torch.float16):
        loss = layer.linear_cross_entropy(hidden, weight, labels, sample_weight=[[scale]])
    right = torch_formulas.linear_cross_entropy(wholes[0].double(), wholes[1].double(), labels)
    (ours,), (right,) = torch.autograd.grad(loss, weight), torch.autograd.grad(right, wholes[1])
    assert (ours.full_tensor() - right).norm() < 2e-3 * right.norm()


@on_meshes("2")
@on_each_rank
def test_equal_logits_give_the_logarithm_of_their_count(mesh):
    labels = torch.tensor([0, 1])
    loss = layer.CrossEntropyLoss()(placed(torch.zeros(2, 4), mesh, [0]), placed(labels, mesh, [0]))
    assert loss.item() == pytest.approx(math.log(4), rel=1e-6)
    wholes = torch.zeros(2, 3), torch.zeros(4, 3), labels
    loss = layer.linear_cross_entropy(*(placed(each, mesh, [None]) for each in wholes))
    assert loss.item() == pytest.approx(math.log(4), rel=1e-6)


@pytest.mark.parametrize("id", LINEAR_CALLS)
@on_each_rank
def test_the_linear_functions(mesh, id):
    for cuts in cuts_of(mesh, "rows", "classes", "width", None):
        check_layer(mesh, cuts, *LINEAR_CALLS[id], output_layer())


@pytest.mark.parametrize("id", ["mean", "scores"])
@on_meshes("3", "2x2")
@on_each_rank
def test_a_layer_in_several_chunks_or_with_empty_shards(mesh, id):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cyloss._linear.chunks.CHUNK_BYTES", 400)
        for cuts in cuts_of(mesh, "rows", "classes"):
            for rows, classes in (1, 2), (2, 4), (23, 11):
                check_layer(mesh, cuts, *LINEAR_CALLS[id], output_layer(rows, classes))


@pytest.mark.parametrize("is_fused", [False, True])
@on_meshes("2", "3")
@on_each_rank
def test_a_head_that_colwise_parallel_has_sharded(mesh, is_fused):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 7)).double()

    (x, *_, labels), stock, sharded = output_layer(), model(), model()
    style = ColwiseParallel(use_local_output=False)
    parallelize_module(sharded, mesh, {"1": style}, src_data_rank=None)
    if is_fused:
        hidden, head = DTensor.from_local(sharded[0](x), mesh), sharded[1]
        loss = layer.linear_cross_entropy(hidden, head.weight, labels, bias=head.bias)
    else:
        loss = layer.softmax_cross_entropy(sharded(x), labels)
    loss.backward()
    F.cross_entropy(stock(x).flatten(0, 1), labels.flatten()).backward()
    for ours, theirs in zip(sharded.parameters(), stock.parameters()):
        gradient = ours.grad.full_tensor() if isinstance(ours, DTensor) else ours.grad
        torch.testing.assert_close(gradient, theirs.grad, rtol=1e-11, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@on_meshes("3", "2x2")
@on_each_rank
def test_compiled(mesh, backend):
    def compiled(function):
        torch.compiler.reset()
        return torch.compile(lambda *a, **k: function(*a, **k), backend=backend, fullgraph=True)

    for axis, cut in (0, "rows"), (1, "classes"):
        axes, cuts = [axis, 1][: mesh.ndim], [cut, "classes"][: mesh.ndim]
        for id in "sce_smooth", "scores_grad":
            check(mesh, VARIANT[id].make((5, 7)), axes, wrap=compiled)
        check_layer(mesh, cuts, *LINEAR_CALLS["mean"], output_layer(), compiled)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@on_meshes("3")
@on_each_rank
def test_a_module_and_scores_under_a_checkpoint(mesh, backend):
    def losses(x, labels, criterion, scores_of):
        return criterion(2 * x, labels) + scores_of(x, labels)[1].sum()

    whole, labels = torch.tensor(signed((4, 7)), requires_grad=True), torch.tensor([0, 6, 1, 2])
    losses(whole, labels, F.cross_entropy, torch_formulas.label_scores).backward()
    torch.compiler.reset()
    x = placed(whole, mesh, [1]).requires_grad_()
    step = torch.compile(losses, backend=backend) if backend else losses
    ours = layer.CrossEntropyLoss(), layer.label_scores
    checkpoint(step, x, labels, *ours, use_reentrant=False).backward()
    torch.testing.assert_close(x.grad.full_tensor(), whole.grad, rtol=1e-11, atol=0)


@on_meshes("2")
@on_each_rank
def test_a_compiled_function_takes_other_sizes_and_options(mesh):
    torch.compiler.reset()
    function = torch.compile(layer.softmax_cross_entropy, backend="aot_eager", fullgraph=True)
    for rows, temperature in (4, 1.0), (6, 0.5), (9, 2.0), (12, 3.0):
        each = VARIANT["sce"].make((rows, 7), temperature=temperature)
        check(mesh, each, [1], wrap=lambda _: function)
    for rows, labels in (4, 4), (6, 6), (10, 9):  # the last differ only in the second rank's shards
        arrays = torch.zeros(rows, 5), torch.zeros(labels, dtype=torch.int64)
        refusal = pytest.raises(Exception, match=r"shape \(9,\), but logits has shape \(10, 5\)")
        with refusal if rows != labels else contextlib.nullcontext():
            function(*(placed(each, mesh, [0]) for each in arrays))


SAMPLES, SUMS, STATUS = 10, 7, 3  # a number from the CPU travels with its exponent and a flag


@pytest.mark.parametrize(
    ("id", "options", "axis", "sent"),
    [
        ("sce", {}, 0, [STATUS, STATUS]),
        ("sce", {"reduction": "sum"}, 0, [STATUS]),
        ("sce", {"reduction": "none"}, 0, []),
        ("bcel", {}, 1, [STATUS]),
        ("softmax", {}, 0, []),
        ("sce", {}, 1, [STATUS, SAMPLES * SUMS]),
        ("sce_capped", {"reduction": "none"}, 1, [STATUS, SAMPLES * SUMS]),
        ("scores", {}, 1, [STATUS, SAMPLES * SUMS, SAMPLES * SUMS]),
        ("logsumexp", {}, 1, [SAMPLES * SUMS]),
        ("softmax", {}, 1, [SAMPLES * SUMS, SAMPLES * SUMS]),
        ("log_softmax", {}, 1, [SAMPLES * SUMS, SAMPLES * SUMS]),
    ],
)
@on_meshes("3")
@on_each_rank
def test_what_the_ranks_send_in_both_passes(mesh, id, options, axis, sent):
    run, _ = sharded_call(mesh, VARIANT[id].make((SAMPLES, 1000), **options), [axis])

    def step():
        result = run()
        result = result[0] if isinstance(result, tuple) else result
        result.backward(torch.ones_like(result))

    assert sent_by(step) == sent


@pytest.mark.parametrize(
    ("cut", "sent"), [("rows", [STATUS, STATUS]), ("classes", [STATUS, 9 * SUMS])]
)
@on_meshes("3")
@on_each_rank
def test_a_layer_sends_no_weights_or_logits(mesh, cut, sent):
    """One label of 10 is ignored. The gradients that are sums over ranks are left `Partial`."""
    hidden, weight, bias, labels = placed_layer(mesh, [cut], *output_layer(classes=1000))

    def step():
        loss = layer.linear_cross_entropy(hidden, weight, labels, bias=bias)
        gradients = torch.autograd.grad(loss, (hidden, weight))
        assert gradients[cut == "rows"].placements == (Partial(),)

    assert sent_by(step) == sent


@pytest.mark.parametrize("reduction", catalog.REDUCTIONS)
@pytest.mark.parametrize("is_linear", [False, True])
@on_each_rank
def test_a_bad_label_on_one_rank_leaves_none_waiting(mesh, reduction, is_linear):
    """The ranks that raise with it are those that would exchange anything with it."""
    *wholes, labels = output_layer(rows=6)
    labels[5, 1], is_last = 7, [*mesh.get_coordinate()] == [n - 1 for n in mesh.shape]
    for cuts in cuts_of(mesh, "rows", "classes"):
        hidden, weight, _, own = placed_layer(mesh, cuts, *wholes, labels)
        if not is_last:  # so that a replica differs too
            own.to_local().clamp_(max=6)
        try:
            if is_linear:
                layer.linear_cross_entropy(hidden, weight, own, reduction=reduction)
            else:
                x = placed(wholes[0] @ wholes[1].T, mesh, [2 * (c == "classes") for c in cuts])
                layer.softmax_cross_entropy(x, own, reduction=reduction)
            message = ""
        except ValueError as error:
            message = str(error)
        if is_last:
            assert message.startswith("labels[5, 1] is 7; expected a whole number from 0 to 6")
        elif reduction != "none" or "rows" not in cuts:
            assert "failed on another rank" in message
        check(mesh, VARIANT["sce"].make((4, 5)), [1] * mesh.ndim)  # the ranks are still in step
