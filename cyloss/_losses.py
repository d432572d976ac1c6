"""The losses: their signatures and documentation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cyloss._backends import number_on_host
from cyloss._gradient_methods import loss, loss_with_hessian
from cyloss._plan import Plan, class_axis_loss, elementwise_loss, unlabelled_loss

if TYPE_CHECKING:
    from cyloss._types import Array, Reduction


def _has_axes(value: Any) -> bool:
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return isinstance(value, (list, tuple)) or hasattr(value, "__cuda_array_interface__")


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
) -> Plan:
    """Binary cross entropy of probabilities: `-t log(p) - (1 - t) log(1 - p)`.

    `probabilities` and `targets` have the same shape, and lie in [0, 1]. Each log is at least
    `log_floor`, and the gradient is `(p - t) / max(p (1 - p), 1e-12)`. `weight` broadcasts to the
    probabilities and multiplies; `sample_weight` also enters the mean's divisor.
    `label_smoothing` moves each target that share of the way to 1/2.

    >>> import cyloss
    >>> round(cyloss.binary_cross_entropy([0.9, 0.2], [1, 0]), 6)
    0.164252
    >>> cyloss.binary_cross_entropy.grad([0.5, 0.5], [1, 0]).tolist()
    [-1.0, 1.0]
    """
    return elementwise_loss(
        "binary_cross_entropy", probabilities, targets, weight,
        reduction, sample_weight, normalizer, grad_output, out, device, stream, ignore_index,
        (log_floor, label_smoothing),
    )  # fmt: skip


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
) -> Plan:
    """Binary cross entropy of logits: `-pos_weight t log(s(x)) - (1 - t) log(s(-x))`.

    `s` is the sigmoid. `targets` has the shape of `logits`, and lies in [0, 1]. `weight` and
    `pos_weight` broadcast to the logits; `sample_weight` also enters the mean's divisor.
    `label_smoothing` moves each target that share of the way to 1/2.

    >>> import cyloss
    >>> loss, grad = cyloss.binary_cross_entropy_with_logits.value_and_grad([0.0, -800.0], [0, 1])
    >>> round(loss, 6), grad.tolist()
    (400.346574, [0.25, -0.5])
    """
    return elementwise_loss(
        "binary_cross_entropy_with_logits", logits, targets, weight,
        reduction, sample_weight, normalizer, grad_output, out, device, stream, ignore_index,
        (label_smoothing,), pos_weight=pos_weight,
    )  # fmt: skip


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
) -> Plan:
    """Focal loss of logits: their binary cross entropy, times `a (1 - pt)^gamma`.

    `pt = t p + (1 - t)(1 - p)` with `p` the sigmoid, and `a = alpha t + (1 - alpha)(1 - t)`, or 1
    for `alpha=None`; there may be an `alpha` for each class of the last axis. `targets` has the
    shape of `logits`, unless `background` is given: it then holds a label for each row of C
    classes. `background=0` numbers the classes 1..C, `background=C` numbers them 0..C-1, and by
    default label -1 ignores its row. `fg_num=n` is `normalizer=max(n, 1)`. `log_floor` bounds
    `log(p)` in the value.

    >>> import cyloss
    >>> losses = cyloss.sigmoid_focal_loss([[1.0, -1.0]], [2], background=0, reduction="none")
    >>> losses.round(6).tolist()
    [[0.526401, 0.175467]]
    """
    count = None if fg_num is None else number_on_host("fg_num", fg_num, stream)
    is_per_class = not isinstance(alpha, float) and _has_axes(alpha)
    return elementwise_loss(
        "sigmoid_focal_loss", logits, targets, weight,
        reduction, sample_weight, normalizer, grad_output, out, device, stream, ignore_index,
        (log_floor, None if is_per_class else alpha, gamma),
        alphas=alpha if is_per_class else None, background=background, fg_num=count,
    )  # fmt: skip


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
) -> Plan:
    """Cross entropy of probabilities: `-sum_c class_weight_c t_c log(p_c)`.

    For logits, which PyTorch's function of this name takes, use `softmax_cross_entropy`.
    `targets` is a label for each sample, or has the shape of `probabilities`. Classes lie on
    `axis`, by default the last. Each log is at least `log_floor`, and the gradient divides by at
    least `exp(log_floor)`.

    >>> import cyloss
    >>> round(cyloss.cross_entropy([[0.25, 0.75], [0.5, 0.5]], [1, 0]), 6)
    0.490415
    """
    return class_axis_loss(
        "cross_entropy", probabilities, targets, axis, ignore_index, class_weight,
        reduction, sample_weight, normalizer, grad_output, out, device, stream,
        (log_floor,),
    )  # fmt: skip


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
) -> Plan:
    """Cross entropy of log-probabilities: `-sum_c class_weight_c t_c x_c`.

    `targets` is a label for each sample, or has the shape of `log_probabilities`. Classes lie on
    `axis`, by default the last.

    >>> import cyloss
    >>> cyloss.nll_loss([[-0.5, -1.0], [-2.0, -0.25]], [1, -100])
    1.0
    """
    return class_axis_loss(
        "nll_loss", log_probabilities, targets, axis, ignore_index, class_weight,
        reduction, sample_weight, normalizer, grad_output, out, device, stream, (),
    )  # fmt: skip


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
) -> Plan:
    """Cross entropy of logits: `-sum_c class_weight_c u_c log_softmax(x)_c`.

    `u = (1 - label_smoothing) t + label_smoothing / C` for C classes, which lie on `axis`, by
    default the last. `targets` is a label for each sample, or has the shape of `logits`. A sample
    whose label is `ignore_index` does not count, and a logit of `-inf` masks its class.

    The logits are first divided by `temperature`, and then become `softcap * tanh(x / softcap)`.
    Each sample that counts also costs `z_loss * logsumexp(x)^2`.

    >>> import cyloss
    >>> loss, grad = cyloss.softmax_cross_entropy.value_and_grad([[0.0, 0.0]], [1])
    >>> round(loss, 6), grad.tolist()
    (0.693147, [[0.5, -0.5]])
    >>> f"{cyloss.softmax_cross_entropy([[40.0, 0.0]], [0]):.6e}"
    '4.248354e-18'
    """
    return class_axis_loss(
        "softmax_cross_entropy", logits, targets, axis, ignore_index, class_weight,
        reduction, sample_weight, normalizer, grad_output, out, device, stream,
        (label_smoothing, temperature, softcap, z_loss),
    )  # fmt: skip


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
) -> Plan:
    """Focal loss over classes: `-class_weight[y] (1 - p_y)^gamma log(p_y)`, with `p` the softmax.

    `labels` holds a class `y` for each sample. Classes lie on `axis`, by default the last.

    >>> import cyloss
    >>> round(cyloss.softmax_focal_loss([[0.0, 0.0]], [1]), 6)
    0.173287
    """
    return class_axis_loss(
        "softmax_focal_loss", logits, labels, axis, ignore_index, class_weight,
        reduction, sample_weight, normalizer, grad_output, out, device, stream,
        (gamma,),
    )  # fmt: skip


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
) -> Plan:
    """KL divergence from logits: `sum_c t_c (log(t_c) - log_softmax(x / temperature)_c)`.

    `targets` holds probabilities, in the shape of `logits`. Classes lie on `axis`, by default the
    last. The mean is over samples, as with PyTorch's `batchmean`.

    >>> import cyloss
    >>> round(cyloss.softmax_kl_divergence([[0.0, 0.0]], [[0.25, 0.75]]), 6)
    0.130812
    """
    return class_axis_loss(
        "softmax_kl_divergence", logits, targets, axis, None, None,
        reduction, sample_weight, normalizer, grad_output, out, device, stream,
        (temperature,),
    )  # fmt: skip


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
) -> Plan:
    """The divergence of a student's softmax `p` from a teacher's `q`, each at `temperature`.

    `beta=0` gives `KL(q, p)`, and `beta=1` gives `KL(p, q)`. Between them it is
    `beta KL(q, m) + (1 - beta) KL(p, m)`, with `m = beta q + (1 - beta) p`. Either argument may
    hold log-probabilities. There is no factor `temperature**2`, and no gradient for the teacher.
    Logits with four or more axes need `axis`.

    >>> import cyloss
    >>> round(cyloss.distillation_loss([[0.0, 1.0, 3.0]], [[2.0, 0.0, 1.0]]), 6)
    1.513234
    """
    return unlabelled_loss(
        "distillation_loss", logits, teacher_logits, axis,
        reduction, sample_weight, normalizer, grad_output, out, device, stream,
        (temperature, beta),
    )  # fmt: skip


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
) -> Plan:
    """The entropy of `p = softmax(logits / temperature)`, in nats: `-sum_c p_c log(p_c)`.

    Logits with four or more axes need `axis`.

    >>> import cyloss
    >>> round(cyloss.softmax_entropy([[0.0, 0.0, float("-inf")]]), 6)
    0.693147
    """
    return unlabelled_loss(
        "softmax_entropy", logits, None, axis,
        reduction, sample_weight, normalizer, grad_output, out, device, stream,
        (temperature,),
    )  # fmt: skip
