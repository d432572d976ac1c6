"""The modules of cyloss.torch give the results of PyTorch's own."""

import copy
import inspect
import itertools
import pickle

import pytest
from support.catalog import REDUCTIONS, each_dtype, signed, weights

torch = pytest.importorskip("torch")
layer = pytest.importorskip("cyloss.torch")
pytestmark = pytest.mark.torch_layer

CE, BCE = "CrossEntropyLoss", "BCEWithLogitsLoss"
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def tensor(array, dtype="float32"):
    return torch.tensor(array).to(getattr(torch, dtype))


def labels_for(shape, classes, ignored=-100):
    labels = torch.randint(classes, shape, generator=torch.Generator().manual_seed(0))
    labels.view(-1)[2::3] = ignored
    return labels


def compare(name, x, target, wrap=lambda module: module, **options):
    """Compares the loss, its shape and its dtype, and the gradients."""
    results, x = [], x.detach()
    for module in wrap(getattr(layer, name)(**options)), getattr(torch.nn, name)(**options):
        loss = module(x.requires_grad_(), target)
        inputs = [each for each in (x, target) if each.requires_grad]
        upstream = torch.tensor(signed(loss.shape, 7)).to(loss.dtype)
        results.append([loss, *torch.autograd.grad(loss, inputs, upstream)])
    tolerance = {torch.float64: 1e-12, torch.float32: 1e-5}.get(x.dtype, 1e-2)
    for ours, theirs in zip(*results):
        # PyTorch's formulas cancel.
        floor = tolerance * max(theirs.abs().flatten().tolist() or [0])
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=floor)


@each_reduction
@each_dtype(["float32", "float64"])
@pytest.mark.parametrize(
    "shape", [(5,), (1, 5), (7, 5), (5, 5, 5), (2, 5, 1), (2, 5, 3, 4), (4, 1), (4, 1, 3)], ids=str
)
def test_cross_entropy(reduction, dtype, shape):
    axis = min(len(shape) - 1, 1)
    x, classes, samples = tensor(3 * signed(shape), dtype), shape[axis], shape[:axis] + shape[2:]
    for weight, smoothing in itertools.product(
        [None, tensor(weights(classes) + 1, dtype)], [0, 0.2]
    ):
        options = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction}
        compare(CE, x, labels_for(samples, classes), **options)
        compare(CE, x, labels_for(samples, classes, 255), ignore_index=255, **options)
        compare(CE, x, tensor(weights(shape), dtype), **options)


@each_reduction
def test_the_rarer_forms_of_cross_entropy(reduction):
    x, options = tensor(signed((6, 4))), {"reduction": reduction}
    compare(CE, x[0, :1].clone(), torch.tensor(0), **options)
    one_sample = (
        getattr(each, CE)(**options)(x[0], torch.tensor([2])) for each in (layer, torch.nn)
    )
    torch.testing.assert_close(*one_sample)
    compare(CE, x, labels_for((6,), 4, 1).to(torch.uint8), ignore_index=1, **options)
    compare(CE, x, labels_for((6,), 4, 1), weight=tensor(weights(4)), ignore_index=1, **options)
    compare(CE, x, tensor(weights((6, 4)), "float64"), **options)
    compare(CE, x, tensor(weights((6, 4))).requires_grad_(), **options)
    compare(CE, x, tensor(weights((6, 4))), weight=tensor(weights(4), "float64"), **options)
    compare(CE, x.detach().T, labels_for((4,), 6), **options)
    if reduction != "mean":
        compare(CE, x[:0].detach(), labels_for((0,), 4), **options)


@each_reduction
@each_dtype(["float32", "float64"])
@pytest.mark.parametrize("shape", [(), (5,), (5, 1), (4, 4), (2, 3, 1, 4)], ids=str)
def test_binary_cross_entropy(reduction, dtype, shape):
    x, target = tensor(3 * signed(shape), dtype), tensor(weights(shape) / 3, dtype)
    shapes = [None, (), shape, shape[-1:], shape[1:], shape[:1] + (1,) * len(shape[1:])]
    for pair in zip(shapes, shapes[1:] + shapes[:1]):
        weight, pos_weight = (
            None if each is None else tensor(weights(each), dtype) for each in pair
        )
        compare(BCE, x, target, weight=weight, pos_weight=pos_weight, reduction=reduction)
    compare(BCE, x, target.double(), reduction=reduction)
    compare(BCE, x, target.requires_grad_(), reduction=reduction)


@each_dtype(["int64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 3), (4, 3, 2)], ids=str)
def test_integers_in_the_shape_of_the_input_are_not_probabilities(dtype, shape):
    target = torch.ones(shape, dtype=getattr(torch, dtype))
    for module in layer.CrossEntropyLoss(), torch.nn.CrossEntropyLoss():
        with pytest.raises(RuntimeError, match="Expected floating point type for target"):
            module(torch.zeros(shape), target)


def cases():
    x = tensor(3 * signed((6, 4, 3)))
    yield CE, x, labels_for((6, 3), 4), {"weight": tensor(weights(4)), "label_smoothing": 0.1}
    yield CE, x, x.flip(0).softmax(1), {}
    yield BCE, x, x.flip(0).sigmoid(), {"pos_weight": tensor(weights(3))}


@each_reduction
@each_dtype(["bfloat16", "float16"])
def test_autocast(reduction, dtype):
    for name, x, target, options in cases():
        x = x.detach().to(getattr(torch, dtype))
        assert getattr(layer, name)(reduction=reduction)(x, target).dtype is torch.float32
        with torch.autocast("cpu", x.dtype):
            compare(name, x, target, reduction=reduction, **options)


@pytest.mark.parametrize(("backend", "reduction"), [("inductor", "mean"), ("aot_eager", "none")])
def test_compile(backend, reduction):
    def compiled(module):
        torch.compiler.reset()
        return torch.compile(module, fullgraph=True, backend=backend)

    for name, x, target, options in cases():
        compare(name, x, target, compiled, reduction=reduction, **options)


def test_constructors_state_and_pickles():
    for name, x, target, options in cases():
        ours, theirs = getattr(layer, name), getattr(torch.nn, name)
        assert issubclass(ours, theirs) and inspect.signature(ours) == inspect.signature(theirs)
        stored = theirs(**options)
        blank = {k: torch.ones_like(v) if torch.is_tensor(v) else v for k, v in options.items()}
        module = ours(**blank)
        module.load_state_dict(stored.state_dict())
        assert b"_modules\n" not in pickle.dumps(ours, 0)
        for each in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
            torch.testing.assert_close(each(x, target), stored(x, target))
        with pytest.warns(UserWarning, match="deprecated"):
            compare(name, x, target, size_average=False)


def test_a_wholly_ignored_batch_gives_zero():
    x = torch.ones(3, 4, requires_grad=True)
    loss = layer.CrossEntropyLoss()(x, torch.full((3,), -100))
    assert loss == 0 and not torch.autograd.grad(loss, x)[0].any()
    assert layer.CrossEntropyLoss()(x[:0, :1], x[:0, :1].detach()) == 0
    assert layer.BCEWithLogitsLoss()(x[:0], x[:0]) == 0
