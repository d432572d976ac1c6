"""Each function of cyloss.torch in PyTorch's own operators, for float64 with the classes last."""

import math

import torch

F = torch.nn.functional


def reduced(losses, counts, reduction="mean", sample_weight=None, normalizer=None):
    """`counts` is what each loss adds to a mean's divisor."""
    if sample_weight is not None:
        losses, counts = losses * sample_weight, counts * sample_weight
    if normalizer is None:
        normalizer = counts.sum() if reduction == "mean" else 1
    return (losses if reduction == "none" else losses.sum()) / normalizer


def floored(logarithm, floor):
    """A floor that leaves the gradient alone."""
    return logarithm if floor is None else logarithm + (floor - logarithm).clamp(min=0).detach()


def elementwise(formula):
    def loss(x, t, *, weight=1, ignore_index=None, background=None, fg_num=None, **options):
        shared = {key: options.pop(key) for key in {*options} & SHARED}
        if background is not None:
            is_kept = (t != (-1 if ignore_index is None else ignore_index))[..., None]
            t = t[..., None] == torch.arange(x.shape[-1]) + (background == 0)
        else:
            is_kept = t != (torch.nan if ignore_index is None else ignore_index)
        if fg_num is not None:
            shared["normalizer"] = max(fg_num, 1)
        counts = is_kept.expand(x.shape).double()
        return reduced(formula(x, t * counts, **options) * weight * counts, counts, **shared)

    return loss


def class_axis(formula):
    def loss(x, t=None, *, axis=-1, ignore_index=-100, class_weight=None, **options):
        shared = {key: options.pop(key) for key in {*options} & SHARED}
        w = torch.ones(x.shape[-1]).double() if class_weight is None else class_weight
        kept = counts = torch.ones(x.shape[:-1]).double()
        if t is not None and t.shape != x.shape:
            kept = kept * (t != ignore_index)
            t = (t[..., None] == torch.arange(x.shape[-1])).double()
            counts = kept * (w * t).sum(-1)
        return reduced(formula(x, t, w, **options) * kept, counts, **shared)

    return loss


SHARED = {"reduction", "sample_weight", "normalizer"}


def smoothed(t, share, classes):
    return t * (1 - share) + share / classes


def tempered(x, temperature, softcap=None):
    return x / temperature if softcap is None else softcap * (x / temperature / softcap).tanh()


@elementwise
def binary_cross_entropy(p, t, log_floor=-100, label_smoothing=0):
    t = smoothed(t, label_smoothing, 2)
    return -t * floored(p.log(), log_floor) - (1 - t) * floored((-p).log1p(), log_floor)


@elementwise
def binary_cross_entropy_with_logits(x, t, pos_weight=None, label_smoothing=0):
    t = smoothed(t, label_smoothing, 2)
    return F.binary_cross_entropy_with_logits(x, t, pos_weight=pos_weight, reduction="none")


@elementwise
def sigmoid_focal_loss(x, t, alpha=0.25, gamma=2, log_floor=None):
    balance = 1 if alpha is None else alpha * t + (1 - alpha) * (1 - t)
    focus = balance * (t * (-x).sigmoid() + (1 - t) * x.sigmoid()) ** gamma
    log_p = F.logsigmoid(x)
    excess = focus * t * (floored(log_p, log_floor) - log_p)
    return focus * F.binary_cross_entropy_with_logits(x, t, reduction="none") - excess.detach()


@class_axis
def cross_entropy(p, t, w, log_floor=-1e20):
    least = p + (math.exp(log_floor) - p).clamp(min=0).detach()
    return -(w * t * least.log()).sum(-1)


@class_axis
def nll_loss(x, t, w):
    return -(w * t * x).sum(-1)


@class_axis
def softmax_cross_entropy(x, t, w, label_smoothing=0, temperature=1, softcap=None, z_loss=0):
    x, t = tempered(x, temperature, softcap), smoothed(t, label_smoothing, x.shape[-1])
    return z_loss * x.logsumexp(-1) ** 2 - (w * t * x.log_softmax(-1)).sum(-1)


@class_axis
def softmax_focal_loss(x, t, w, gamma=2):
    log_p = (t * x.log_softmax(-1)).sum(-1) - (1 - t.sum(-1))  # any value if it is ignored
    return -(w * t).sum(-1) * (-log_p.expm1()) ** gamma * log_p


@class_axis
def softmax_kl_divergence(x, t, w, temperature=1):
    return F.kl_div((x / temperature).log_softmax(-1), t, reduction="none").sum(-1)


@class_axis
def distillation_loss(x, t, w, beta=0, temperature=1):
    p, q = (x / temperature).softmax(-1), (t / temperature).softmax(-1)
    middle = {0: p, 1: q}.get(beta, beta * q + (1 - beta) * p)
    of_teacher, of_student = ((each * (each / middle).log()).sum(-1) for each in (q, p))
    return {0: of_teacher, 1: of_student}.get(beta, beta * of_teacher + (1 - beta) * of_student)


@class_axis
def softmax_entropy(x, t, w, temperature=1):
    return torch.distributions.Categorical(logits=x / temperature).entropy()


def linear_cross_entropy(hidden, weight, labels, bias=None, **options):
    return softmax_cross_entropy(F.linear(hidden, weight, bias), labels, **options)


def label_scores(x, labels, axis=-1, ignore_index=-100, temperature=1, softcap=None):
    x, is_kept = tempered(x, temperature, softcap), labels != ignore_index
    options = {"ignore_index": ignore_index, "reduction": "none"}
    rank = (x.argsort(descending=True, stable=True) == labels[..., None]).int().argmax(-1)
    entropy = softmax_entropy(x, reduction="none") * is_kept
    return -softmax_cross_entropy(x, labels, **options), entropy, rank.where(is_kept, -1)


def linear_label_scores(hidden, weight, labels, bias=None, **options):
    return label_scores(F.linear(hidden, weight, bias), labels, **options)


def log_softmax(x, axis=-1, temperature=1, shift_floor=None):
    z = (x - x.detach().amax(-1, keepdim=True)) / temperature
    return floored(z, shift_floor).log_softmax(-1)


def softmax(x, axis=-1, temperature=1):
    return (x / temperature).softmax(-1)


def logsumexp(x, axis=-1, weights=1, keepdims=False, return_sign=False):
    total = (weights * x.exp()).sum(-1, keepdim=keepdims)
    return (total.abs().log(), total.sign().detach()) if return_sign else total.log()


def log_softmax_grad(y, upstream, axis=-1, temperature=1):
    return torch._log_softmax_backward_data(upstream, y, -1, y.dtype) / temperature


def softmax_grad(y, upstream, axis=-1, temperature=1):
    return torch._softmax_backward_data(upstream, y, -1, y.dtype) / temperature


sigmoid, log_sigmoid = torch.sigmoid, F.logsigmoid
