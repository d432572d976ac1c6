"""The types of what dlpack.pyx offers to Python."""

from typing import Any

import numpy as np

CUDA_DEVICE: int
RAW_BFLOAT16: np.dtype[Any]

def widened(bfloat16s: np.ndarray) -> np.ndarray: ...
def move_to_cuda(capsule: object, address: int, device: int, is_bfloat16: bool) -> None: ...
def capsule_address(capsule: object) -> int: ...
