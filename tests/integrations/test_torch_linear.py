"""The linear functions of cyloss.torch, in one chunk or more, against PyTorch in float64."""

import numpy as np
import pytest
from support.catalog import each_dtype, signed, weights

from cyloss._linear import chunks

torch = pytest.importorskip("torch")
layer = pytest.importorskip("cyloss.torch")
formulas = pytest.importorskip("support.torch_formulas")
libraries = pytest.importorskip("cyloss.torch._libraries")
pytestmark = pytest.mark.torch_layer

SAMPLES, CLASSES, WIDTH = (3, 7), 37, 6
DTYPES = ["float16", "bfloat16", "float32", "float64"]
LOSS, SCORES = "linear_cross_entropy", "linear_label_scores"
CASES = {
    "mean": (LOSS, {}),
    "weighted": (
        LOSS,
        {
            "class_weight": 300 * weights(CLASSES),
            "sample_weight": 1e-6 * weights((3, 1)),
            "label_smoothing": 0.1,
            "z_loss": 0.01,
        },
    ),
    "capped": (LOSS, {"reduction": "sum", "softcap": 3.0, "temperature": 0.7}),
    "none": (LOSS, {"reduction": "none", "normalizer": 50.0, "ignore_index": -100}),
    "scores": (SCORES, {"temperature": 1.5}),
}


@pytest.fixture(autouse=True, params=[4, 1000], ids=["chunks", "whole"])
def chunk_rows(request, monkeypatch):
    """A GPU keeps the logits of a lone chunk for the backward pass."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 9 * request.param * (CLASSES + WIDTH))
    monkeypatch.setattr("cyloss.torch._chunk_sizes._rows_that_fit", lambda *_: 2 * request.param)
    monkeypatch.setattr("cyloss.torch._chunk_sizes.ROW_MULTIPLE", 4)
    monkeypatch.setattr(libraries, "ROW_MULTIPLE", 4)
    for library in libraries.CpuTensors, libraries.GpuTensors:
        monkeypatch.setattr(library, "block_elements", 10 * WIDTH, raising=False)


@pytest.fixture
def on_gpu(pytestconfig):
    return pytestconfig.getoption("cuda")


def make(dtype="float32", samples=SAMPLES, classes=CLASSES):
    """Quarters, whose logits are exact in any dtype."""
    rng = np.random.default_rng(0)
    hidden, weight, bias = (
        torch.tensor(rng.integers(-4, 5, shape) / 4).to(getattr(torch, dtype)).requires_grad_()
        for shape in [(*samples, WIDTH), (classes, WIDTH), (classes,)]
    )
    labels = torch.tensor(rng.integers(classes, size=samples))
    labels.view(-1)[3::5] = -100
    return [hidden, weight, labels, bias]


def step(function, arrays, options, scale):
    """The float results, and then the gradients of a weighted sum of them."""
    results = function(*arrays, **options)
    results = list(results[:2]) if isinstance(results, tuple) else [results]
    total = sum((x * torch.tensor(signed(x.shape, i))).sum() for i, x in enumerate(results, 3))
    trained = [each for each in arrays if each is not None and each.requires_grad]
    return results, torch.autograd.grad(scale * total, trained)


def check(case, arrays, on_gpu, scale=1.0, clean=None, autocast=None):
    """`clean` stands for `arrays` in PyTorch's own layer."""
    name, options = CASES[case]
    options = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    wide = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in clean or arrays
    ]
    function = torch.autocast("cpu", autocast, enabled=bool(autocast))(getattr(layer, name))
    values, gradients = step(function, arrays, options, scale)
    exact_values, exact_gradients = step(getattr(formulas, name), wide, options, scale)
    is_double = any(each.dtype is torch.float64 for each in arrays)
    tolerance = 1e-12 if is_double else 1e-5
    for value, exact in zip(values, exact_values):
        assert value.dtype is (torch.float64 if is_double else torch.float32)
        torch.testing.assert_close(value.double(), exact, rtol=tolerance, atol=0)
    trained = [each for each in arrays if each.requires_grad]
    for gradient, exact, array in zip(gradients, exact_gradients, trained):
        # The CPU rounds a gradient once. Products in 16 bits round that of the logits too.
        assert gradient.dtype is array.dtype
        rounding = torch.finfo(gradient.dtype).eps / 2
        of_logits = torch.finfo(autocast).eps if autocast else on_gpu * 2 * rounding
        floor = (tolerance + of_logits) * max(exact.abs().flatten().tolist() or [0])
        torch.testing.assert_close(gradient.double(), exact, rtol=rounding, atol=floor)
    return gradients


@pytest.mark.parametrize("case", CASES)
@each_dtype(DTYPES)
def test_values_and_gradients(case, dtype, on_gpu):
    check(case, make(dtype), on_gpu, scale=3.0)


@pytest.mark.parametrize("case", ["mean", "none", "scores"])
@pytest.mark.parametrize("samples", [(1,), (0,), (2, 0)], ids=str)
def test_few_rows(case, samples, on_gpu):
    if case == "mean" and 0 in samples:  # where PyTorch gives NaN
        hidden, weight, labels, _ = make(samples=samples)
        loss = layer.linear_cross_entropy(hidden, weight, labels)
        assert loss == 0 and not torch.autograd.grad(loss, weight)[0].any()
    elif case == "none" or 0 not in samples:  # PyTorch's entropy needs a row
        check(case, make(samples=samples), on_gpu)


@pytest.mark.parametrize("case", ["mean", "scores"])
@each_dtype(["bfloat16", "float32"])
def test_a_sliced_hidden_and_a_transposed_or_frozen_weight(case, dtype, on_gpu):
    hidden, weight, labels, bias = make(dtype)
    check(case, [hidden[:, :-1], weight.T.contiguous().T, labels[:, 1:], bias], on_gpu)
    check(case, [hidden.transpose(0, 1), weight.detach(), labels.T, bias.detach()], on_gpu)
    check(case, [hidden.detach(), weight.repeat(1, 2)[:, :WIDTH], labels, bias], on_gpu)


@pytest.mark.parametrize("case", ["mean", "scores"])
@pytest.mark.parametrize("narrow", [0, 1, 3])
def test_mixed_dtypes(case, narrow, on_gpu):
    arrays = make()
    arrays[narrow] = make("float16")[narrow]
    check(case, arrays, on_gpu)


@pytest.mark.parametrize("case", CASES)
def test_ignored_rows_may_hold_garbage(case, on_gpu):
    arrays = make()
    arrays[0].detach()[arrays[2] < 0] = torch.tensor([np.nan, np.inf, 0, 0, -np.inf, 1])
    check(case, arrays, on_gpu, clean=make())


@pytest.mark.parametrize("reduction", ["mean", "none"])
@each_dtype(["float16"])
def test_a_loss_scale_rescues_a_gradient_that_float16_would_lose(
    reduction, dtype, on_gpu, monkeypatch
):
    monkeypatch.setitem(CASES, "tiny", (LOSS, {"normalizer": 2.0**30, "reduction": reduction}))
    assert all(each.any() for each in check("tiny", make(dtype), on_gpu, scale=2.0**30))


@each_dtype(["bfloat16", "float32"])
def test_retain_graph_and_accumulation(dtype):
    arrays = make(dtype)
    (once,) = torch.autograd.grad(3 * layer.linear_cross_entropy(*arrays), arrays[1])
    loss = layer.linear_cross_entropy(*arrays)
    (3 * loss).backward(retain_graph=True)
    assert torch.equal(arrays[1].grad, once)
    arrays[1].grad.zero_()
    for _ in range(2):
        (3 * loss).backward(retain_graph=True)
    assert (arrays[1].grad - 2 * once).norm() < 8 * torch.finfo(once.dtype).eps * once.norm()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_compiled_loss_that_is_scaled(backend):
    torch.compiler.reset()
    arrays = make()

    def loss_of(function):
        return 3 * function(*arrays)

    (right,) = torch.autograd.grad(loss_of(formulas.linear_cross_entropy), arrays[1])
    loss = torch.compile(loss_of, backend=backend, fullgraph=True)(layer.linear_cross_entropy)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(loss, arrays[1], retain_graph=True)[0], right
        )


@pytest.mark.parametrize("case", CASES)
@each_dtype(["float16", "bfloat16"])
def test_autocast(case, dtype, on_gpu):
    autocast, arrays = getattr(torch, dtype), make()
    check(case, arrays, on_gpu, scale=3.0, autocast=autocast)
    check(case, [make(dtype)[0], *arrays[1:]], on_gpu, autocast=autocast)
    check(
        case,
        [arrays[0][:, 1:], arrays[1].detach(), arrays[2][:, 1:], arrays[3]],
        on_gpu,
        autocast=autocast,
    )


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@each_dtype(["bfloat16"])
def test_autocast_gives_the_logits_of_pytorchs_linear(backend, dtype):
    def losses_of(hidden, weight):
        return layer.linear_cross_entropy(hidden, weight, labels, reduction="none")

    torch.compiler.reset()
    function = torch.compile(losses_of, backend=backend, fullgraph=True) if backend else losses_of
    hidden, weight, labels, _ = make()
    hidden = (hidden + 2**-12).detach().requires_grad_()  # which bfloat16 rounds
    for precision in torch.float32, torch.float64:
        layer_inputs = hidden.to(precision), weight.to(precision)
        for is_on in True, False:
            with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
                losses, logits = function(*layer_inputs), torch.nn.functional.linear(*layer_inputs)
            right = formulas.softmax_cross_entropy(logits.double(), labels, reduction="none")
            torch.testing.assert_close(losses.double(), right, rtol=1e-5, atol=0)
            assert torch.autograd.grad(losses.sum(), hidden)[0].dtype is torch.float32


@each_dtype(["float16"])
def test_a_loss_scale_under_autocast(dtype, on_gpu, monkeypatch):
    monkeypatch.setitem(CASES, "tiny", (LOSS, {"normalizer": 2.0**30}))
    check("tiny", make(), on_gpu, scale=2.0**30, autocast=torch.float16)


@each_dtype(["float16"])
def test_the_weight_of_an_absent_class_leaves_the_scale_for_float16_alone(
    dtype, on_gpu, monkeypatch
):
    arrays = make()
    class_weight = np.where(np.isin(np.arange(CLASSES), arrays[2]), 1, 1e12)
    monkeypatch.setitem(CASES, "balanced", (LOSS, {"class_weight": class_weight}))
    check("balanced", arrays, on_gpu, autocast=torch.float16)


@pytest.mark.parametrize("autocast", [False, True])
@each_dtype(["bfloat16"])
def test_the_gradient_of_the_weight_is_summed_in_float32(dtype, autocast):
    """Each row adds 1/2, which a sum in bfloat16 would drop from 128 on."""
    dtype, rows = torch.float32 if autocast else torch.bfloat16, 1008 + autocast
    hidden, weight = torch.ones(rows, 1, dtype=dtype), torch.zeros(2, 1, dtype=dtype)
    labels = torch.zeros(rows, dtype=torch.int64)
    with torch.autocast("cpu", enabled=autocast):
        loss = layer.linear_cross_entropy(hidden, weight.requires_grad_(), labels, reduction="sum")
    assert torch.autograd.grad(loss, weight)[0].tolist() == [[-rows / 2], [rows / 2]]


@pytest.mark.parametrize("case", ["mean", "scores"])
def test_checkpoints_change_nothing(case):
    name, options = CASES[case]
    function, arrays = getattr(layer, name), make()
    plain = step(function, arrays, options, 3.0)

    def checkpointed(*arrays, **options):
        return torch.utils.checkpoint.checkpoint(function, *arrays, **options, use_reentrant=False)

    torch.testing.assert_close(step(checkpointed, arrays, options, 3.0), plain, rtol=0, atol=0)


def test_bad_input(on_gpu):
    hidden, weight, labels, bias = make()
    for function in layer.linear_cross_entropy, layer.linear_label_scores:
        for arguments, error, fragment in [
            ((hidden, weight.T, labels), ValueError, "Is it transposed"),
            ((hidden, weight, labels[:, 1:]), ValueError, "labels has shape"),
            ((hidden, weight, labels, bias[1:]), ValueError, "bias has shape"),
            ((hidden, 2.0, labels), ValueError, r"weight has shape \(\)"),
            ((hidden.sum(), weight, labels), ValueError, r"hidden has shape \(\)"),
            ((hidden, weight.cfloat(), labels), TypeError, "weight has dtype complex"),
        ]:
            with pytest.raises(error, match=fragment):
                function(*arguments)
    labels[2, 5] = CLASSES
    if on_gpu:
        assert layer.linear_cross_entropy(hidden, weight, labels, class_weight=bias.abs()).isnan()
    else:
        with pytest.raises(ValueError, match=r"labels\[2, 5\] is 37"):
            layer.linear_cross_entropy(hidden, weight, labels)
