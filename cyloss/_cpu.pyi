"""The types of what _cpu.pyx offers to Python."""

from contextvars import ContextVar
from typing import Any

import numpy as np

from cyloss._plan.plan import Plan

_instruction_set: str
_has_openmp: bool
_threads_of_task: ContextVar[int]
__pyx_capi__: dict[str, object]

def set_num_threads(n: int | None) -> None: ...
def get_num_threads() -> int: ...
def _execute(
    plan: Plan, value: bool = False, gradient: bool = False, hessian: bool = False, /
) -> Any: ...
def _mean_divisor(plan: Plan) -> Any: ...
def _default_options() -> bytes: ...
def _new_expit_and_log_expit() -> tuple[np.ufunc, np.ufunc]: ...
