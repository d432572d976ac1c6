"""What `cyloss.torch` promises on a GPU alone: it never waits, and a step fits in a CUDA graph.

The tests marked `torch_layer` check its results there.
"""

import numpy as np
import pytest
import standin
from support.catalog import VARIANT, VARIANTS, signed, weights

torch = pytest.importorskip("torch")
layer, on_gpu = pytest.importorskip("cyloss.torch"), pytest.importorskip("support.torch_on_gpu")
formulas = pytest.importorskip("support.torch_formulas")

NO_GRADIENT = "label_scores_grad", "softmax_grad", "log_softmax_grad"
LINEAR = VARIANT["sce_smooth"]._replace(name="linear_cross_entropy")
CASES = {
    **{variant.id: (variant, {}) for variant in VARIANTS if variant.name not in NO_GRADIENT},
    "numbers_for_arrays": (VARIANT["bcel"], {"pos_weight": 2.0, "weight": 3}),
    "count_of_tokens": (VARIANT["sce"], {"normalizer": np.array(7)}),
    "fg_num": (VARIANT["focal_labels"], {"fg_num": np.array([3], np.int32)}),
    "tiny_weights": (VARIANT["sce"], {"class_weight": 1e-60 * weights(131)}),
    "linear": (LINEAR, {}),
    "linear_count": (LINEAR, {"normalizer": np.array(7), "sample_weight": weights(9)}),
    "linear_none": (LINEAR, {"reduction": "none"}),
    "linear_scores": (VARIANT["scores"]._replace(name="linear_label_scores"), {}),
}
each_case = pytest.mark.parametrize("id", CASES)


def training_step(id, device="cpu", library=layer):
    """A function that returns a loss and a parameter's gradient, and that parameter."""

    def held(item):
        if not isinstance(item, np.ndarray):
            return item
        is_widened = library is formulas and item.dtype.kind == "f"
        return torch.tensor(item.astype(float) if is_widened else item, device=device)

    variant, options = CASES[id]
    call = variant.make((9, 131), **options)
    x, *others = map(held, call.arrays)
    options = {key: held(item) for key, item in call.options.items()}
    if call.name.startswith("linear"):
        others.insert(0, held((signed((131, 131)) / 20).astype(np.float32)))
        del options["axis"]
    if library is formulas and "pos_weight" in options:
        options["pos_weight"] = torch.as_tensor(options["pos_weight"])
    function = getattr(library, call.name, None) or getattr(library, f"probability_{call.name}")

    def step():
        result = function(x, *others, **options)
        loss = (result[0] + result[1] if "scores" in id else result).square().sum()
        return loss.detach(), *torch.autograd.grad(loss, x)

    return step, x.requires_grad_()


def assert_close(results, rights):
    for result, right in zip(results, rights):
        floor = 1e-5 * right.abs().max().item()
        torch.testing.assert_close(result.cpu().double(), right.double(), rtol=1e-4, atol=floor)


@pytest.mark.standin
@each_case
def test_a_step_can_be_captured(id):
    step, _ = training_step(id)
    with on_gpu.gpu_branch():
        step()
    with on_gpu.gpu_branch(is_capturing=True):
        results = step()
    assert_close(results, training_step(id, library=formulas)[0]())


@pytest.mark.standin
def test_arrays_on_the_host_are_uploaded_without_a_wait_but_not_in_a_capture():
    def loss():
        options = {"class_weight": [1e-20, 1], "normalizer": torch.tensor([2e-20])}
        return layer.softmax_cross_entropy(torch.tensor([[1.0, 0], [0, 2]]), [0, 0], **options)

    on_host = "labels", "class_weight", "normalizer"
    with on_gpu.gpu_branch(on_host=on_host):
        assert loss().item() == pytest.approx(1.2200949, rel=1e-6)
    refusal = pytest.raises(ValueError, match="^class_weight is on the host")
    with on_gpu.gpu_branch(on_host=on_host[1:], is_capturing=True), refusal:
        loss()


@pytest.mark.standin
@pytest.mark.parametrize("dtype", ["float16"])
def test_a_normalizer_on_the_host_may_have_an_axis(dtype):
    hidden = torch.zeros(1, 2, dtype=getattr(torch, dtype), requires_grad=True)
    with on_gpu.gpu_branch(on_host=["normalizer"]):
        layer.linear_cross_entropy(hidden, torch.eye(2).half(), [0], normalizer=[4]).backward()
    assert hidden.grad.tolist() == [[-0.125, 0.125]]


@pytest.mark.standin
@pytest.mark.parametrize("name", ["softmax_cross_entropy", "label_scores"])
def test_forward_and_backward_read_wide_rows_once_each(name):
    x = torch.tensor(signed((3, 128256)), dtype=torch.float32, requires_grad=True)
    standin.watch(x.data_ptr(), x.nbytes)
    with on_gpu.gpu_branch(), standin.counting("bytes_read") as counts:
        result = getattr(layer, name)(x, torch.tensor([0, 70000, 128255]))
        (result[1] if name == "label_scores" else result).sum().backward()
    assert (
        2 <= counts["bytes_read"] / x.nbytes < 2.15
    )  # for ranks, each thread also reads the label


@pytest.mark.standin
def test_a_layer_on_two_devices_is_refused():
    refusal = pytest.raises(ValueError, match="^weight is on cpu, but hidden is on cuda:0")
    with on_gpu.gpu_branch(on_host=["weight"]), refusal:
        layer.linear_cross_entropy(torch.ones(1, 2), torch.eye(2), [0])


@pytest.mark.parametrize("factor", [2**-30, 0, 1, -0.3])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("source", ["the same", "float32", "float64"])
def test_a_gradient_is_scaled_and_rounded_once(factor, dtype, source):
    def scale(_, given):
        result = layer._layer.scaled(given["x"], given["normalizer"], dtype)
        assert (result.data_ptr() == given["x"].data_ptr()) == (source is dtype)
        return result

    dtype = getattr(torch, dtype)
    source = getattr(torch, source, dtype)
    if source.itemsize < dtype.itemsize:
        source = dtype
    x = torch.tensor(2**13 * signed((5, 2011))).to(source).T
    x[0, 0] = x[-1, -1] = np.nan
    working = torch.promote_types(source, torch.float32)
    right = (x.to(working) * factor if factor else torch.zeros_like(x)).to(dtype)
    given = {"x": x, "normalizer": torch.tensor(factor, dtype=torch.float64)}
    if standin.is_active():
        with standin.counting("launches") as counts:
            result = on_gpu.Posing().run(scale, None, given)
        assert counts == {"launches": 1}
    else:
        result = scale(None, {name: each.cuda() for name, each in given.items()})
    torch.testing.assert_close(result.cpu(), right, rtol=0, atol=0, equal_nan=True)


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_an_output_layer_stays_within_its_memory(dtype):
    hidden, weight = (
        (torch.randn(rows, 768, device="cuda") / 9).to(getattr(torch, dtype)).requires_grad_()
        for rows in (4096, 50257)
    )
    labels = torch.randint(50257, (4096,), device="cuda")
    unfused = torch.nn.functional.cross_entropy(hidden.float() @ weight.float().T, labels)
    right = torch.autograd.grad(1000 * unfused, (hidden, weight))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (1000 * layer.linear_cross_entropy(hidden, weight, labels)).backward()
    limit = hidden.nbytes + weight.nbytes + 4 * weight.numel() + 256e6
    assert torch.cuda.max_memory_allocated() - before < limit
    for ours, theirs in zip((hidden.grad, weight.grad), right):
        assert (ours - theirs).float().norm() < 1e-2 * theirs.float().norm()


@pytest.mark.standin
def test_a_wait_would_show(monkeypatch):
    monkeypatch.setattr("cyloss.torch._tensors.ARRAY_PARAMETERS", {"logits", "labels"})
    monkeypatch.setattr("cyloss.torch._eager.ARRAY_PARAMETERS", {"logits", "labels"})
    with on_gpu.gpu_branch(), pytest.raises(AssertionError, match="waits for the GPU"):
        training_step("count_of_tokens")[0]()


@pytest.mark.real_gpu
@each_case
def test_pytorch_captures_a_step_and_replays_it_on_new_data(id):
    (step, x), (on_cpu, cpu_x) = training_step(id, "cuda"), training_step(id, library=formulas)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for each in x, cpu_x:
        each.detach().mul_(0.9)
    graph.replay()
    assert_close(results, on_cpu())


@pytest.mark.real_gpu
def test_pytorch_sees_no_wait():
    steps = [training_step(id, "cuda")[0] for id in CASES]
    logits = torch.zeros(2, 2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in steps:
            step()
        loss = layer.softmax_cross_entropy(logits, [0, 1], class_weight=[1, 2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.item() == pytest.approx(np.log(2), rel=1e-6)


@pytest.mark.real_gpu
def test_pytorch_reduces_overhead_without_a_stale_number():
    def loss_of(x, labels, temperature):
        count = (labels > 0).sum()
        return layer.softmax_cross_entropy(2 * x, labels, temperature=temperature, normalizer=count)

    compiled = torch.compile(loss_of, mode="reduce-overhead", fullgraph=True)
    for step in range(8):
        x, labels = torch.randn(9, 131, requires_grad=True), torch.arange(step, step + 9) % 4
        results = []
        for function, device in (compiled, "cuda"), (loss_of, "cpu"):
            loss = function(x.to(device), labels.to(device), 1 + step / 4)
            results.append([loss.detach().clone(), *torch.autograd.grad(loss, x)])
        assert_close(*results)


def layer_results(function, dtype, classes, scale, rows=5, **options):
    """A loss of an output layer, and its gradients. The logits are exact in any dtype."""
    rng = np.random.default_rng(0)
    hidden, weight = (
        torch.tensor(rng.integers(-4, 5, (count, 4)) / 4).to(dtype).requires_grad_()
        for count in (rows, classes)
    )
    result = function(hidden, weight, torch.arange(rows) * 997 % classes, **options)
    loss = result[0].sum() + result[1].sum() if isinstance(result, tuple) else result
    passes = (torch.autograd.grad(scale * loss, (hidden, weight), retain_graph=True) for _ in "12")
    return [loss.detach(), *(each for gradients in passes for each in gradients)]


def assert_near(results, rights, tolerance):
    for result, right in zip(results, rights):
        assert (result - right).abs().max() <= tolerance * right.abs().max()


@pytest.mark.standin
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("id", ["linear", "linear_scores"])
def test_kept_logits_and_sums_of_a_wide_layer_serve_one_backward_pass_of_two(dtype, id):
    name, dtype, classes = CASES[id][0].name, getattr(torch, dtype), 16411
    smoothed = {"label_smoothing": 0.1, "class_weight": torch.tensor(300 * weights(classes))}
    options = smoothed if id == "linear" else {}
    with on_gpu.gpu_branch():
        results = layer_results(getattr(layer, name), dtype, classes, 3, **options)
    rights = layer_results(getattr(formulas, name), torch.float64, classes, 3, **options)
    assert_near(results, rights, max(2 * torch.finfo(dtype).eps, 1e-4))  # for so long a product


@pytest.mark.standin
@pytest.mark.parametrize("dtype", ["bfloat16"])
@pytest.mark.parametrize("kind", ["before sm_80", "before PyTorch 2.10"])
def test_a_layer_whose_products_cannot_add_to_float32(dtype, kind, monkeypatch):
    monkeypatch.setattr("cyloss.torch._chunk_sizes._rows_that_fit", lambda *_: 2)
    monkeypatch.setattr("cyloss.torch._libraries.ADDS_TO_FLOAT32", kind == "before sm_80")
    with on_gpu.gpu_branch(capability=(7, 5) if kind == "before sm_80" else (9, 0)):
        results = layer_results(layer.linear_cross_entropy, torch.bfloat16, 37, 3)
    assert_near(results, layer_results(formulas.linear_cross_entropy, torch.float64, 37, 3), 2**-6)
