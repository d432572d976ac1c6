from typing import Any

import numpy as np

class View:
    name: str
    array: Any
    dtype: np.dtype[Any]
    own_shape: tuple[int, ...]
    code: int
    on_device: bool
    ndim: int
    displaced: View | None
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    def moved_to_host(self, array: np.ndarray[Any, Any]) -> View: ...
    def overlaps(self, other: View | None) -> bool: ...
    def coincides_with(self, other: View) -> bool: ...

def view_of_input(name: str, source: object) -> View: ...
def host_array(name: str, source: object, remedy: str = "") -> np.ndarray[Any, Any]: ...
def checked_out(
    name: str, out: object, prediction: View, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> View: ...
def share_memory(a: View, b: View) -> bool: ...
