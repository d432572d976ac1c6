"""The types of the public functions. Only type checkers import this module.

A result on the host is a `float` or an `ndarray`. One on a GPU is `Any`, for PyCUDA has no types.
"""

from typing import Any, Literal, Optional, Protocol, TypeVar, Union, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import ParamSpec, TypedDict, Unpack

P = ParamSpec("P")
Result = TypeVar("Result", covariant=True)


class DeviceArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


class DLPackArray(Protocol):
    def __dlpack__(self) -> Any: ...


Array = Union[ArrayLike, DeviceArray, DLPackArray]
Axes = Union[int, tuple[int, ...], None]
Reduction = Literal["mean", "sum", "none"]
Floats = NDArray[np.floating[Any]]
Ranks = NDArray[np.int64]
LayerGradients = tuple[Optional[Floats], Optional[Floats], Optional[Floats]]
ScoreUpstreams = tuple[Optional[Array], Optional[Array]]


class LossKeywords(TypedDict, total=False):
    """The keywords of all losses. An overload that names `reduction` cannot also use `P`."""

    alpha: Optional[Array]
    axis: Optional[int]
    background: Optional[int]
    beta: float
    bias: Optional[Array]
    class_weight: Optional[Array]
    device: Optional[str]
    fg_num: Optional[Array]
    gamma: float
    grad_output: Optional[Array]
    ignore_index: Optional[float]
    label_smoothing: float
    log_floor: Optional[float]
    normalizer: Optional[Array]
    out: Any
    pos_weight: Optional[Array]
    sample_weight: Optional[Array]
    softcap: Optional[float]
    stream: Any
    temperature: float
    weight: Optional[Array]
    wrt: Any
    z_loss: float


class ArrayFunction(Protocol[P, Result]):
    __name__: str

    @overload
    def __call__(self, x: DeviceArray, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Result: ...


class LogSumExp(Protocol[P]):
    """`logsumexp`, which gives a pair with `return_sign`, and a NumPy scalar for `axis=None`."""

    __name__: str

    @overload
    def __call__(self, x: DeviceArray, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, x: Array, axis: Axes = ..., *, return_sign: Literal[True], **kwargs: Any
    ) -> tuple[Floats, Floats]: ...
    @overload
    def __call__(
        self, x: Array, axis: None, *, weights: Optional[Array] = ...
    ) -> np.floating[Any]: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Floats: ...


Gradient = TypeVar("Gradient", covariant=True)


class Scores(ArrayFunction[P, Result], Protocol[P, Result, Gradient]):
    @property
    def grad(self) -> ArrayFunction[P, Gradient]: ...


Separate = TypeVar("Separate", covariant=True)


class ByReduction(Protocol[P, Result, Separate]):
    """A function that gives `Result` for a mean or a sum, and `Separate` for "none"."""

    __name__: str

    @overload
    def __call__(self, prediction: DeviceArray, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(
        self, *arrays: Optional[Array], reduction: Literal["none"], **options: Unpack[LossKeywords]
    ) -> Separate: ...
    @overload
    def __call__(
        self,
        *arrays: Optional[Array],
        reduction: Literal["mean", "sum"],
        **options: Unpack[LossKeywords],
    ) -> Result: ...
    @overload
    def __call__(
        self, *arrays: Optional[Array], reduction: Reduction, **options: Unpack[LossKeywords]
    ) -> Union[Result, Separate]: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Result: ...


class Loss(ByReduction[P, float, Floats], Protocol[P, Result]):
    """A loss with its gradient methods. `Result` is the type of the gradient."""

    @property
    def grad(self) -> ArrayFunction[P, Result]: ...
    @property
    def value_and_grad(self) -> ByReduction[P, tuple[float, Result], tuple[Floats, Result]]: ...


class LossWithHessian(Loss[P, Floats], Protocol[P]):
    @property
    def grad_and_hess(self) -> ArrayFunction[P, tuple[Floats, Floats]]: ...
