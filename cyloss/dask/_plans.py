"""Plans a call without running it, for its errors, its shapes and its divisor."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

import cyloss
from cyloss import _plan
from cyloss._derived import Parameters
from cyloss._linear_call import Layer, checked_layer, working_dtype
from cyloss._linear_gradients import checked_names
from cyloss._plan import OPERATIONS, Plan

LINEAR = "linear_cross_entropy"


@functools.cache
def parameters_of(path: str) -> Parameters:
    """`path` is a function's name, with that of any method after a dot."""
    return Parameters(operator.attrgetter(path)(cyloss))


def _plan_of_logits(arguments: dict[str, Any]) -> Plan:
    layer = checked_layer(*(arguments.pop(name, None) for name in Layer._fields))
    checked_names(arguments.pop("wrt", ()))
    shape = (*layer.hidden.shape[:-1], len(layer.weight))
    logits = np.broadcast_to(np.zeros((), working_dtype(layer)), shape)
    arguments.update(logits=logits, targets=arguments.pop("labels"), axis=-1)
    plan = plan_of("softmax_cross_entropy", arguments)
    if not plan.settings["has_labels"]:
        raise ValueError(f"labels has shape {shape}; expected one for each row: shape {shape[:-1]}")
    return plan


def plan_of(name: str, given: dict[str, Any]) -> Plan:
    if name == LINEAR:
        return _plan_of_logits(dict(given))
    row, parameters = OPERATIONS[name], parameters_of(name)
    arguments = {**parameters.defaults, **given}
    if row["is_loss"]:
        return parameters.call(parameters.function.__wrapped__, arguments)
    x, options = arguments.pop(parameters.required[0]), tuple(map(arguments.pop, row["defaults"]))
    if row["is_elementwise"]:
        return _plan.elementwise_function(name, x, None, None, None)
    if row["takes_labels"]:
        labels = map(arguments.get, ("labels", "axis", "ignore_index"))
        return _plan.label_summary(name, x, *labels, None, None, options)
    axis = arguments.pop("axis")
    return _plan.plain_function(name, x, axis, None, None, None, options, **arguments)
