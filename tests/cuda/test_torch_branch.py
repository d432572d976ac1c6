"""What `cyloss.torch` promises on a GPU alone: it never waits, and a step fits in a CUDA graph.

The tests marked `torch_layer` check its results there.
"""

import numpy as np
import pytest
from support.catalog import VARIANT, VARIANTS, weights

torch = pytest.importorskip("torch")
layer, on_gpu = pytest.importorskip("cyloss.torch"), pytest.importorskip("support.torch_on_gpu")

NO_GRADIENT = "label_scores", "softmax_grad", "log_softmax_grad"
CASES = {
    **{variant.id: (variant, {}) for variant in VARIANTS if variant.name not in NO_GRADIENT},
    "numbers_for_arrays": (VARIANT["bcel"], {"pos_weight": 2.0, "weight": 3}),
    "count_of_tokens": (VARIANT["sce"], {"normalizer": np.array(7)}),
    "fg_num": (VARIANT["focal_labels"], {"fg_num": np.array([3], np.int32)}),
    "tiny_weights": (VARIANT["sce"], {"class_weight": 1e-60 * weights(131)}),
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
    function = getattr(layer, {"cross_entropy": "probability_"}.get(call.name, "") + call.name)

    def step():
        loss = function(x, *others, **options).square().sum()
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
def test_a_wait_would_show(monkeypatch):
    monkeypatch.setattr("cyloss.torch._tensors.ARRAY_PARAMETERS", {"logits", "labels"})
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
