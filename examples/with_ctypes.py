"""Call cyloss through a C function pointer, as a JIT compiler or another language would."""

from __future__ import annotations

from ctypes import byref, c_double, c_ssize_t
from typing import Any

import numpy as np

import cyloss.ctypes as c_api


def value_and_grad(logits: Any, targets: Any) -> tuple[float, np.ndarray]:
    logits = np.ascontiguousarray(logits, np.float32)
    targets = np.ascontiguousarray(targets, np.float32).reshape(logits.shape)
    loss, grad, bad_index = c_double(), np.empty_like(logits), c_ssize_t()
    status = c_api.binary_cross_entropy_with_logits_f32(
        logits.ctypes, targets.ctypes, logits.size, None,
        byref(loss), None, grad.ctypes, byref(bad_index),
    )  # fmt: skip
    if status != c_api.STATUS_OK:
        raise ValueError(f"index {bad_index.value}: {c_api.status_message(status).decode()}")
    return loss.value, grad


if __name__ == "__main__":
    print(*value_and_grad([2.0, -1.0, 0.5], [1, 0, 0]))
