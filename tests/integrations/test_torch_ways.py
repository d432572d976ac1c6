"""Each way of using PyTorch's loss modules gives the same result with ours."""

import io
import pickle
from contextlib import nullcontext

import pytest
from support.catalog import signed, weights

torch = pytest.importorskip("torch")
layer = pytest.importorskip("cyloss.torch")
formulas = pytest.importorskip("support.torch_formulas")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode
func, functional, forward_ad = torch.func, torch.autograd.functional, torch.autograd.forward_ad
pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]

X = torch.tensor(signed((6, 4)))
LABELS, SOFT = torch.tensor([0, 3, -100, 1, 2, 1]), X.flip(0).softmax(1)
PER_CLASS = torch.tensor(weights(4) + 1)
CASES = {
    "labels": ("CrossEntropyLoss", LABELS, {}),
    "smoothed": ("CrossEntropyLoss", LABELS, {"weight": PER_CLASS, "label_smoothing": 0.1}),
    "soft": ("CrossEntropyLoss", SOFT, {"weight": PER_CLASS, "reduction": "none"}),
    "binary": ("BCEWithLogitsLoss", SOFT, {"pos_weight": PER_CLASS}),
    "binary-none": ("BCEWithLogitsLoss", SOFT, {"weight": PER_CLASS, "reduction": "none"}),
}
WAYS = {}


def way(function):
    """Adds a function of a module, logits that need a gradient, and their targets."""
    WAYS[function.__name__] = function
    return function


class Model(torch.nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.criterion = criterion

    def forward(self, x, target):
        return self.criterion(x.tanh(), target)


def total(module, target):
    """A scalar function of the logits, whose upstream gradient depends on them too."""
    return lambda x: module(x, target).square().sum()


def with_gradient(module, x, target):
    loss = module(x, target)
    return loss, torch.autograd.grad(loss.square().sum(), x)


@way
def func_grad(module, x, target):
    return func.grad_and_value(total(module, target))(x)


@way
def vmap(module, x, target):
    batch, targets = torch.stack([x, 2 * x]), torch.stack([target, target.flip(0)])
    return func.vmap(module)(batch, targets), func.vmap(module, (None, 0))(x, targets)


@way
def per_sample_gradients(module, x, target):
    return func.vmap(func.grad(lambda v, t: module(v[None], t[None]).sum()))(x[3:], target[3:])


@way
def func_hessian(module, x, target):
    return func.hessian(total(module, target))(x)


@way
def functionalize(module, x, target):
    return func.functionalize(module)(x.detach(), target)


@way
def functional_call(module, x, target):
    buffers = {name: 2 * each for name, each in module.named_buffers()}
    return func.functional_call(module, buffers, (x, target))


@way
def compiled_func_grad(module, x, target):
    return torch.compile(func.grad(total(module, target)), fullgraph=True, backend="aot_eager")(x)


@way
def forward_mode(module, x, target):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()), target)))


@way
def forward_mode_after_the_loss(module, x, target):
    with forward_ad.dual_level():
        scale = forward_ad.make_dual(x.new_tensor(2), x.new_tensor(3))
        (gradient,) = torch.autograd.grad((scale * module(x, target)).sum(), x)
        return tuple(forward_ad.unpack_dual(gradient))


@way
def gradient_penalty(module, x, target):
    seen = []
    x.register_hook(seen.append)
    (gradient,) = torch.autograd.grad(total(module, target)(x), x, create_graph=True)
    return gradient, torch.autograd.grad(gradient.square().sum(), x), seen


@way
def gradient_penalty_under_a_mode(module, x, target):
    with torch.device("cpu"):
        return gradient_penalty(module, x, target)


@way
def third_derivative(module, x, target):
    result = total(module, target)(x)
    for _ in range(3):
        result = torch.autograd.grad(result, x, create_graph=True)[0].sin().sum()
    return result


@way
def batched_gradients(module, x, target):
    loss = module(x, target)
    upstreams = torch.tensor(signed((3, *loss.shape), 5))
    return torch.autograd.grad(loss, x, upstreams, is_grads_batched=True)


@way
def vmap_of_a_backward_pass(module, x, target):
    loss = module(x, target)
    upstreams = torch.tensor(signed((3, *loss.shape), 5))
    return func.vmap(lambda each: torch.autograd.grad(loss, x, each))(upstreams)


@way
def vectorized_hessian(module, x, target):
    return functional.hessian(total(module, target), x, vectorize=True)


@way
def checkpoint_under_a_mode(module, x, target):
    with FlopCounterMode(display=False):
        loss = checkpoint(module, x, target, use_reentrant=False)
    return loss, torch.autograd.grad(loss.sum(), x)


@way
def fx(module, x, target):
    graphs = [torch.fx.symbolic_trace(each) for each in (module, Model(module))]
    return [with_gradient(pickle.loads(pickle.dumps(each)), x, target) for each in graphs]


@way
def export(module, x, target):
    program = torch.export.export(Model(module), (x, target))
    assert "ops.cyloss" not in program.graph_module.code  # so it runs without cyloss
    return with_gradient(program.module(), x, target.flip(0))


@way
def jit_trace(module, x, target):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Model(module), (x, target)), file)
    return with_gradient(torch.jit.load(io.BytesIO(file.getvalue())), x, target.flip(0))


def run_onnx(serialized, x, target):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator(serialized)
    return evaluator.run(None, dict(zip(evaluator.input_names, [x.numpy(), target.numpy()])))


@way
def onnx(module, x, target):
    pytest.importorskip("onnxscript")
    inputs = x.detach().float(), target.float() if target.is_floating_point() else target
    program = torch.onnx.export(Model(module).float().eval(), inputs, verbose=False)
    return run_onnx(program.model_proto.SerializeToString(), *inputs)


@way
def onnx_by_torchscript(module, x, target):
    pytest.importorskip("onnx")
    inputs = x.detach().float(), target.float() if target.is_floating_point() else target
    torch.onnx.export(Model(module).float(), inputs, file := io.BytesIO(), dynamo=False)
    return run_onnx(file.getvalue(), *inputs)


@way
def nested(module, x, target):
    module.weight, offsets = None, torch.tensor([0, 2, 6])
    parts = (torch.nested.nested_tensor_from_jagged(each, offsets) for each in (x, target))
    return module(*(each.transpose(1, 2) for each in parts)).values()


@way
def sparse_targets(module, x, target):
    module.weight = None
    return module(x, target.to_sparse())


@way
def meta(module, x, target):
    loss = module.to("meta")(x.to("meta"), target.to("meta"))
    return torch.zeros_like(loss, device="cpu")


@pytest.fixture(scope="module", autouse=True)
def lazy_device():
    """A device for which cyloss has no kernels, and which needs no hardware."""
    pytest.importorskip("torch._lazy.ts_backend").init()


@way
def another_device(module, x, target):
    loss = module.to("lazy")(x.to("lazy"), target.to("lazy")).cpu()
    return loss, torch.autograd.grad(loss.sum(), x)


@way
def a_wrapper_subclass(module, x, target):
    TwoTensor = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor
    loss = module(TwoTensor(x.detach(), 2 * x.detach()), target)
    return loss.a, loss.b


@way
def resized_afterwards(module, x, target):
    with torch.no_grad():
        module(x, target)
    results = with_gradient(module, x, target)
    for each in x, target, *module.buffers():
        each.untyped_storage().resize_(0)
    return results


# PyTorch's own modules serve only these cases in these ways.
ONLY = {
    "vmap": ["labels", "soft", "binary", "binary-none"],
    "nested": ["soft"],
    "sparse_targets": ["soft"],
    "onnx_by_torchscript": ["labels", "binary"],
    "onnx": ["labels", "binary"],  # and the others would take seconds each
}


def run(way, library, case):
    name, target, options = CASES[case]
    options = {
        key: each.clone() if torch.is_tensor(each) else each for key, each in options.items()
    }
    torch.compiler.reset()
    return WAYS[way](getattr(library, name)(**options), X.clone().requires_grad_(), target.clone())


@pytest.mark.parametrize(
    ("way", "case"), [(way, case) for way in WAYS for case in ONLY.get(way, CASES)]
)
def test_each_way_gives_pytorchs_result(way, case):
    ours, theirs = run(way, layer, case), run(way, torch.nn, case)
    tolerance = 1e-6 if "onnx" in way else 1e-11
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=1e-14)  # its formulas cancel


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_wholly_ignored_batch_gives_zero_in_each_way(smoothing):
    module, x = layer.CrossEntropyLoss(label_smoothing=smoothing), X.clone().requires_grad_()
    for way in func_grad, gradient_penalty, export:
        results = torch.utils._pytree.tree_leaves(way(module, x, torch.full((6,), -100)))
        assert not any(each.any() for each in results)


def test_a_gpu_without_pycuda_gets_pytorchs_loss(monkeypatch):
    fake = pytest.importorskip("torch._subclasses.fake_tensor").FakeTensorMode
    monkeypatch.setattr(layer._modules, "_is_ordinary", lambda x: True)
    with fake():
        x = torch.empty(2, 3, device="cuda")
    for is_available in False, True:
        monkeypatch.setattr(layer._modules, "_gpu_is_available", lambda is_so=is_available: is_so)
        assert layer._modules._kernels_serve(x, None) == is_available


class Function(torch.nn.Module):
    def forward(self, x, target):
        return layer.softmax_cross_entropy(x, target, axis=1, reduction="none")


@pytest.mark.parametrize(
    ("way", "cause"),
    [
        (func_grad, "torch.func"),
        (vmap, "torch.func"),
        (vmap_of_a_backward_pass, "torch.func"),
        (forward_mode, "forward-mode"),
        (forward_mode_after_the_loss, "forward-mode"),
        (gradient_penalty, "second derivative"),
        (batched_gradients, "is_grads_batched"),
        (fx, "torch.fx"),
        (onnx_by_torchscript, "ONNX"),
        (nested, "nested tensors"),
        (sparse_targets, "sparse"),
        (another_device, "is on lazy"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_function_names_what_it_refuses(way, cause):
    with pytest.raises(NotImplementedError, match=cause):
        way(Function(), X.clone().requires_grad_(), SOFT)


def test_the_newer_exporter_to_onnx_names_the_function():
    with pytest.raises(
        torch.onnx.OnnxExporterError, match="No ONNX function.*cyloss.softmax_cross"
    ):
        onnx(Function(), X, SOFT)


@pytest.mark.parametrize("forward_is_traced", [True, False])
def test_a_checkpoint_may_recompute_in_the_other_way(forward_is_traced):
    """The two arrays of weights have one shape, so a checkpoint would not notice a swap."""
    weight, options = torch.eye(4).double().requires_grad_(), {"normalizer": torch.tensor(3)}
    options.update(sample_weight=PER_CLASS.flip(0), class_weight=PER_CLASS, z_loss=0.1)

    def step(x):
        fused = layer.linear_cross_entropy(x, weight, LABELS[:4], **options)
        return fused * layer.softmax_cross_entropy(x, LABELS[:4], **options)

    x, modes = X[:4].clone().requires_grad_(), [FlopCounterMode(display=False), nullcontext()]
    with modes[not forward_is_traced]:
        loss = checkpoint(step, x, use_reentrant=False)
    with modes[forward_is_traced]:
        gradients = torch.autograd.grad(loss, (x, weight))
    right = formulas.linear_cross_entropy(x, weight, LABELS[:4], **options)
    right = right * formulas.softmax_cross_entropy(x, LABELS[:4], **options)
    torch.testing.assert_close(gradients, torch.autograd.grad(right, (x, weight)))
