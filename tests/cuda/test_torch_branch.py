"""What `cyloss.torch` promises on a GPU alone: it never waits, and a step fits in a CUDA graph.

The tests marked `torch_layer` check its results there.
"""

import numpy as np
import pytest
import standin
from support.catalog import VARIANT, VARIANTS, signed, weights

torch = pytest.importorskip("torch")
layer, on_gpu = pytest.importorskip("cyloss.torch"), pytest.importorskip("support.torch_on_gpu")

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


def training_step(id, device="cpu"):
    """A function that returns a loss and a parameter's gradient, and that parameter."""

    def held(item):
        return torch.tensor(item, device=device) if isinstance(item, np.ndarray) else item

    variant, options = CASES[id]
    call = variant.make((9, 131), **options)
    x, *others = map(held, call.arrays)
    options = {key: held(item) for key, item in call.options.items()}
    if call.name.startswith("linear"):
        others.insert(0, held((signed((131, 131)) / 20).astype(np.float32)))
        del options["axis"]
    function = getattr(layer, {"cross_entropy": "probability_"}.get(call.name, "") + call.name)

    def step():
        result = function(x, *others, **options)
        loss = (result[0] + result[1] if "scores" in id else result).square().sum()
        return loss.detach(), *torch.autograd.grad(loss, x)

    return step, x.requires_grad_()


def assert_close(results, on_cpu):
    for result, right in zip(results, on_cpu):
        floor = 1e-5 * right.abs().max().item()
        torch.testing.assert_close(result.cpu(), right, rtol=1e-4, atol=floor)


@pytest.mark.standin
@each_case
def test_a_step_can_be_captured(id):
    step, _ = training_step(id)
    with on_gpu.gpu_branch():
        step()
    with on_gpu.gpu_branch(is_capturing=True):
        results = step()
    assert_close(results, step())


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
    with on_gpu.gpu_branch(), standin.counting("bytes_read") as counts:
        result = getattr(layer, name)(x, torch.tensor([0, 70000, 128255]))
        (result[1] if name == "label_scores" else result).sum().backward()
    assert 2 <= counts["bytes_read"] / x.nbytes < 2.2


@pytest.mark.standin
def test_a_layer_on_two_devices_is_refused():
    refusal = pytest.raises(ValueError, match="^weight is on cpu, but hidden is on cuda:0")
    with on_gpu.gpu_branch(on_host=["weight"]), refusal:
        layer.linear_cross_entropy(torch.ones(1, 2), torch.eye(2), [0])


@pytest.mark.parametrize(("factor", "values"), [(2**-30, [2**-15, np.nan]), (0, [0, 0])])
def test_a_float16_gradient_is_scaled_in_place(factor, values):
    def scale(_, given):
        result = layer._layer.scaled(given["x"], given["normalizer"], torch.float16)
        assert result.data_ptr() == given["x"].data_ptr()
        return result

    given = {
        "x": torch.tensor([2.0**15, np.nan]).half(),
        "normalizer": torch.tensor(factor).double(),
    }
    if standin.is_active():
        result = on_gpu.Posing().run(scale, None, given)
    else:
        result = scale(None, {name: each.cuda() for name, each in given.items()})
    np.testing.assert_array_equal(result.cpu().numpy(), values)


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_pytorch_holds_one_gradient_of_an_output_layer(dtype):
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
    gradients = hidden.nbytes + weight.nbytes + (dtype != "float32") * 4 * weight.numel()
    assert torch.cuda.max_memory_allocated() - before < gradients + 100e6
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
    (step, x), (on_cpu, cpu_x) = training_step(id, "cuda"), training_step(id)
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
