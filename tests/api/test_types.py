"""What a type checker makes of a user's code."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import cyloss

USER_CODE = """
from typing import Any, Literal, Optional, Union

import numpy as np
from numpy.typing import NDArray
from typing_extensions import assert_type

import cyloss
from cyloss import special

Floats = NDArray[np.floating[Any]]
Maybe = Optional[Floats]


class OnGpu:
    __cuda_array_interface__: dict[str, Any] = {}


def use(x: NDArray[np.float32], y: list[int], either: Literal["sum", "none"]) -> None:
    loss = cyloss.softmax_cross_entropy
    assert_type(loss(x, y), float)
    assert_type(loss(x, y, reduction="sum", z_loss=1e-4), float)
    assert_type(loss(x, y, reduction="none", axis=1), Floats)
    assert_type(loss(x, y, reduction=either), Union[float, Floats])
    assert_type(loss.grad(x, y, reduction="none"), Floats)
    assert_type(loss.value_and_grad(x, y), tuple[float, Floats])
    assert_type(loss.value_and_grad(x, y, reduction="none"), tuple[Floats, Floats])
    assert_type(loss.grad_and_hess(x, y), tuple[Floats, Floats])
    assert_type(loss.grad(OnGpu(), y), Any)
    assert_type(cyloss.softmax_entropy(x), float)
    assert_type(cyloss.linear_cross_entropy(x, x, y, None), float)
    assert_type(cyloss.linear_cross_entropy.grad(x, x, y), tuple[Maybe, Maybe, Maybe])
    assert_type(cyloss.softmax(x, (0, 1)), Floats)
    assert_type(cyloss.softmax(OnGpu()), Any)
    assert_type(cyloss.sigmoid(x), Floats)
    assert_type(cyloss.logsumexp(x), Floats)
    assert_type(cyloss.logsumexp(x, None), np.floating[Any])
    assert_type(cyloss.logsumexp(x, weights=y, return_sign=True), tuple[Floats, Floats])
    assert_type(cyloss.label_scores(x, y).rank, NDArray[np.int64])
    assert_type(cyloss.label_scores.grad(x, y, grad_output=(y, None)), Floats)
    assert_type(cyloss.linear_label_scores(x, x, y).entropy, Floats)
    assert_type(
        cyloss.linear_label_scores.grad(x, x, y, grad_output=(1, y)), tuple[Maybe, Maybe, Maybe]
    )
    assert_type(special.expit, np.ufunc)
    assert_type(special.logsumexp(x, return_sign=True), tuple[Floats, Floats])

    # An ignore that is not needed is an error too.
    loss(x, y, smoothing=0.1)  # type: ignore[call-overload]
    loss(x, y, gamma=1.0)  # type: ignore[call-overload]
    loss(x, y, reduction="none", smoothing=0.1)  # type: ignore[call-overload]
    loss(x, y, reduction="average")  # type: ignore[call-overload]
    loss(x, y).shape  # type: ignore[attr-defined]
    cyloss.nll_loss.grad_and_hess(x, y)  # type: ignore[attr-defined]
"""


def test_mypy_knows_the_results(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(USER_CODE)
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    run = subprocess.run(
        [sys.executable, "-m", "mypy", *options, tmp_path / "user.py"],
        cwd=Path(cyloss.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout


def test_every_keyword_of_a_loss_is_known_beside_a_reduction():
    source = (Path(cyloss.__file__).parent / "_api/types.py").read_text()
    losses = [getattr(cyloss, name) for name in cyloss.__all__]
    for loss in filter(lambda each: hasattr(each, "grad"), losses):
        for name, each in inspect.signature(loss.grad).parameters.items():
            assert each.default is each.empty or name == "reduction" or f"    {name}: " in source
