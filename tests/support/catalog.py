"""The table of operations that the shared tests run over, and ordinary inputs for each.

A row is one operation with one form of target and one choice of its own keywords. A new loss, or a
new keyword of an old one, is a new row.
"""

import inspect
import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pytest

import cyloss
from support import reference

try:
    from ml_dtypes import bfloat16
except ImportError:
    bfloat16 = None

BFLOAT16 = pytest.param(
    bfloat16, id="bfloat16", marks=pytest.mark.skipif(bfloat16 is None, reason="needs ml_dtypes")
)
PRECISIONS = [np.float32, np.float64]
FLOATS = [np.float16, BFLOAT16, *PRECISIONS]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
REDUCTIONS = ["mean", "sum", "none"]
LOSS_NAMES = [*reference.ELEMENTWISE, *reference.CLASS_AXIS]
METHODS = ["__call__", "grad", "value_and_grad"]

BCE, BCEL = "binary_cross_entropy", "binary_cross_entropy_with_logits"
FOCAL, CE, NLL, SCE = "sigmoid_focal_loss", "cross_entropy", "nll_loss", "softmax_cross_entropy"
SOFTMAX_FOCAL, KL = "softmax_focal_loss", "softmax_kl_divergence"
DISTILLATION, ENTROPY, SCORES = "distillation_loss", "softmax_entropy", "label_scores"
SCORES_GRAD = "label_scores_grad"
PUBLIC_NAMES = [name for name in [*LOSS_NAMES, *reference.PLAIN] if name != SCORES_GRAD]
LINEAR_NAMES = ["linear_cross_entropy", "linear_label_scores"]
HESSIAN_NAMES = [BCEL, FOCAL, SCE, SOFTMAX_FOCAL]


class Tensor:
    """Stands for another library's CPU tensor. It is here so that any process can unpickle it."""

    def __init__(self, array, _directory):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def methods_of(name):
    """The value comes first, and last the method that gives the value with the most beside it."""
    if name in HESSIAN_NAMES:
        return [*METHODS[:2], "grad_and_hess", METHODS[2]]
    return METHODS if name in LOSS_NAMES else METHODS[:1]


def label_scores_grad(
    logits, labels, /, *, d_log_prob=None, d_entropy=None, axis=None, ignore_index=-100,
    temperature=1.0, softcap=None, out=None, device=None, stream=None,
):  # fmt: skip
    """`label_scores.grad`, with a keyword for each array, as the tests expect of any function."""
    return cyloss.label_scores.grad(
        logits, labels, grad_output=(d_log_prob, d_entropy), axis=axis, ignore_index=ignore_index,
        temperature=temperature, softcap=softcap, out=out, device=device, stream=stream,
    )  # fmt: skip


def function_named(name):
    return label_scores_grad if name == SCORES_GRAD else getattr(cyloss, name)


def parameters_of(name):
    """test_interface.py pins them."""
    return list(inspect.signature(function_named(name)).parameters)


def stacked(log_prob, entropy, rank):
    """The results of `label_scores` as one array, which the tests can treat like any other."""
    assert (entropy.dtype, rank.dtype) == (log_prob.dtype, np.int64)
    return np.stack([log_prob, entropy, rank.astype(log_prob.dtype)])


class Call(NamedTuple):
    """One call of a public function. For a plain gradient, `target` is its `grad_output`."""

    name: str
    prediction: object
    target: object
    options: dict

    @property
    def arrays(self):
        return (self.prediction,) if self.target is None else (self.prediction, self.target)

    @property
    def methods(self):
        has_no_hessian = self.options.get("softcap") is not None or self.options.get("z_loss")
        methods = methods_of(self.name)
        return [each for each in methods if not (has_no_hessian and each == "grad_and_hess")]

    def but(self, **changes):
        """The same call with another prediction, target or keywords."""
        fields = {key: changes.pop(key) for key in ("prediction", "target") if key in changes}
        return self._replace(**fields, options={**self.options, **changes})

    def run(self, device, method="__call__"):
        result = self.handed_to(device, method)
        return stacked(*result) if self.name == SCORES else result

    def handed_to(self, device, method):
        function, options = function_named(self.name), dict(self.options)
        if method == "__call__":
            options.pop("grad_output", None)
        else:
            function = getattr(function, method)
        if method == "grad_and_hess" and not isinstance(options.get("out", ()), tuple):
            options["out"] = options["out"], None  # a lone array is the gradient's, as elsewhere
        return device.call(function, *self.arrays, **options)


def call(name, prediction, target=None, **options):
    return Call(name, prediction, target, options)


def without(shape, axis):
    axis %= len(shape)
    return shape[:axis] + shape[axis + 1 :]


def weights(shape, seed=1):
    """Unequal weights. Every fifth is 0, but never the last, where a bad tail would show."""
    values = np.random.default_rng(seed).uniform(0.2, 3, shape)
    values.flat[2:-1:5] = 0
    return values


def signed(shape, seed=2):
    return np.random.default_rng(seed).normal(size=shape)


# Makers of arguments: (generator, the prediction's shape, class axis) -> array.


def logits(rng, shape, axis):
    return rng.normal(0, 3, shape)


def probabilities(rng, shape, axis):
    return rng.uniform(0.001, 0.999, shape)


def distributions(rng, shape, axis):
    values = rng.uniform(0.05, 1, shape) ** 2
    return values / values.sum(axis, keepdims=True)


def log_distributions(rng, shape, axis):
    return np.log(distributions(rng, shape, axis))


def hard(rng, shape, axis):
    return rng.integers(0, 2, shape).astype(np.float32)


def soft(rng, shape, axis):
    """In [0, 1], with both ends common. Rows do not sum to 1, which no loss may assume."""
    return np.clip(rng.uniform(-0.3, 1.2, shape), 0, 1)


def draw_labels(rng, samples, count, ignored):
    values = rng.integers(0, count, samples)
    values.flat[:1] = count - 1  # the last class lies in a vector's tail
    values.flat[3::7] = ignored
    return values


def labels(rng, shape, axis):
    return draw_labels(rng, without(shape, axis), shape[axis], ignored=-100)


def focal_labels(rng, shape, axis):
    return draw_labels(rng, shape[:-1], shape[-1] + 1, ignored=-1)


def class_weights(rng, shape, axis):
    return weights(shape[axis])


def column_weights(rng, shape, axis):
    return weights(shape[-1:])


def term_weights(rng, shape, axis):
    return weights(shape)


def upstreams(rng, shape, axis):
    """One for each sample, in eighths, which any dtype holds. Some are 0."""
    return np.asarray(rng.integers(-6, 7, without(shape, axis)) / 8)


def class_count(rng, shape, axis):
    return shape[axis]


class Variant(NamedTuple):
    id: str
    name: str
    prediction: object
    target: object
    options: dict  # a callable value is a maker

    @property
    def is_elementwise(self):
        return self.name in reference.ELEMENTWISE or self.name in reference.MAPS

    @property
    def is_loss(self):
        return self.name in LOSS_NAMES

    @property
    def has_labels(self):
        return self.target in (labels, focal_labels)

    def takes(self, parameter):
        return parameter in parameters_of(self.name)

    def loss_shape(self, shape, axis=-1):
        return shape if self.is_elementwise else without(shape, axis)

    def make(self, shape, dtype=np.float32, axis=-1, seed=0, **options):
        """A call on seeded random input. Elementwise losses take no notice of `axis`."""
        if self.is_elementwise:
            axis = -1
        else:
            options["axis"] = axis
        recipe = np.random.default_rng(seed), shape, axis
        prediction = np.asarray(self.prediction(*recipe)).astype(dtype)
        target = self.target and np.asarray(self.target(*recipe))
        if self.target in (soft, logits):
            target = target.astype(dtype)
        own = {key: item(*recipe) if callable(item) else item for key, item in self.options.items()}
        return Call(self.name, prediction, target, {**own, **options})


def row(id, name, prediction, target=None, **options):
    return Variant(id, name, prediction, target, options)


VARIANTS = [
    row("bce", BCE, probabilities, soft),
    row("bce_hard", BCE, probabilities, hard),
    row("bcel", BCEL, logits, hard),
    row("bcel_soft", BCEL, logits, soft, pos_weight=column_weights),
    row("focal", FOCAL, logits, hard),
    row("focal_soft", FOCAL, logits, soft, alpha=None, gamma=1.5),
    row("focal_labels", FOCAL, logits, focal_labels, background=0),
    row("focal_background_last", FOCAL, logits, focal_labels, background=class_count, gamma=0.5),
    row("ce", CE, distributions, labels),
    row("ce_dense", CE, distributions, soft, class_weight=class_weights),
    row("nll", NLL, log_distributions, labels, class_weight=class_weights),
    row("nll_dense", NLL, log_distributions, soft),
    row("sce", SCE, logits, labels),
    row("sce_smooth", SCE, logits, labels, label_smoothing=0.1, class_weight=class_weights),
    row("sce_dense", SCE, logits, soft),
    row("sce_dense_smooth", SCE, logits, soft, label_smoothing=0.2, class_weight=class_weights),
    row("sce_capped", SCE, logits, labels, temperature=0.7, softcap=6.0, z_loss=0.01),
    row("softmax_focal", SOFTMAX_FOCAL, logits, labels, class_weight=class_weights, gamma=1.5),
    row("kl", KL, logits, soft, temperature=1.7),
    row("distil", DISTILLATION, logits, logits),
    row("distil_mixed", DISTILLATION, logits, logits, beta=0.3, temperature=1.7),
    row("distil_reverse", DISTILLATION, logits, logits, beta=1, temperature=0.6),
    row("entropy", ENTROPY, logits, temperature=1.3),
    row("scores", SCORES, logits, labels),
    row("scores_capped", SCORES, logits, labels, temperature=0.7, softcap=6.0),
    row("scores_grad", SCORES_GRAD, logits, labels, d_log_prob=upstreams, d_entropy=upstreams),
    row(
        "scores_grad_capped",
        SCORES_GRAD,
        logits,
        labels,
        d_log_prob=-1.5,
        d_entropy=upstreams,
        temperature=0.7,
        softcap=6.0,
    ),
    row("log_softmax", "log_softmax", logits),
    row("log_softmax_floor", "log_softmax", logits, shift_floor=-6.0),
    row("softmax", "softmax", logits),
    row("log_softmax_tempered", "log_softmax", logits, temperature=0.6, shift_floor=-20.0),
    row("softmax_tempered", "softmax", logits, temperature=1.7),
    row("logsumexp", "logsumexp", logits),
    row("logsumexp_weighted", "logsumexp", logits, weights=term_weights),
    row("sigmoid", "sigmoid", logits),
    row("log_sigmoid", "log_sigmoid", logits),
    row("log_softmax_grad", "log_softmax_grad", log_distributions, logits),
    row("softmax_grad", "softmax_grad", distributions, logits),
]
VARIANT = {variant.id: variant for variant in VARIANTS}
LOSSES = [variant for variant in VARIANTS if variant.is_loss]
ELEMENTWISE = [variant for variant in LOSSES if variant.is_elementwise]
ALONG_AXIS = [variant for variant in VARIANTS if not variant.is_elementwise]
CLASS_AXIS = [variant for variant in ALONG_AXIS if variant.is_loss]
CLASS_WEIGHTED = [variant for variant in CLASS_AXIS if variant.takes("class_weight")]
WITH_OUT = [variant for variant in VARIANTS if variant.takes("out")]
# Whose labels or targets are checked.
WITH_TARGETS = [each for each in LOSSES if each.takes("targets") or each.takes("labels")]
DENSE_ELEMENTWISE = [variant for variant in ELEMENTWISE if not variant.has_labels]
LABELLED = [variant for variant in LOSSES if variant.has_labels]

# One (shape, class axis) for each way to walk an array: narrow rows, wide rows, along the samples.
GEOMETRIES = [((37, 5), -1), ((9, 131), -1), ((3, 6, 19), 1)]


def each_variant(variants):
    return pytest.mark.parametrize("variant", variants, ids=attrgetter("id"))


def each_dtype(dtypes):
    return pytest.mark.parametrize("dtype", dtypes)


def size_marks(shape):
    return [pytest.mark.large] if math.prod(shape) > 200_000 else []


def each_shape(shapes):
    cases = [
        pytest.param(shape, id="x".join(map(str, shape)), marks=size_marks(shape))
        for shape in shapes
    ]
    return pytest.mark.parametrize("shape", cases)
