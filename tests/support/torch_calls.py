"""Converts the arrays and the names of the catalog for `cyloss.torch`."""

import numpy as np
import torch

NO_GRADIENT = "softmax_grad", "log_softmax_grad"
RENAMED = {"cross_entropy": "probability_cross_entropy"}


def tensor(array):
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def array(result, dtype):
    return result.detach().double().numpy().astype(dtype)
