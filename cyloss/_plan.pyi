from typing import Any, Callable, TypedDict

from cyloss._view import View

class _Row(TypedDict):
    is_loss: bool
    is_elementwise: bool
    is_summary: bool
    has_checked_targets: bool
    takes_dense_targets: bool
    takes_labels: bool
    has_hessian: bool
    defaults: dict[str, float | None]
    variants: list[str]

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
    values: View | None
    result: View | None
    hessian: View | None
    second: View | None
    rank: View | None
    values_shape: tuple[int, ...]
    other_inputs: list[View] | None
    axis_order: list[int]
    checked_inputs: tuple[View | None, ...]
    returns_a_number: bool
    def out_views(self) -> list[View]: ...
    def request(self, value: bool, result: bool, hessian: bool) -> None: ...
    def bind_outputs(self, empty: Callable[[tuple[int, ...], Any], Any]) -> None: ...
    def deliver(self, loss: object) -> Any: ...

    variant: str
    only_label_counts: bool
    labels_decide_validity: bool
    weight_sum: str | None
    sizes: tuple[int, int, int, int]
    constants: dict[str, float]
    unweighted_cost: float
    unweighted_scales: dict[str, float]
    fingerprint: tuple[object, ...]
    def missing_kernel_error(self, device: str) -> NotImplementedError: ...
    def bad_input_error(self, inputs: tuple[View | None, ...]) -> ValueError: ...
    def extreme_divisor(self) -> Any: ...
    def rescale_weights(self, inputs: tuple[View | None, ...]) -> None: ...

def elementwise_loss(name: str, /, *arguments: object, **keywords: object) -> Plan: ...
def class_axis_loss(name: str, /, *arguments: object, **keywords: object) -> Plan: ...
def unlabelled_loss(name: str, /, *arguments: object) -> Plan: ...
def label_summary(name: str, /, *arguments: object) -> Plan: ...
def plain_function(name: str, /, *arguments: object, **keywords: object) -> Plan: ...
def elementwise_function(name: str, /, *arguments: object) -> Plan: ...
