"""The soft cap in float, where its two formulas are least accurate and where it ends."""

import numpy as np
import pytest
from support.catalog import SCE, SCORES, bfloat16, call, each_dtype
from support.checks import check

CAPS = [(1, 1 / 256), (30, 1), (50, 1), (61.7, 1.9), (63.3, 0.7), (64, 1), (64, 2), (1, 128)]
CAPS.append((1, 256))  # too far for float
each_cap = pytest.mark.parametrize(("softcap", "temperature"), CAPS)


def rows_around(centres, spread, classes, reach, dtype):
    """A row for each centre, whose first class is the top. Both are in units of the cap."""
    rng = np.random.default_rng(0)
    top = np.array(centres)[:, None] + rng.uniform(0, 0.05, (len(centres), 1))
    below = top - rng.uniform(0, spread, (len(centres), classes - 1))
    return (reach * np.hstack([top, below])).astype(dtype)


@each_cap
@each_dtype([np.float32, bfloat16, np.float16])
@pytest.mark.parametrize(("classes", "spread"), [(2, 2.5), (403, 0.05), (403, 2.5), (403, 45)])
def test_tops_and_classes_on_both_sides_of_the_edge(
    device, softcap, temperature, dtype, classes, spread
):
    centres = [-1.1, -1, 0, 0.5, 0.95, 1, 1.03, 1.06, 1.1, 1.4, 3] * (400 if classes == 2 else 4)
    x = rows_around(centres, spread, classes, min(softcap * temperature, 1000), dtype)
    options = {"softcap": softcap, "temperature": temperature}
    labels = np.arange(len(x)) % 2
    check(device, call(SCE, x, labels, reduction="none", **options))
    check(device, call(SCE, x[:99], labels[:99], reduction="none", label_smoothing=0.1, **options))
    check(device, call(SCORES, x[:99], labels[:99], **options))


@each_cap
def test_long_rows_whose_top_rises(device, softcap, temperature):
    x = rows_around([0.3, 0.7, 1.05], 1.5, 20_001, softcap * temperature, np.float32)
    x[:, 0] += 0.3 * softcap * temperature
    options = {"softcap": softcap, "temperature": temperature, "reduction": "none"}
    check(device, call(SCE, np.sort(np.tile(x, (23, 1))), np.full(69, 20_000), **options))


@each_cap
def test_logits_far_beyond_the_cap(device, softcap, temperature):
    """Their slopes reach the end of float32's range, and at last they all tie."""
    sizes = softcap * temperature * np.array([*np.linspace(2, 56, 109), 1e4, 1e20])
    x = np.float32([[size, -size, size * 0.9, 0, -np.inf] * 21 for size in sizes])
    options = {"softcap": softcap, "temperature": temperature, "reduction": "none"}
    for label in 0, 1, 3:
        check(device, call(SCE, x, np.full(len(x), label), **options))
