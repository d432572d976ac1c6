"""The peak memory of a linear function's forward and backward pass, on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
layer = pytest.importorskip("cyloss.torch")
pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]

CLASSES, WIDTH = 50257, 256


def peaks(rows, dtype, is_trained, *names, classes=CLASSES):
    sizes = [f"--rows={rows}", f"--classes={classes}", f"--width={WIDTH}", f"--dtype={dtype}"]
    words = [*sizes, *["--frozen"] * (not is_trained), "--losses", *names]
    command = [sys.executable, "-m", "benchmarks.output_memory", *words]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    return [1e6 * float(word) for word in output.split()[1::2]]


@pytest.mark.parametrize(
    ("rows", "dtype", "is_trained"),
    [
        (16, "float32", True),
        (256, "float32", True),
        (256, "float32", False),
        (16, "bfloat16", False),
    ],
)
def test_it_needs_no_more_than_the_unfused_layer(rows, dtype, is_trained):
    unfused, *ours = peaks(rows, dtype, is_trained, "unfused", "loss", "scores")
    assert rows * CLASSES < max(ours) < unfused + 1e6  # the measure's own noise


@pytest.mark.parametrize(
    ("dtype", "is_trained", "bytes_per_weight"),
    [
        ("float32", True, 4),
        pytest.param("bfloat16", True, 6, marks=pytest.mark.slow),
        pytest.param("float16", False, 0, marks=pytest.mark.slow),
    ],
)
def test_one_gradient_and_100_mb(dtype, is_trained, bytes_per_weight):
    ours = peaks(400, dtype, is_trained, "loss", "scores", classes=3 * CLASSES)
    assert max(ours) < bytes_per_weight * 3 * CLASSES * WIDTH + 100e6


@pytest.mark.slow
def test_a_compiled_step_holds_one_gradient_too():
    (peak,) = peaks(16, "float32", True, "compiled")
    assert 1 < peak / (4 * CLASSES * WIDTH) < 1.2


def test_autograd_adds_to_the_gradient_of_a_tied_weight_in_place():
    weight, tokens = torch.randn(CLASSES, 4, requires_grad=True), torch.tensor([0, 2, 1])
    loss, addresses = layer.linear_cross_entropy(weight[tokens], weight, tokens), []
    loss.grad_fn.register_hook(lambda gradients, _: addresses.append(gradients[-1].data_ptr()))
    loss.backward()
    assert [weight.grad.data_ptr()] == addresses
