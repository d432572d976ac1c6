"""`cyloss.ctypes` declares what is pinned, and the manual's recipe for Numba is right."""

import re
from pathlib import Path

import numpy as np
import pins
import pytest
from binding import c_type, default_options, parameters_of
from support.catalog import SCE, call
from support.checks import assert_between, expected
from support.optional import import_or_skip

import cyloss.ctypes as c_api

MANUAL = Path(__file__).parents[2] / "docs/c-api.md"


def test_the_names_and_signatures():
    assert {*dir(c_api)} == {*pins.CONSTANTS, *pins.FUNCTIONS, "default_options"}
    assert {name: getattr(c_api, name) for name in pins.CONSTANTS} == pins.CONSTANTS
    for name, (result, _) in pins.FUNCTIONS.items():
        function = getattr(c_api, name)
        assert function.restype is c_type(result)
        assert [*function.argtypes] == [c_type(spelling) for spelling, _ in parameters_of(name)]
    assert not hasattr(c_api, "softmax")


def test_the_options():
    options, pinned = c_api.default_options(threads=3, beta=0.5), default_options()
    offsets = {name: offset for name, (_, offset) in options.dtype.fields.items()}
    assert offsets == {name: offset for offset, _, name, _ in pins.OPTIONS}
    pinned.threads, pinned.beta = 3, 0.5
    assert options.tobytes() == bytes(pinned)
    with pytest.raises(ValueError, match="smoothing"):
        c_api.default_options(smoothing=0.1)
    with pytest.raises(TypeError, match="sample_weight is an array"):
        c_api.default_options(sample_weight=np.ones(1))


@pytest.fixture(scope="module")
def row_losses():
    import_or_skip("numba")
    (code,) = re.findall(r"needs: numba -->\n```python\n(.*?)```", MANUAL.read_text("utf-8"), re.S)
    made = {}
    exec(code, made)
    return made["row_losses"]


def test_the_recipe_for_numba(row_losses):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(0, 30, (5000, 37)).astype(np.float32), rng.integers(37, size=5000)
    labels[::9] = -100
    case = call(SCE, logits, labels, label_smoothing=0.1, reduction="none")
    for result, ends in zip(row_losses(logits, labels), expected(case)):
        assert_between(result, ends, "row_losses")
    assert row_losses.get_metadata(row_losses.signatures[0])["parfors"]


def test_the_recipe_refuses_bad_input(row_losses):
    logits, labels = np.zeros((4, 3), np.float32), np.zeros(4, np.int64)
    for arguments in (logits, labels + [0, 0, 3, 0]), (logits, labels[:3]):
        with pytest.raises(ValueError, match="label"):
            row_losses(*arguments)
    for arguments in (logits, labels.astype(np.int32)), (logits[:, ::2], labels):
        with pytest.raises(TypeError, match="No matching definition"):
            row_losses(*arguments)
