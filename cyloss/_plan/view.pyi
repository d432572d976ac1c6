"""The types of what view.pyx offers to Python."""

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
    is_indirect: bool
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    def moved_to_host(self, array: np.ndarray[Any, Any]) -> View: ...

def view_of_input(name: str, source: object) -> View: ...
def host_array(name: str, source: object, remedy: str = "") -> np.ndarray[Any, Any]: ...
def single_number(name: str, source: object) -> Any: ...
def gpu_view(name: str, source: object) -> View | None: ...
def read_tensor(name: str, tensor: object) -> View: ...
def result_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]: ...
def working_dtype(dtypes: Any) -> np.dtype[Any]: ...
