"""The types of what plan.pyx offers to Python. plan.pxd explains the members of `Plan`."""

from typing import Any, Callable, TypedDict

from cyloss._plan.view import View

class _Row(TypedDict):
    is_loss: bool
    is_elementwise: bool
    is_summary: bool
    has_checked_targets: bool
    has_hessian: bool
    defaults: dict[str, float | None]
    variants: list[str]
    sums_width: int

INPUTS: tuple[str, ...]
OUTPUTS: tuple[str, ...]
OPERATIONS: dict[str, _Row]

class WideNormalizer:
    fraction: float
    exponent: int
    def __init__(self, fraction: float, exponent: int) -> None: ...

class Plan:
    name: str
    row: _Row
    settings: dict[str, Any]
    axis: int
    class_axes: tuple[int, ...] | None
    on_gpu: bool
    device_index: int | None
    stream: Any
    stream_handle: int
    ignore_index: float | None
    prediction: View
    target: View | None
    weight: View | None
    class_weight: View | None
    pos_weight: View | None
    grad_output: View | None
    second_grad_output: View | None
    sums: View | None
    values: View | None
    result: View | None
    hessian: View | None
    second: View | None
    rank: View | None
    sums_out: View | None
    values_shape: tuple[int, ...]
    target_parameter: str | None
    axis_order: list[int]
    checked_inputs: tuple[View | None, ...]
    def request(self, value: bool, result: bool, hessian: bool) -> None: ...
    def bind_outputs(self, empty: Callable[[tuple[int, ...], Any], Any]) -> None: ...
    def deliver(self, loss: object) -> Any: ...

    variant: str
    only_label_counts: bool
    takes_blocks: bool
    sums_twice: bool
    checks_values: bool
    labels_decide_validity: bool
    weight_sum: str | None
    sizes: tuple[int, int, int, int]
    mean_count: int | None
    def only_sum_divisor(self) -> None: ...
    def missing_kernel_error(self, device: str) -> NotImplementedError: ...
    def bad_input_error(self, inputs: tuple[View | None, ...]) -> ValueError: ...

def usual_arguments(
    positional: tuple[str, ...], required: int, defaults: Any, args: Any, kwargs: Any
) -> dict[str, Any] | None: ...
def plan_call(name: str, defaults: dict[str, Any], given: dict[str, Any]) -> Plan: ...
def values_shape(
    shape: tuple[Any, ...],
    axes: int | tuple[int, ...] | None,
    target_shape: tuple[Any, ...] | None = None,
    keepdims: bool = False,
) -> tuple[Any, ...]: ...
def host_output(
    name: str, out: object, source_name: str, source: object, shape: tuple[int, ...], dtype: Any
) -> Any: ...
