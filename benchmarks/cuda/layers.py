"""The output layers that are timed on a GPU and modelled without one, and their objectives."""

from __future__ import annotations

from typing import Callable

from torch import Tensor
from torch.nn import functional

import cyloss.torch

# The width and the classes of GPT-2, Qwen2 0.5B, Gemma 2 2B and Llama 3 8B.
LAYERS = (768, 50257), (896, 151936), (2304, 256000), (4096, 128256)
ROWS = 512, 8192, 65536


def _policy(scores: tuple[Tensor, ...]) -> Tensor:
    return -(scores[0] + 0.01 * scores[1]).mean()


def _pytorchs_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    y = logits.log_softmax(-1)
    return y.gather(-1, labels[:, None])[:, 0].float(), -(y.exp() * y).sum(-1).float()


# For each function: itself, the whole products around the kernels of cyloss, and PyTorch alone.
OBJECTIVES: dict[str, list[Callable[..., Tensor]]] = {
    "linear_cross_entropy": [
        cyloss.torch.linear_cross_entropy,
        lambda x, w, y: cyloss.torch.softmax_cross_entropy(x @ w.T, y),
        lambda x, w, y: functional.cross_entropy(x @ w.T, y).float(),
    ],
    "linear_label_scores": [
        lambda x, w, y: _policy(cyloss.torch.linear_label_scores(x, w, y)),
        lambda x, w, y: _policy(cyloss.torch.label_scores(x @ w.T, y)),
        lambda x, w, y: _policy(_pytorchs_scores(x @ w.T, y)),
    ],
}
