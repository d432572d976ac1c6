"""`label_scores`: its signature and documentation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from cyloss._backends import BACKENDS, on_either_device
from cyloss._plan import label_summary

if TYPE_CHECKING:
    from cyloss._types import Array, Floats, Ranks


class LabelScores(NamedTuple):
    log_prob: Floats
    entropy: Floats
    rank: Ranks


@on_either_device
def label_scores(
    logits: Array,
    labels: Array,
    /,
    *,
    axis: int | None = None,
    ignore_index: int | None = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    device: str | None = None,
    stream: Any = None,
) -> LabelScores:
    """Each sample's `log_prob` of its label, its `entropy`, and its label's `rank`, in one pass.

    `rank` is the label's place in a stable descending sort, from 0, so `0 <= rank < k` is a
    top-k hit. An ignored sample gives `(0, 0, -1)`, and one with no softmax `(nan, nan, -1)`. The
    keywords are those of `softmax_cross_entropy`.

    >>> import cyloss
    >>> scores = cyloss.label_scores([[5.0, 5.0], [0.0, 9.0]], [1, -100])
    >>> scores.log_prob.round(4).tolist(), scores.rank.tolist()
    ([-0.6931, 0.0], [1, -1])
    """
    options = temperature, softcap
    plan = label_summary(
        "label_scores", logits, labels, axis, ignore_index, device, stream, options
    )
    return LabelScores(*BACKENDS[plan.on_gpu](plan))
