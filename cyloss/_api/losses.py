"""Declares the losses: their parameters and documentation. public.py makes them callable."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cyloss._api.public import loss, loss_with_hessian

if TYPE_CHECKING:
    from cyloss._api.types import Array, Reduction


@loss
def binary_cross_entropy(
    probabilities: Array,
    targets: Array,
    /,
    *,
    weight: Array | None = None,
    log_floor: float | None = -100.0,
    label_smoothing: float = 0.0,
    ignore_index: float | None = None,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Binary cross entropy of probabilities `p` and targets `t`.

    Each element costs `-t log(p) - (1 - t) log(1 - p)`, and its gradient is
    `(p - t) / max(p (1 - p), 1e-12)`. If you have logits, `binary_cross_entropy_with_logits` is
    more accurate.

    Examples
    --------
    >>> import cyloss
    >>> round(cyloss.binary_cross_entropy([0.9, 0.2], [1, 0]), 6)
    0.164252
    >>> cyloss.binary_cross_entropy.grad([0.5, 0.5], [1, 0]).tolist()
    [-1.0, 1.0]
    """


@loss_with_hessian
def binary_cross_entropy_with_logits(
    logits: Array,
    targets: Array,
    /,
    *,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    label_smoothing: float = 0.0,
    ignore_index: float | None = None,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Binary cross entropy of logits `x` and targets `t`.

    Each element costs `-pos_weight t log(sigmoid(x)) - (1 - t) log(sigmoid(-x))`.

    Examples
    --------
    >>> import cyloss
    >>> loss, grad = cyloss.binary_cross_entropy_with_logits.value_and_grad([0.0, -800.0], [0, 1])
    >>> round(loss, 6), grad.tolist()
    (400.346574, [0.25, -0.5])
    """


@loss_with_hessian
def sigmoid_focal_loss(
    logits: Array,
    targets: Array,
    /,
    *,
    alpha: Array | None = 0.25,
    gamma: float = 2.0,
    weight: Array | None = None,
    background: int | None = None,
    fg_num: Array | None = None,
    log_floor: float | None = None,
    ignore_index: float | None = None,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Focal loss of logits: a binary cross entropy in which easy elements count for less.

    Each element costs its binary cross entropy times `a (1 - pt)^gamma`. With `p` the sigmoid and
    `t` the target, `pt = t p + (1 - t)(1 - p)` and `a = alpha t + (1 - alpha)(1 - t)`.

    With `background`, `targets` holds a label for each row of classes instead, and a row labelled
    -1 is ignored unless `ignore_index` names another label. `log_floor` bounds `log(p)` in the
    value only.

    Examples
    --------
    >>> import cyloss
    >>> losses = cyloss.sigmoid_focal_loss([[1.0, -1.0]], [2], background=0, reduction="none")
    >>> losses.round(6).tolist()
    [[0.526401, 0.175467]]
    """


@loss
def cross_entropy(
    probabilities: Array,
    targets: Array,
    /,
    *,
    axis: int | None = None,
    ignore_index: int | None = -100,
    class_weight: Array | None = None,
    log_floor: float | None = -1e20,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Cross entropy of probabilities `p` and targets `t`.

    Each sample costs `-sum_c class_weight_c t_c log(p_c)`. The gradient divides by at least
    `exp(log_floor)`. For logits, which PyTorch's `cross_entropy` takes, use
    `softmax_cross_entropy`.

    Examples
    --------
    >>> import cyloss
    >>> round(cyloss.cross_entropy([[0.25, 0.75], [0.5, 0.5]], [1, 0]), 6)
    0.490415
    """


@loss
def nll_loss(
    log_probabilities: Array,
    targets: Array,
    /,
    *,
    axis: int | None = None,
    ignore_index: int | None = -100,
    class_weight: Array | None = None,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Negative log-likelihood: the cross entropy of log-probabilities `x` and targets `t`.

    Each sample costs `-sum_c class_weight_c t_c x_c`.

    Examples
    --------
    >>> import cyloss
    >>> cyloss.nll_loss([[-0.5, -1.0], [-2.0, -0.25]], [1, -100])
    1.0
    """


@loss_with_hessian
def softmax_cross_entropy(
    logits: Array,
    targets: Array,
    /,
    *,
    axis: int | None = None,
    ignore_index: int | None = -100,
    class_weight: Array | None = None,
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Cross entropy of logits `x` and targets `t`: the usual loss of a classifier.

    Each sample costs `-sum_c class_weight_c u_c log_softmax(x)_c`. For C classes, the smoothed
    target is `u = (1 - label_smoothing) t + label_smoothing / C`.

    Examples
    --------
    >>> import cyloss
    >>> loss, grad = cyloss.softmax_cross_entropy.value_and_grad([[0.0, 0.0]], [1])
    >>> round(loss, 6), grad.tolist()
    (0.693147, [[0.5, -0.5]])
    >>> f"{cyloss.softmax_cross_entropy([[40.0, 0.0]], [0]):.6e}"
    '4.248354e-18'
    """


@loss_with_hessian
def softmax_focal_loss(
    logits: Array,
    labels: Array,
    /,
    *,
    axis: int | None = None,
    ignore_index: int | None = -100,
    class_weight: Array | None = None,
    gamma: float = 2.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Focal loss over classes: a cross entropy in which easy samples count for less.

    A sample with label `y` and softmax `p` costs `-class_weight[y] (1 - p_y)^gamma log(p_y)`.

    Examples
    --------
    >>> import cyloss
    >>> round(cyloss.softmax_focal_loss([[0.0, 0.0]], [1]), 6)
    0.173287
    """


@loss
def softmax_kl_divergence(
    logits: Array,
    targets: Array,
    /,
    *,
    axis: int | None = None,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """KL divergence between target probabilities `t` and the softmax of logits `x`.

    Each sample costs `sum_c t_c (log(t_c) - log_softmax(x / temperature)_c)`. The mean is over
    samples, as with PyTorch's `batchmean`. If the targets are logits, use `distillation_loss`.

    Examples
    --------
    >>> import cyloss
    >>> round(cyloss.softmax_kl_divergence([[0.0, 0.0]], [[0.25, 0.75]]), 6)
    0.130812
    """


@loss
def distillation_loss(
    logits: Array,
    teacher_logits: Array,
    /,
    *,
    axis: int | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Divergence between a student's softmax `p` and a teacher's `q`, both given as logits.

    `beta=0` gives `KL(q, p)`, and `beta=1` gives `KL(p, q)`. Between them a sample costs
    `beta KL(q, m) + (1 - beta) KL(p, m)`, with `m = beta q + (1 - beta) p`.

    `temperature` divides both sets of logits, and there is no factor `temperature**2`. The teacher
    gets no gradient. Logits with four or more axes need `axis`.

    Examples
    --------
    >>> import cyloss
    >>> round(cyloss.distillation_loss([[0.0, 1.0, 3.0]], [[2.0, 0.0, 1.0]]), 6)
    1.513234
    """


@loss
def softmax_entropy(
    logits: Array,
    /,
    *,
    axis: int | None = None,
    temperature: float = 1.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Entropy of the softmax of logits, in nats.

    With `p = softmax(logits / temperature)`, each sample costs `-sum_c p_c log(p_c)`. Logits with
    four or more axes need `axis`.

    Examples
    --------
    >>> import cyloss
    >>> round(cyloss.softmax_entropy([[0.0, 0.0, float("-inf")]]), 6)
    0.693147
    """
