"""cyloss.torch: the catalog's values and gradients under autograd, and what PyTorch asks of it."""

import inspect
import pickle
import runpy

import numpy as np
import pytest
from support import catalog, reference
from support.catalog import (
    FLOATS,
    LINEAR_NAMES,
    LOSSES,
    PUBLIC_NAMES,
    SCORES_GRAD,
    VARIANT,
    each_dtype,
    each_variant,
    signed,
)
from support.checks import assert_between, expected, is_reduced

import cyloss

torch = pytest.importorskip("torch")
F = torch.nn.functional
layer = pytest.importorskip("cyloss.torch")
from support.torch_calls import NO_GRADIENT, RENAMED, array, tensor  # noqa: E402

pytestmark = pytest.mark.torch_layer

VARIANTS = [each for each in catalog.VARIANTS if each.name != SCORES_GRAD]  # autograd calls that
DIFFERENTIABLE = [variant for variant in VARIANTS if variant.name not in NO_GRADIENT]
ONE_OF_EACH = list({variant.name: variant for variant in VARIANTS}.values())
SHAPE = 3, 4, 5


def as_function(call):
    """Of the prediction alone, and that prediction."""
    others = [tensor(each) for each in call.arrays[1:]]
    options = {key: tensor(each) for key, each in call.options.items() if key != "grad_output"}
    function = getattr(layer, RENAMED.get(call.name, call.name))
    return lambda x: function(x, *others, **options), tensor(call.prediction).requires_grad_()


def linear_call(dtype=torch.float64):
    shapes = (2, 3, 4), (5, 4), (5,)
    hidden, weight, bias = (torch.tensor(signed(shape), dtype=dtype) for shape in shapes)
    labels = torch.tensor([[0, 4, -100], [2, 2, 1]])
    return hidden.requires_grad_(), weight.requires_grad_(), labels, bias.requires_grad_()


def test_it_has_the_names_and_keywords_of_cyloss():
    names = [*PUBLIC_NAMES, *LINEAR_NAMES]
    others = {"BCEWithLogitsLoss", "CrossEntropyLoss", "fuse_causal_lm_loss"}
    assert {*layer.__all__} == {RENAMED.get(name, name) for name in names} | others
    for name in names:
        function = getattr(layer, RENAMED.get(name, name))
        whole = inspect.signature(getattr(cyloss, name)).parameters
        kept = [each for key, each in whole.items() if key not in ("out", "device", "stream")]
        assert list(inspect.signature(function).parameters.values()) == kept
        assert pickle.loads(pickle.dumps(function)) is function
    x = torch.zeros(2, 3)
    for arguments, keywords in [((), {}), ((x,), {"out": x}), ((x, 0), {"axis": 0})]:
        with pytest.raises(TypeError, match=r"^softmax\(\)"):
            layer.softmax(*arguments, **keywords)
    with pytest.raises(TypeError, match="x is a ndarray; expected a tensor"):
        layer.softmax(x.numpy())


@each_variant(LOSSES)
@each_dtype(FLOATS)
def test_a_loss_and_its_gradient_are_within_the_bound(variant, dtype):
    upstream = np.round(8 * signed(variant.loss_shape(SHAPE, 1))) / 8  # exact in any dtype
    for reduction, grad_output in ("mean", np.float32(4096)), ("none", upstream):
        call = variant.make(SHAPE, dtype, 1, reduction=reduction, grad_output=grad_output)
        function, x = as_function(call)
        (low, high), gradients = expected(call)
        if is_reduced(call):  # a tensor of the working precision
            low, high = (
                end.astype(reference.working_dtype(call.prediction)) for end in (low, high)
            )
        for held in x, x.detach().transpose(0, 2).contiguous().transpose(0, 2).requires_grad_():
            value = function(held)
            assert str(value.dtype) == f"torch.{low.dtype.name}"
            assert_between(array(value, low.dtype), (low, high), "value")
            value.backward(torch.tensor(grad_output).to(value.dtype))
            assert_between(array(held.grad, dtype), gradients, "gradient")


@each_variant([variant for variant in VARIANTS if not variant.is_loss])
@each_dtype(FLOATS)
def test_a_function_is_within_the_bound(variant, dtype):
    call = variant.make(SHAPE, dtype, 1)
    function, x = as_function(call)
    result, ends = function(x), expected(call)[0]
    result = (
        torch.stack([each.double() for each in result])
        if type(result) is not torch.Tensor
        else result
    )
    assert_between(array(result, ends[0].dtype), ends, "result")


@each_variant([VARIANT["scores_grad"], VARIANT["scores_grad_capped"]])
@each_dtype(FLOATS)
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=str)
def test_the_gradient_of_the_scores_is_within_the_bound(variant, dtype, used):
    call, names = variant.make(SHAPE, dtype, 1), ("d_log_prob", "d_entropy")
    upstreams = [call.options.pop(name) for name in names]
    function, x = as_function(call._replace(name="label_scores"))
    scores = function(x)
    assert not scores.rank.requires_grad
    sum((scores[i] * tensor(upstreams[i])).sum() for i in used).backward()
    ends = expected(call.but(**{names[i]: upstreams[i] for i in used}))[0]
    assert_between(array(x.grad, dtype), ends, "gradient")


@each_variant([variant for variant in DIFFERENTIABLE if "shift_floor" not in variant.options])
def test_gradcheck(variant):
    options = {"reduction": "none"} if variant.is_loss else {}
    assert torch.autograd.gradcheck(*as_function(variant.make((2, 3), np.float64, **options)))


@pytest.mark.parametrize("axis", [None, (0, 2), 1])
def test_gradcheck_over_axes(axis):
    x, weights = torch.tensor(signed((2, 3, 2)), requires_grad=True), torch.tensor([1.0, -0.5])
    for function in (
        lambda x: layer.log_softmax(x, axis, temperature=2),
        lambda x: layer.logsumexp(x, axis, keepdims=True),
        lambda x: layer.logsumexp(x, axis, weights=weights, return_sign=True)[0],
    ):
        assert torch.autograd.gradcheck(function, x)


def test_the_gradients_of_far_tails_and_dropped_terms():
    x = torch.tensor([-60.0, 60.0], requires_grad=True)
    for function, slopes in (
        (layer.sigmoid, [np.exp(-60)] * 2),
        (layer.log_sigmoid, [1, np.exp(-60)]),
    ):
        np.testing.assert_allclose(torch.autograd.grad(function(x).sum(), x)[0], slopes, rtol=1e-5)
    x = torch.tensor([np.nan, 3.0], requires_grad=True)
    assert torch.autograd.grad(layer.logsumexp(x, weights=[0, 1]), x)[0].tolist() == [0, 1]


def operator_call(function, *arguments):
    """The first of cyloss's operators that a call reaches, with its arguments."""
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "cyloss":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    with Recorder():
        function(*arguments)
    return calls[0]


@each_variant(ONE_OF_EACH)
def test_opcheck(variant):
    options = {"reduction": "none"} if variant.is_loss else {}
    function, x = as_function(variant.make(SHAPE, np.float32, 1, **options))
    x = x.detach().transpose(0, 2).contiguous().transpose(0, 2)
    torch.library.opcheck(*operator_call(function, x.requires_grad_(variant in DIFFERENTIABLE)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_opcheck_and_gradcheck_of_the_linear_loss(reduction):
    def function(*arguments):
        return layer.linear_cross_entropy(*arguments, reduction=reduction, label_smoothing=0.1)

    assert torch.autograd.gradcheck(function, linear_call())
    torch.library.opcheck(*operator_call(function, *linear_call(torch.bfloat16)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_linear_loss_computes_only_what_is_required(monkeypatch, reduction):
    asked, run = [], layer._rules.run_layer

    def recorded(function, given, method, wanted):
        if method:
            asked.append(tuple(wanted))
        return run(function, given, method, wanted)

    monkeypatch.setattr(layer._rules, "run_layer", recorded)
    hidden, weight, labels, bias = linear_call()
    arguments = hidden, weight.detach(), labels, bias
    with torch.no_grad():
        layer.linear_cross_entropy(*arguments, reduction=reduction)
    assert asked == []
    (3 * layer.linear_cross_entropy(*arguments, reduction=reduction)).sum().backward()
    assert asked == [("hidden", "bias")]
    logits = F.linear(hidden, weight, bias).transpose(1, 2)
    unfused = 3 * F.cross_entropy(logits, labels, reduction=reduction).sum()
    torch.testing.assert_close(
        (hidden.grad, bias.grad), torch.autograd.grad(unfused, (hidden, bias))
    )


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_compile(backend):
    def ours(hidden, weight, labels, bias):
        logits, tokens = F.linear(hidden, weight, bias), (labels != -100).sum()
        return (
            layer.softmax_cross_entropy(logits[:, :-1], labels[:, 1:], normalizer=tokens)
            + layer.linear_cross_entropy(hidden, weight, labels, bias=bias)
            + layer.sigmoid_focal_loss(logits, 1, alpha=[0.5] * 5, gamma=0, normalizer=len(labels))
            + layer.logsumexp(layer.softmax(logits, 1), (0, 2)).sum()
            + layer.label_scores(logits.detach(), labels).log_prob.sum()
        )

    def theirs(hidden, weight, labels, bias):
        logits, tokens = F.linear(hidden, weight, bias), (labels != -100).sum()
        by_class = logits.transpose(1, 2)
        return (
            F.cross_entropy(by_class[..., :-1], labels[:, 1:], reduction="sum") / tokens
            + F.cross_entropy(by_class, labels)
            - 0.5 * F.logsigmoid(logits).sum() / len(labels)
            + logits.softmax(1).logsumexp((0, 2)).sum()
            - F.cross_entropy(by_class.detach(), labels, reduction="sum")
        )

    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    hidden, weight, labels, bias = linear_call()
    for copies in [1] if backend == "inductor" else [1, 2, 3]:  # the later shapes are symbolic
        batch = hidden.detach().repeat(copies, 1, 1).requires_grad_()
        values = [f(batch, weight, labels.repeat(copies, 1), bias) for f in (compiled, theirs)]
        torch.testing.assert_close(*values)
        torch.testing.assert_close(*(torch.autograd.grad(v, (batch, weight, bias)) for v in values))


def test_autocast_and_no_copy_of_the_logits(torch_device):
    hidden, weight, labels, bias = (each.to(torch_device) for each in linear_call(torch.float32))
    saved = []
    with torch.autocast(torch_device, torch.bfloat16):
        logits = F.linear(hidden, weight, bias)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            ours = layer.softmax_cross_entropy(logits, labels)
        theirs = F.cross_entropy(logits.transpose(1, 2), labels)
    assert [each.data_ptr() for each in saved] == [logits.data_ptr(), labels.data_ptr()]
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(v, logits, retain_graph=True) for v in (ours, theirs))
    torch.testing.assert_close(*gradients)


@each_variant([VARIANT[name] for name in ("sce", "bcel", "softmax", "logsumexp")])
def test_no_grad_and_retain_graph(variant):
    function, x = as_function(variant.make(SHAPE))
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert not function(x).requires_grad
    value = function(x).square().sum()
    value.backward(retain_graph=True)
    once = x.grad.clone()
    value.backward()
    assert once.any() and torch.equal(x.grad, 2 * once)


@each_variant(LOSSES)
@each_dtype(FLOATS)
def test_a_first_backward_pass_has_the_bits_of_a_second(variant, dtype):
    """Only the first uses the forward pass's work: a small loss's gradient, or a GPU's scales."""
    function, x = as_function(variant.make(SHAPE, dtype, axis=1))
    for upstream in 1, 3:
        loss = function(x)
        passes = [torch.autograd.grad(upstream * loss, x, retain_graph=True)[0] for _ in range(2)]
        assert torch.equal(*passes)
        assert passes[0].data_ptr() != passes[1].data_ptr()
    assert torch.equal(loss, function(x.detach()))


def test_compiled_autograd():
    function, x = as_function(VARIANT["sce_smooth"].make(SHAPE, axis=1))
    loss, compiler = function(x), torch.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward()
    assert_between(
        x.grad.numpy(), expected(VARIANT["sce_smooth"].make(SHAPE, axis=1))[1], "gradient"
    )


@pytest.mark.parametrize("classes", [3, 30000])
def test_a_change_before_backward_is_noticed(torch_device, classes):
    x = torch.zeros(2, classes, requires_grad=True, device=torch_device)
    labels = torch.tensor([0, 1], device=torch_device)
    loss = layer.softmax_cross_entropy(x, labels)
    labels += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_numpy_array_may_be_reused_before_backward():
    x, labels = torch.zeros(2, 2, requires_grad=True), np.array([1, 0])[::-1]
    loss = layer.softmax_cross_entropy(x, labels)
    labels[:] = 1
    loss.backward()
    assert x.grad.tolist() == [[-0.25, 0.25], [0.25, -0.25]]


@each_variant([variant for variant in ONE_OF_EACH if variant in DIFFERENTIABLE])
def test_a_second_derivative_raises(variant):
    function, x = as_function(variant.make(SHAPE))
    result = function(x).entropy if variant.name == "label_scores" else function(x)
    (gradient,) = torch.autograd.grad(result.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{variant.name} has no second derivative"):
        (gradient.square().sum() + x.sum()).backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        function(torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x)))


def test_a_second_derivative_of_the_linear_loss_raises():
    hidden, *others = linear_call()
    loss = layer.linear_cross_entropy(hidden, *others)
    (gradient,) = torch.autograd.grad(loss, hidden, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        (gradient.square().sum() + hidden.sum()).backward()


def test_a_gradient_that_it_lacks_raises():
    x, learned = torch.zeros(2, 3), torch.full((2, 3), 0.5, requires_grad=True)
    for name, result in [
        ("targets", layer.binary_cross_entropy_with_logits(x, learned)),
        ("teacher_logits", layer.distillation_loss(x, learned)),
        ("sample_weight", layer.softmax_entropy(x, sample_weight=learned[:, 0])),
        ("temperature", layer.softmax(x, temperature=learned.sum())),
        ("weights", layer.logsumexp(x, weights=learned)),
        ("temperature", layer.label_scores(x, [0, 1], temperature=learned.sum()).entropy),
        ("y", layer.softmax_grad(learned, x)),
    ]:
        with pytest.raises(NotImplementedError, match=f"^{name} requires a gradient"):
            result.sum().backward()


def test_bad_input_raises_as_in_cyloss_or_gives_nan_on_a_gpu(pytestconfig):
    arguments = torch.zeros(2, 3), torch.tensor([0, 3])
    if pytestconfig.getoption("cuda"):
        assert layer.softmax_cross_entropy(*arguments).isnan()
        return
    with pytest.raises(ValueError, match=r"labels\[1\] is 3; expected a whole number from 0 to 2"):
        layer.softmax_cross_entropy(*arguments)


def test_an_older_pytorch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cu124"))
    with pytest.raises(ImportError, match=r"needs PyTorch 2.8 or later, but this is 2.6.0\+cu124"):
        runpy.run_path(layer.__file__)


@each_dtype([*FLOATS, np.int8, np.int64, np.bool_])
def test_a_tracer_is_told_the_planners_precision(dtype):
    x = tensor(np.zeros((2, 3), dtype))
    assert layer.logsumexp(x.to("meta")).dtype is layer.logsumexp(x).dtype
