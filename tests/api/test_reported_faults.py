"""Small inputs that other libraries have got wrong. Each id is a bug report on github.com."""

import numpy as np
import pytest
from numpy import inf
from support.catalog import BCE, BCEL, FLOATS, FOCAL, SCE, call, each_dtype, size_marks
from support.checks import check


def case(report, name, prediction, target, value, gradient=None, **options):
    if name != "log_softmax":
        options.setdefault("reduction", "sum")
    if isinstance(prediction, list):
        prediction = np.float32(prediction)
    faulty = call(name, prediction, target, **options)
    return pytest.param(faulty, value, gradient, id=report, marks=size_marks(prediction.shape))


# fmt: off
CASES = [
    case("scipy/scipy/issues/19521", SCE, [[20, 0]], [0],
         2.06115362e-9, [[-2.06115362e-9, 2.06115362e-9]]),
    case("pytorch/pytorch/issues/70348", SCE, [[1, 2]], [-100],
         0, [[0, 0]], reduction="mean"),
    case("pytorch/pytorch/issues/11551", SCE, [[1, 2], [-inf, -inf]], [0, -100],
         1.31326169, [[-0.73105858, 0.73105858], [0, 0]]),
    case("google-deepmind/optax/issues/896", SCE, [[0, -inf, 1]], [[0.25, 0, 0.75]],
         0.56326169, [[0.01894142, 0, -0.01894142]]),
    case("facebookresearch/pytext/pull/1698", SCE, [[0, -inf, 1]], [2],
         inf, [[0.23560809, -0.03333333, -0.20227475]], label_smoothing=0.1),
    case("pytorch/pytorch/issues/107680", SCE, [[0, 1], [0, 1]], [0, 1],
         0.56326169, [[-0.18276464, 0.18276464], [0.20170607, -0.20170607]],
         class_weight=[1, 3], reduction="mean"),
    case("pytorch/pytorch/issues/85791", SCE, np.zeros((70000, 4), "f2"), np.zeros(70000),
         1.38629436, reduction="mean"),
    case("pytorch/pytorch/issues/15508", SCE, [[0, 0, 0], [0, 0, 0]], np.uint8([1, 255]),
         1.09861229, ignore_index=255),
    case("PaddlePaddle/Paddle/issues/69859", "log_softmax", [0, -200], None,
         [0, -200]),
    case("scikit-learn/scikit-learn/issues/24315", BCE, [1, 0, 0], [1, 0, 1],
         [0, 0, 100], [0, 0, -1e12], reduction="none"),
    case("pytorch/pytorch/issues/49844", BCEL, [-inf, inf, -inf], [0, 1, 0.5],
         [0, 0, inf], [0, 0, -0.5], reduction="none"),
    case("scikit-learn/scikit-learn/issues/28046", BCEL, [-800, 0], [1, 0],
         [800, 0.69314718], [-1, 0.5], reduction="none"),
    case("pytorch/pytorch/issues/1939", BCEL, [[2], [-2]], [1, 0],
         0.12692801, [[-0.05960146], [0.05960146]], reduction="mean"),
    case("kornia/kornia/issues/918", FOCAL, [30, 30], [1, 0],
         [7.15629645e-21, 22.5], [-1.07344447e-20, 0.75], gamma=0.5, reduction="none"),
    case("kornia/kornia/issues/2115", FOCAL, [200, -200], [1, 1],
         [0, 50], [0, -0.25], reduction="none"),
    case("open-mmlab/mmdetection/issues/1299", FOCAL, [[1, -1]], [2],
         [[0.52640123, 0.17546708]], background=0, reduction="none"),
]
# fmt: on
REFUSED = {
    "pytorch/pytorch/issues/12372": (SCE, [[0, 0, 0]], [2**32 + 1], r"labels\[0\] is 4294967297"),
    "tensorflow/tensorflow/issues/8484": (SCE, [[0, 0, 0]], [-1], r"labels\[0\] is -1"),
    "Oneflow-Inc/oneflow/issues/10639": (BCE, [-0.5], [0], r"probabilities\[0\] is -0.5"),
}


@pytest.mark.parametrize(("faulty", "value", "gradient"), CASES)
def test_the_known_answer(device, faulty, value, gradient):
    results = check(device, faulty)
    np.testing.assert_allclose(results[0], value, rtol=1e-5, atol=0)
    if gradient is not None:
        np.testing.assert_allclose(results[1], gradient, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "faulty", [pytest.param(c.values[0], id=c.id, marks=c.marks) for c in CASES]
)
@each_dtype(FLOATS)
def test_in_each_dtype(device, faulty, dtype):
    check(device, faulty.but(prediction=faulty.prediction.astype(dtype)))


@pytest.mark.parametrize("report", REFUSED)
@each_dtype(FLOATS)
def test_the_known_refusal(device, report, dtype):
    name, prediction, target, message = REFUSED[report]
    faulty = call(name, np.array(prediction, dtype), target, reduction="sum")
    for method in faulty.methods:
        with pytest.raises(ValueError, match=message):
            faulty.run(device, method)
