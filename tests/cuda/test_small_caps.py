"""Which soft caps the GPU computes in float."""

import numpy as np
import pytest
from support.catalog import SCE, call
from support.checks import check

from cyloss.cuda import _device


@pytest.mark.parametrize(
    ("dtype", "softcap", "temperature", "is_in_float"),
    [
        (np.float32, 64, 2, True),
        (np.float32, 65, 1, False),
        (np.float32, 64, 2.1, False),
        (np.float32, 0.9, 1, False),
        (np.float32, 1, 0.003, False),
        (np.float64, 30, 1, False),
    ],
)
def test_other_caps_are_computed_in_double(device, dtype, softcap, temperature, is_in_float):
    programs = _device.device_for([], 0).programs
    programs.clear()
    x = (softcap * temperature * np.linspace(-2, 2, 150)).reshape(3, 50).astype(dtype)
    check(device, call(SCE, x, np.arange(3), softcap=softcap, temperature=temperature))
    assert {"small" in choices.kernels.name for (choices, *_), *_ in programs} == {is_in_float}
