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
def test_other_caps_are_computed_in_double(
    device, monkeypatch, dtype, softcap, temperature, is_in_float
):
    gpu, names = _device.device_of(0), []
    monkeypatch.setattr(gpu, "programs", {})
    monkeypatch.setattr(gpu, "kernel", lambda *a, find=gpu.kernel: names.append(a[1]) or find(*a))
    x = (softcap * temperature * np.linspace(-2, 2, 150)).reshape(3, 50).astype(dtype)
    check(device, call(SCE, x, np.arange(3), softcap=softcap, temperature=temperature))
    assert {"small" in name for name in names if "cross_entropy" in name} == {is_in_float}
