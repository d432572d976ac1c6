"""ONNX Runtime, which has no gradients and so runs only the plain functions."""

from __future__ import annotations

import os

import numpy as np
import onnxruntime
from onnx import helper

from benchmarks.case import Case
from benchmarks.contenders import Call
from benchmarks.inputs import Inputs

OPERATORS = {"log_softmax": "LogSoftmax"}
OPSET = 13


def prepare(case: Case, inputs: Inputs) -> Call | None:
    if case.loss not in OPERATORS:
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(_model(case), options, ["CPUExecutionProvider"])

    (x,) = inputs.arrays
    return lambda: (None, *session.run(None, {"x": x}))


def _model(case: Case) -> bytes:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(case.dtype))
    x, y = (helper.make_tensor_value_info(name, element, case.shape) for name in "xy")
    node = helper.make_node(OPERATORS[case.loss], ["x"], ["y"], axis=case.axis)
    model = helper.make_model_gen_version(
        helper.make_graph([node], case.loss, [x], [y]),
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    return bytes(model.SerializeToString())
