"""The peak memory of a linear function's forward and backward pass, on the CPU."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]

CLASSES, WIDTH = 50257, 256
# It prints the peak of each step in turn. The first step of all pays for loading and compiling.
SCRIPT = """
import re, sys, torch, cyloss.torch
from torch.nn.functional import cross_entropy

rows, classes, width, dtype, is_trained, *names = sys.argv[1:]
dtype = getattr(torch, dtype)
hidden, weight = (torch.randn(int(n), int(width), dtype=dtype) for n in (rows, classes))
labels = torch.randint(int(classes), (int(rows),))
hidden.requires_grad_(), weight.requires_grad_(is_trained == "True")
losses = {
    "unfused": lambda: cross_entropy(hidden @ weight.T, labels),
    "loss": lambda: cyloss.torch.linear_cross_entropy(hidden, weight, labels),
    "scores": lambda: sum(cyloss.torch.linear_label_scores(hidden, weight, labels)[:2]).mean(),
}
losses["compiled"] = torch.compile(losses["loss"], fullgraph=True) if "compiled" in names else None

def size(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

for name in names:
    for _ in range(2):
        hidden.grad = weight.grad = None
        open("/proc/self/clear_refs", "w").write("5")
        before = size("VmRSS")
        (3 * losses[name]()).backward()
    print(size("VmHWM") - before)
"""


def peaks(monkeypatch, rows, dtype, is_trained, *names, classes=CLASSES, width=WIDTH):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed memory leaves at once
    monkeypatch.setenv("NUMPY_MADVISE_HUGEPAGE", "0")
    words = map(str, [rows, classes, width, dtype, is_trained, *names])
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *words], text=True)
    return [int(line) for line in output.split()]


@pytest.mark.parametrize(
    ("rows", "dtype", "is_trained"),
    [
        (16, "float32", True),
        (256, "float32", True),
        (256, "float32", False),
        (16, "bfloat16", False),
    ],
)
def test_it_needs_no_more_than_the_unfused_layer(monkeypatch, rows, dtype, is_trained):
    unfused, *ours = peaks(monkeypatch, rows, dtype, is_trained, "unfused", "loss", "scores")
    assert rows * CLASSES < max(ours) < unfused + 1e6  # the measure's own noise


@pytest.mark.parametrize(
    ("dtype", "is_trained", "bytes_per_weight"),
    [("float32", True, 4), ("bfloat16", True, 6), ("float16", False, 0)],
)
def test_one_gradient_and_100_mb(monkeypatch, dtype, is_trained, bytes_per_weight):
    ours = peaks(monkeypatch, 400, dtype, is_trained, "loss", "scores", classes=3 * CLASSES)
    assert max(ours) < bytes_per_weight * 3 * CLASSES * WIDTH + 100e6


@pytest.mark.slow
def test_a_compiled_step_holds_one_gradient_too(monkeypatch):
    (peak,) = peaks(monkeypatch, 16, "float32", True, "compiled")
    assert 1 < peak / (4 * CLASSES * WIDTH) < 1.2
