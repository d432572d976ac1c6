from typing import Any, Callable

from cyloss._view import View

class Plan:
    name: str
    operation: int
    options: dict[str, Any]
    axis: int
    on_gpu: bool
    device_index: int | None
    ignore_index: int | None
    prediction: View
    target: View | None
    weight: View | None
    class_weight: View | None
    grad_output: View | None
    values: View | None
    result: View | None
    hessian: View | None
    axis_order: list[int]
    divides_by_weights: bool
    def out_views(self) -> list[View]: ...
    def class_unit(self, largest_weight: float) -> float: ...
    def needs_rescaling(
        self, weight_sum: float, smallest_weight: float, largest_weight: float
    ) -> bool: ...
    def scales(self, count: int, weight_sum: float, class_unit: float) -> dict[str, float]: ...
    def bind_outputs(self, empty: Callable[[tuple[int, ...], Any], Any]) -> None: ...
    def deliver(self, loss: float) -> Any: ...

def elementwise_loss(name: str, *arguments: object, **options: object) -> Plan: ...
def class_axis_loss(name: str, *arguments: object, **options: object) -> Plan: ...
def plain_function(name: str, *arguments: object, **options: object) -> Plan: ...
