"""A call of cyloss.torch means the same however it is made: eager, compiled or exported."""

import inspect
import uuid
import weakref
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from support.catalog import SCORES_GRAD, VARIANT, VARIANTS, signed, weights

import cyloss
from cyloss._plan.view import View

torch = pytest.importorskip("torch")
layer = pytest.importorskip("cyloss.torch")
formulas = pytest.importorskip("support.torch_formulas")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
CompileCounter = pytest.importorskip("torch._dynamo.testing").CompileCounterWithBackend
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode
tree_leaves = torch.utils._pytree.tree_leaves
pytestmark = pytest.mark.torch_layer

LINEAR, NO_GRADIENT = "linear_cross_entropy", ("softmax_grad", "log_softmax_grad")
FUNCTIONS = [name for name in layer.__all__ if name.islower() and "fuse" not in name]
SMALL, LARGE = (6, 5), (700, 50)  # the second takes threads
X, Y = torch.tensor([[0.0, 1.0]]), torch.tensor([0])

# Between them, a function's cases have each of its options. Those that are floats change in a run.
CASES = {
    **{variant.id: (variant, {}) for variant in VARIANTS if variant.name != SCORES_GRAD},
    **{
        f"{id}-{'-'.join(options)}": (VARIANT[id], options)
        for id, options in [
            ("bce_hard", {"log_floor": -1.5, "label_smoothing": 0.1, "ignore_index": 0}),
            ("bce", {"weight": weights, "normalizer": 3.0, "reduction": "sum"}),
            ("bce", {"sample_weight": weights}),
            ("bcel", {"weight": weights, "label_smoothing": 0.1, "ignore_index": 1}),
            ("bcel", {"sample_weight": weights, "normalizer": 3.0, "reduction": "none"}),
            ("focal", {"alpha": 0.3, "log_floor": -1.5, "weight": weights, "normalizer": 3.0}),
            ("focal_labels", {"ignore_index": 255, "fg_num": 4.0, "reduction": "none"}),
            ("focal_labels", {"sample_weight": weights}),
            ("ce", {"log_floor": -3.0, "ignore_index": 1, "sample_weight": weights}),
            ("nll", {"ignore_index": 1, "sample_weight": weights}),
            ("sce", {"ignore_index": 1, "sample_weight": weights}),
            ("softmax_focal", {"ignore_index": 1, "sample_weight": weights}),
            *[(id, {"sample_weight": weights}) for id in ("kl", "distil", "entropy")],
            *[
                (id, {"normalizer": 3.0, "reduction": "none"})
                for id in ("ce", "nll", "sce", "softmax_focal", "kl", "distil", "entropy")
            ],
            ("scores", {"ignore_index": 1}),
            ("logsumexp", {"weights": signed, "return_sign": True, "keepdims": True}),
            *[(id, {"temperature": 0.7}) for id in ("softmax_grad", "log_softmax_grad")],
        ]
    },
    "linear": (VARIANT["sce_capped"]._replace(name=LINEAR), {"bias": signed, "normalizer": 3.0}),
    "linear-none": (
        VARIANT["sce_smooth"]._replace(name=LINEAR),
        {"reduction": "none", "ignore_index": 1, "sample_weight": weights},
    ),
    "linear-scores": (
        VARIANT["scores_capped"]._replace(name="linear_label_scores"),
        {"bias": signed, "ignore_index": 1},
    ),
}
each_case = pytest.mark.parametrize("id", CASES)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


class Case(torch.nn.Module):
    """A function of the prediction and of `numbers`, the options that are floats."""

    def __init__(self, id, shape=SMALL):
        super().__init__()
        variant, changes = CASES[id]
        call = variant.make(shape, np.float64)
        self.name, self.x = variant.name, torch.tensor(call.prediction)
        others, options = list(call.arrays[1:]), {**call.options, **changes}
        for key, maker in changes.items():
            if callable(maker):
                shapes = {"bias": shape[-1:], "sample_weight": variant.loss_shape(shape)}
                options[key] = maker(shapes.get(key, shape))
        if "ignore_index" in options and variant.has_labels:
            others[0] = np.where(others[0] < 0, options["ignore_index"], others[0])
        if self.name.startswith("linear"):
            others.insert(0, signed((shape[-1],) * 2) / 5)
            del options["axis"]
        self.others = [torch.tensor(each) for each in others]
        self.numbers = {key: each for key, each in options.items() if type(each) is float}
        self.options = {
            key: torch.tensor(each) if isinstance(each, np.ndarray) else each
            for key, each in options.items()
            if key not in self.numbers
        }
        self.function = getattr(
            layer, {"cross_entropy": "probability_"}.get(self.name, "") + self.name
        )

    def forward(self, x, numbers):
        return self.function(x, *self.others, **self.options, **numbers)

    def check(self, ours, numbers=None, given=None, **how):
        """`ours` gets `given`, which stands for `numbers`."""
        numbers = self.numbers if numbers is None else numbers
        x = self.x.clone().requires_grad_(self.name not in NO_GRADIENT)
        results = [
            ours(x, numbers if given is None else given),
            getattr(formulas, self.name)(x, *self.others, **self.options, **numbers),
        ]
        results = [list(each) if isinstance(each, tuple) else [each] for each in results]
        if x.requires_grad:
            count = 2 if "scores" in self.name else 1
            upstreams = list(torch.tensor(signed((count, *results[1][0].shape), 5)))
            for each, keywords in zip(results, (how, {})):
                each += torch.autograd.grad(each[:count], x, upstreams, **keywords)
        for result, right in zip(*results):
            floor = 1e-13 * right.abs().max().item()  # PyTorch's formulas cancel
            torch.testing.assert_close(result, right, rtol=1e-10, atol=floor)
        assert len(results[0]) == len(results[1])


def as_tensors(numbers):
    return {key: torch.tensor(each, dtype=torch.float64) for key, each in numbers.items()}


def scaled(numbers, factor):
    return {key: each * factor for key, each in numbers.items()}


def test_the_cases_have_every_option():
    covered = {name: set() for name in FUNCTIONS}
    for case in map(Case, CASES):
        covered[case.function.__name__] |= {*case.options, *case.numbers}
    for name, options in covered.items():
        parameters = inspect.signature(getattr(layer, name)).parameters.values()
        assert options == {each.name for each in parameters if each.default is not each.empty}, name


@each_case
@pytest.mark.parametrize("shape", [SMALL, LARGE], ids=str)
def test_eager(id, shape):
    case = Case(id, shape)
    case.check(case)
    case.check(case, given=as_tensors(case.numbers))
    case.check(case, create_graph=True)


@each_case
def test_compiled_with_options_that_change(id):
    case, counter = Case(id), CompileCounter("aot_eager")
    compiled = torch.compile(case, fullgraph=True, backend=counter)
    for factor in np.linspace(1, 0.5, 5).tolist():
        case.check(compiled, scaled(case.numbers, factor))
    assert counter.frame_count <= 2


@each_case
def test_traced_from_an_example_that_needs_no_gradient(id):
    case = Case(id)
    example, later = (case.x, as_tensors(case.numbers)), scaled(case.numbers, 0.9)
    for graph in torch.export.export(case, example).module(), make_fx(case)(*example):
        case.check(graph, later, as_tensors(later))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda module, x: make_fx(module, pre_dispatch=True)(x),
        lambda module, x: make_fx(module, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x),
        lambda module, x: torch.export.export(module, (x,), strict=True).module(),
        lambda module, x: torch.export.export(module, (x,)).run_decompositions().module(),
        lambda module, x: torch.jit.trace(module, x),
    ],
    ids=["pre-dispatch", "symbolic", "strict", "decomposed", "jit"],
)
def test_other_tracers(trace):
    class Step(torch.nn.Module):
        def forward(self, v):
            head = layer.linear_cross_entropy(v, torch.eye(2), Y, temperature=0.5)
            return layer.softmax_cross_entropy(v, Y) + head + v.sum()

    for example in X, X.clone().requires_grad_():
        v = torch.zeros(1, 2, requires_grad=True)
        trace(Step(), example)(v).backward()
        assert v.grad.tolist() == [[-0.5, 2.5]]


@pytest.mark.parametrize("option", ["temperature", "normalizer"])
def test_a_schedule_of_a_thousand_numbers(option):
    counter, x = CompileCounter("inductor"), X.double().requires_grad_()

    @torch.compile(fullgraph=True, backend=counter)
    def step(s):
        return s * layer.softmax_cross_entropy(x, Y, **{option: 1 + s})

    for s in np.linspace(1, 4, 1000).tolist():
        values = step(s), s * formulas.softmax_cross_entropy(x, Y, **{option: 1 + s})
        torch.testing.assert_close(*values, rtol=1e-13, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in values))
    assert counter.frame_count <= 3


@pytest.mark.parametrize(
    ("option", "make"),
    [
        ("normalizer", int),
        ("normalizer", lambda n: torch.tensor([n])),
        ("normalizer", lambda n: torch.tensor([[n]], dtype=torch.bfloat16)),
        ("normalizer", lambda n: np.array([n], np.uint8)),
        ("temperature", np.float64),
        ("temperature", np.float32),
        ("temperature", lambda n: torch.tensor(float(n))),
        ("ignore_index", int),
    ],
)
def test_each_kind_of_number_eager_and_compiled(option, make):
    x, labels = torch.tensor(signed((4, 3))), torch.tensor([0, 1, 2, 1])

    def step(number):
        return layer.softmax_cross_entropy(x, labels, **{option: number})

    counter = CompileCounter("aot_eager")
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for n in range(1, 13):
        right = formulas.softmax_cross_entropy(x, labels, **{option: n})
        torch.testing.assert_close([step(make(n)), compiled(make(n))], [right] * 2)
    assert counter.frame_count <= 3


def test_a_list_that_changes_never_goes_stale():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(s):
        return s * layer.logsumexp(torch.zeros(2), weights=[1.0, s])

    for s in 1.0, 2.0, 3.0, 4.0:
        assert step(s).item() == pytest.approx(s * np.log1p(s))


def eager_and_compiled(function):
    return function, torch.compile(function, fullgraph=True, backend="aot_eager")


def gradient_of(function, values, dtype=torch.float32):
    x = torch.tensor(values, dtype=dtype, requires_grad=True)
    return torch.autograd.grad(function(x), x)[0].tolist()


def test_a_weighted_logsumexp_keeps_the_digits_of_its_gradient():
    for function in eager_and_compiled(lambda v: layer.logsumexp(v, weights=[1, 3])):
        assert gradient_of(function, [1e8, 1e8]) == [0.25, 0.75]
    mask = torch.tensor([True, False, True])
    for function in eager_and_compiled(lambda v: layer.logsumexp(v, weights=mask)):
        assert gradient_of(function, [2, np.nan, 2]) == [0.5, 0, 0.5]


@pytest.mark.parametrize(
    "id",
    [
        "logsumexp",
        "logsumexp_weighted",
        "softmax",
        "log_softmax",
        "sigmoid",
        "log_sigmoid",
        "sce-normalizer-reduction",
    ],
)
@pytest.mark.parametrize("filler", [-np.inf, np.nan])
def test_a_row_that_is_not_used_has_no_gradient(id, filler):
    case = Case(id)
    case.x[1:] = filler
    gradient = np.array(gradient_of(lambda x: case(x, {})[0].square().sum(), case.x.tolist()))
    assert np.isfinite(gradient[0]).all() and gradient[0].any() and not gradient[1:].any()


@pytest.mark.parametrize("rows", [1, 20000])
def test_a_loss_that_is_dropped_has_no_gradient(rows):
    labels = Y.repeat(rows)
    for loss in (
        lambda v: layer.softmax_cross_entropy(v, labels),
        lambda v: layer.linear_cross_entropy(v, torch.eye(2), labels),
    ):
        assert not np.any(gradient_of(lambda v, f=loss: f(v).nan_to_num(), [[np.nan, 0]] * rows))


@each_case
def test_the_traced_and_the_direct_way_save_the_same_tensors(id):
    def saved_under(mode):
        saved, x = [], case.x.clone().requires_grad_()
        with mode, torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            case(x, case.numbers)
        return saved

    case = Case(id)
    case.options = dict(reversed(case.options.items()))
    direct, traced = saved_under(nullcontext()), saved_under(FlopCounterMode(display=False))
    assert direct
    torch.testing.assert_close(direct, traced, rtol=0, atol=0)


@each_case
def test_every_input_may_be_resized_afterwards(id):
    case = Case(id)
    x, numbers = case.x.requires_grad_(case.name not in NO_GRADIENT), as_tensors(case.numbers)
    result = tree_leaves(case(x, numbers))[0]
    upstream = torch.ones_like(result)
    if x.requires_grad:
        result.backward(upstream)
    for each in tree_leaves([x, upstream, numbers, case.others, case.options]):
        assert not torch.is_tensor(each) or each.untyped_storage().resizable()


def test_tensors_whose_memory_does_not_hold_their_values():
    negated = torch.complex(X, -X).conj().imag
    assert negated.is_neg() and torch.equal(layer.sigmoid(negated) > 0.5, X > 0)
    assert gradient_of(lambda v: layer.softmax_cross_entropy(v, Y).sgn(), [[0, 1]]) == [[0, 0]]


@pytest.mark.parametrize("id", ["sce", "linear"])
def test_a_kept_loss_holds_no_tensor_after_backward(torch_device, id):
    case, saved = Case(id), []
    case.others = [each.to(torch_device) for each in case.others]

    def keep(tensor):
        copy = tensor.clone()
        saved.append(weakref.ref(copy))
        return copy

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = case(case.x.to(torch_device).requires_grad_(), {})
    loss.backward()
    assert saved and not any(each() is not None for each in saved)
    held = tree_leaves(vars(loss.grad_fn))
    assert not any(isinstance(each, (torch.Tensor, np.ndarray, View)) for each in held)


def test_a_masked_array_is_refused():
    x, masked = torch.tensor([[0.0, 0], [9, 0]]), np.ma.array([0, 1], mask=[0, 1])
    for function in (
        lambda: layer.softmax_cross_entropy(x, masked),
        lambda: layer.softmax_cross_entropy(x, [0, 1], sample_weight=masked),
        lambda: layer.logsumexp(x, weights=[masked, masked]),
    ):
        for call in function, torch.compile(function, backend="eager"):
            with pytest.raises(TypeError, match="is a masked array"):
                call()


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, bytearray])
def test_an_array_may_be_reused_before_backward(kind):
    x, factors = torch.zeros(2, 2, requires_grad=True), kind([1, 3])
    loss = layer.softmax_cross_entropy(x, (0, 1), sample_weight=factors)
    factors[1] = 0
    loss.backward()
    assert x.grad.tolist() == [[-0.125, 0.125], [0.375, -0.375]]


@pytest.mark.parametrize("id", ["distil", "kl", "sce_smooth", "logsumexp_weighted", "linear"])
def test_tensors_from_inference_mode(id):
    case = Case(id)
    plain = Case(id)
    with torch.inference_mode():
        case.others = [each.clone() for each in case.others]
        case.options = {k: v.clone() if torch.is_tensor(v) else v for k, v in case.options.items()}
    plain.check(case)
    plain.check(case, create_graph=True)


def test_a_compiled_step_may_log_what_has_no_gradient():
    def step(v):
        return layer.softmax_cross_entropy(v, Y), layer.softmax_grad(v, v.detach())

    for function in eager_and_compiled(step):
        assert gradient_of(lambda v, f=function: f(v)[0], [[0, 0]]) == [[-0.5, 0.5]]
        with pytest.raises(NotImplementedError, match="^y requires a gradient"):
            gradient_of(lambda v, f=function: f(v)[1].sum(), [[0, 0]])


def test_the_compiler_keeps_the_operators_out_of_its_cuda_graphs():
    """They read their numbers on the host, which a replay would not do again."""
    for name in FUNCTIONS:
        for operator in (
            getattr(torch.ops.cyloss, name),
            getattr(torch.ops.cyloss, f"{name}_backward"),
        ):
            assert torch.Tag.cudagraph_unsafe in operator.default.tags


def test_the_compilers_cache_tells_releases_apart(monkeypatch):
    """It would otherwise run the backward graph that an earlier release traced."""
    counts = torch._dynamo.utils.counters["aot_autograd"]

    def is_found(revision):
        monkeypatch.setattr(layer._autograd, "REVISION", revision)
        torch.compiler.reset()
        hits = counts["autograd_cache_hit"]
        step = torch.compile(lambda v: layer.softmax_cross_entropy(v, Y))
        assert gradient_of(step, [[0, 0]]) == [[-0.5, 0.5]]
        return counts["autograd_cache_hit"] > hits

    old, new = uuid.uuid4().hex, uuid.uuid4().hex
    assert [is_found(old), is_found(old), is_found(new)] == [False, True, False]


def test_torch_func_is_refused_by_name():
    def loss(v):
        return layer.softmax_cross_entropy(v, Y[0])

    func = torch.func
    for transformed in func.vmap(func.grad(loss)), func.vmap(loss), func.jacfwd(loss):
        with pytest.raises(NotImplementedError, match="torch.func"):
            transformed(X)


def test_the_name_of_pytorchs_cross_entropy_is_not_taken():
    with pytest.raises(AttributeError, match="softmax_cross_entropy takes logits.*probability_cr"):
        layer.cross_entropy  # noqa: B018
    p = torch.tensor([[0.9, 0.1]], dtype=torch.float64)
    assert layer.probability_cross_entropy(p, Y).item() == cyloss.cross_entropy(p, Y)
