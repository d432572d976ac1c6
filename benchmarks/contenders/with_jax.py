"""`jax.jit` over optax. Each loss takes the arguments of its cyloss namesake."""

from __future__ import annotations

import math
from typing import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.case import Case
from benchmarks.contenders import Call
from benchmarks.inputs import Inputs


def softmax_cross_entropy(
    logits: Array,
    targets: Array,
    axis: int = -1,
    label_smoothing: float = 0.0,
    class_weight: Array | None = None,
    sample_weight: Array | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Array:
    if temperature != 1:
        logits = logits / temperature
    if softcap is not None:
        logits = softcap * jnp.tanh(logits / softcap)
    if label_smoothing:
        targets = optax.smooth_labels(jax.nn.one_hot(targets, logits.shape[-1]), label_smoothing)
    if targets.shape == logits.shape:
        losses = optax.softmax_cross_entropy(logits, targets, axis=axis)
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets, axis=axis)
    if z_loss:
        losses = losses + z_loss * jax.nn.logsumexp(logits, axis) ** 2
    weights = sample_weight if class_weight is None else jnp.take(class_weight, targets)
    return jnp.average(losses, weights=weights)


def softmax_focal_loss(logits: Array, labels: Array, gamma: float = 2.0) -> Array:
    entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.mean((-jnp.expm1(-entropy)) ** gamma * entropy)


def softmax_kl_divergence(logits: Array, targets: Array, temperature: float = 1.0) -> Array:
    return jnp.mean(optax.kl_divergence(jax.nn.log_softmax(logits / temperature), targets))


def distillation_loss(
    logits: Array, teacher_logits: Array, beta: float = 0.0, temperature: float = 1.0
) -> Array:
    log_p, log_q = (jax.nn.log_softmax(each / temperature) for each in (logits, teacher_logits))
    divergence = optax.losses.kl_divergence_with_log_targets
    if beta in (0, 1):
        return jnp.mean(divergence(log_q, log_p) if beta else divergence(log_p, log_q))
    log_m = jnp.logaddexp(log_q + math.log(beta), log_p + math.log1p(-beta))
    return jnp.mean(beta * divergence(log_m, log_q) + (1 - beta) * divergence(log_m, log_p))


def softmax_entropy(logits: Array) -> Array:
    log_p = jax.nn.log_softmax(logits)
    return -(jnp.exp(log_p) * log_p).sum(-1).mean()


def cross_entropy(probabilities: Array, targets: Array) -> Array:
    return -(targets * jnp.log(probabilities)).sum(-1).mean()


def binary_cross_entropy(probabilities: Array, targets: Array) -> Array:
    return -(targets * jnp.log(probabilities) + (1 - targets) * jnp.log(1 - probabilities)).mean()


def binary_cross_entropy_with_logits(
    logits: Array, targets: Array, weight: Array | float = 1.0, pos_weight: Array | None = None
) -> Array:
    if pos_weight is not None:
        weight = weight * (1 + (pos_weight - 1) * targets)  # Holds for targets of 0 and 1.
    return jnp.mean(weight * optax.sigmoid_binary_cross_entropy(logits, targets))


def sigmoid_focal_loss(
    logits: Array,
    targets: Array,
    alpha: float = 0.25,
    gamma: float = 2.0,
    background: int | None = None,
) -> Array:
    if background is not None:
        targets = jax.nn.one_hot(targets - int(background == 0), logits.shape[-1])
    return jnp.mean(optax.sigmoid_focal_loss(logits, targets, alpha=alpha, gamma=gamma))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "softmax_cross_entropy": softmax_cross_entropy,
    "softmax_focal_loss": softmax_focal_loss,
    "softmax_kl_divergence": softmax_kl_divergence,
    "distillation_loss": distillation_loss,
    "softmax_entropy": softmax_entropy,
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": binary_cross_entropy,
    "binary_cross_entropy_with_logits": binary_cross_entropy_with_logits,
    "sigmoid_focal_loss": sigmoid_focal_loss,
    "log_softmax": jax.nn.log_softmax,
}


def prepare(case: Case, inputs: Inputs) -> Call | None:
    if case.hessian or case.loss not in FUNCTIONS:
        return None
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    function = FUNCTIONS[case.loss]
    arrays = [jnp.array(array) for array in inputs.arrays]
    if case.targets == "none":
        forward = jax.jit(function)
        return lambda: (None, forward(*arrays).block_until_ready())

    # A mean over this many samples overflows float16.
    working_dtype = jnp.promote_types(case.dtype, jnp.float32)
    target_dtype = jnp.int32 if case.targets == "labels" else working_dtype
    weights = {name: jnp.array(inputs.keywords[name]) for name in case.weights}

    def value(prediction: Array, *targets: Array, **weights: Array) -> Array:
        converted = [each.astype(target_dtype) for each in targets]
        return function(prediction.astype(working_dtype), *converted, **case.options, **weights)

    value_and_grad = jax.jit(jax.value_and_grad(value))

    def call() -> tuple[Array, Array]:
        loss, grad = value_and_grad(*arrays, **weights)
        return loss.block_until_ready(), grad.block_until_ready()

    return call
