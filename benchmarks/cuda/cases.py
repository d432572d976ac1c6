"""What is timed. A case describes a tile of rows, which is repeated to fill the input."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from benchmarks.case import Case

TILE_ELEMENTS = 2**21
FEW_WIDTHS = 10, 1000, 50257, 262144
ALL_WIDTHS = 10, 100, 1000, 4096, 16384, 32768, 50257, 131072, 262144
SOFTMAX_CROSS_ENTROPY = "softmax_cross_entropy"


def _over(widths: tuple[int, ...], loss: str, detail: str, **fields: Any) -> Iterator[Case]:
    for width in widths:
        shape = math.ceil(TILE_ELEMENTS / width), width
        yield Case(f"{loss}, {detail}, width {width}", loss, shape, **fields)


CASES = [
    *_over(ALL_WIDTHS, SOFTMAX_CROSS_ENTROPY, "labels"),
    *_over(FEW_WIDTHS, SOFTMAX_CROSS_ENTROPY, "float16", dtype="float16"),
    *_over((1000, 50257), SOFTMAX_CROSS_ENTROPY, "soft", targets="soft"),
    *_over((262144,), SOFTMAX_CROSS_ENTROPY, "softcap 30", options={"softcap": 30.0}),
    Case(
        f"{SOFTMAX_CROSS_ENTROPY}, NCHW, 21 classes",
        SOFTMAX_CROSS_ENTROPY,
        (2, 21, 256, 256),
        options={"axis": 1},
    ),
    *_over((10, 50257), "softmax_focal_loss", "labels"),
    *_over((10, 50257), "softmax_kl_divergence", "soft", targets="soft"),
    *_over((50257,), "distillation_loss", "forward KL", targets="teacher"),
    *_over((50257,), "distillation_loss", "beta 0.5", targets="teacher", options={"beta": 0.5}),
    *_over(FEW_WIDTHS, "log_softmax", "forward", targets="none"),
    *_over(FEW_WIDTHS, "cross_entropy", "soft", targets="soft"),
    *_over(FEW_WIDTHS, "nll_loss", "labels"),
    *_over(FEW_WIDTHS, "sigmoid_focal_loss", "labels", options={"background": 0}),
    *_over((10, 262144), "binary_cross_entropy", "binary", targets="binary"),
    *_over((10, 262144), "binary_cross_entropy_with_logits", "binary", targets="binary"),
]
