"""Public names, and what help(), inspect and pickle see of them."""

import inspect
import os
import pickle
import pydoc
import re

import pytest
from support import reference
from support.catalog import (
    BCE,
    BCEL,
    CE,
    DISTILLATION,
    ENTROPY,
    FOCAL,
    HESSIAN_NAMES,
    KL,
    LINEAR_NAMES,
    LOSS_NAMES,
    NLL,
    PUBLIC_NAMES,
    SCE,
    SCORES,
    SOFTMAX_FOCAL,
    methods_of,
)

import cyloss

EVERY_LOSS = {
    "reduction": "mean",
    **dict.fromkeys(["sample_weight", "normalizer", "out", "device", "stream"]),
}
CLASS_AXIS = {"axis": None, "ignore_index": -100, "class_weight": None}
FOCAL_KEYWORDS = dict.fromkeys(["weight", "background", "fg_num", "log_floor", "ignore_index"])
BINARY = {"weight": None, "ignore_index": None, "label_smoothing": 0.0}
SCE_KEYWORDS = {"label_smoothing": 0.0, "temperature": 1.0, "softcap": None, "z_loss": 0.0}
LOSS_SIGNATURES = {
    BCE: (["probabilities", "targets"], {**BINARY, "log_floor": -100.0}),
    BCEL: (["logits", "targets"], {**BINARY, "pos_weight": None}),
    FOCAL: (["logits", "targets"], {"alpha": 0.25, "gamma": 2.0, **FOCAL_KEYWORDS}),
    CE: (["probabilities", "targets"], {**CLASS_AXIS, "log_floor": -1e20}),
    NLL: (["log_probabilities", "targets"], CLASS_AXIS),
    SCE: (["logits", "targets"], {**CLASS_AXIS, **SCE_KEYWORDS}),
    SOFTMAX_FOCAL: (["logits", "labels"], {**CLASS_AXIS, "gamma": 2.0}),
    KL: (["logits", "targets"], {"axis": None, "temperature": 1.0}),
    DISTILLATION: (["logits", "teacher_logits"], {"axis": None, "beta": 0.0, "temperature": 1.0}),
    ENTROPY: (["logits"], {"axis": None, "temperature": 1.0}),
}
PLAIN_SIGNATURES = {
    "log_softmax": (["x", "axis"], {"shift_floor": None, "temperature": 1.0}),
    "softmax": (["x", "axis"], {"temperature": 1.0}),
    "logsumexp": (["x", "axis"], {"keepdims": False, "weights": None, "return_sign": False}),
    "sigmoid": (["x"], {}),
    "log_sigmoid": (["x"], {}),
    "log_softmax_grad": (["y", "grad_output", "axis"], {"temperature": 1.0}),
    "softmax_grad": (["y", "grad_output", "axis"], {"temperature": 1.0}),
}
UTILITIES = ["set_num_threads", "get_num_threads", "get_include", "show_config"]

LOSS_METHODS = [(name, method) for name in LOSS_NAMES for method in methods_of(name)]
each_method = pytest.mark.parametrize(("name", "method"), LOSS_METHODS)


def public(name, method="__call__"):
    function = getattr(cyloss, name)
    return function if method == "__call__" else getattr(function, method)


def split_signature(function):
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
    return positional, {each.name: each.default for each in parameters if each not in positional}


def test_public_names():
    assert {*PUBLIC_NAMES, *LINEAR_NAMES, *UTILITIES} <= set(cyloss.__all__)
    assert all(hasattr(cyloss, name) for name in cyloss.__all__)
    assert re.match(r"\d+\.\d+", cyloss.__version__)
    assert isinstance(cyloss.cuda.is_available(), bool)


def test_get_include_holds_the_header_alone():
    assert os.listdir(cyloss.get_include()) == ["cyloss.h"]


def test_every_public_loss_is_in_the_catalog():
    losses = {name for name in cyloss.__all__ if hasattr(public(name), "value_and_grad")}
    assert losses - {"linear_cross_entropy"} == set(LOSS_NAMES)  # which has test_linear.py
    assert {name for name in losses if hasattr(public(name), "grad_and_hess")} == {*HESSIAN_NAMES}


@each_method
def test_loss_signature(name, method):
    arrays, own = LOSS_SIGNATURES[name]
    positional, keywords = split_signature(public(name, method))
    assert [each.name for each in positional] == arrays
    assert all(each.kind is each.POSITIONAL_ONLY for each in positional)
    upstream = {} if method == "__call__" else {"grad_output": None}
    assert keywords == {**own, **EVERY_LOSS, **upstream}


@each_method
def test_calls_are_held_to_the_signature(name, method):
    function, x = public(name, method), [[0.5, 0.5]]
    arrays = [x] * len(LOSS_SIGNATURES[name][0])
    with pytest.raises(TypeError):
        function(*arrays[1:])
    with pytest.raises(TypeError):
        function(x, targets=x)
    with pytest.raises(TypeError):
        function(*arrays, None)


def test_the_signature_of_label_scores():
    positional, keywords = split_signature(cyloss.label_scores)
    assert [(each.name, each.kind.name) for each in positional] == [
        ("logits", "POSITIONAL_ONLY"),
        ("labels", "POSITIONAL_ONLY"),
    ]
    own = {"ignore_index": -100, "temperature": 1.0}
    assert keywords == {**own, **dict.fromkeys(["axis", "softcap", "device", "stream"])}
    of_gradient = {**keywords, "grad_output": inspect.Parameter.empty, "out": None}
    assert split_signature(cyloss.label_scores.grad) == (positional, of_gradient)


@pytest.mark.parametrize("name", [name for name in reference.PLAIN if SCORES not in name])
def test_plain_signature(name):
    names, own = PLAIN_SIGNATURES[name]
    positional, keywords = split_signature(public(name))
    assert [each.name for each in positional] == names
    assert {each.kind.name for each in positional} == {"POSITIONAL_OR_KEYWORD"}
    assert [each.default for each in positional if each.name == "axis"] in ([], [-1])
    assert keywords == {**own, "out": None, "device": None, "stream": None}


@each_method
def test_help_shows_the_signature_and_the_docstring(name, method):
    function = public(name, method)
    page = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert name in page
    assert inspect.getdoc(function).splitlines()[0] in page
    for parameter in inspect.signature(function).parameters:
        assert parameter in page


@pytest.mark.parametrize("name", [*LOSS_NAMES, *LINEAR_NAMES])
def test_help_explains_every_keyword(name):
    _, keywords = split_signature(public(name))
    assert [key for key in keywords if key not in inspect.getdoc(public(name))] == []


@pytest.mark.parametrize(
    ("name", "method"),
    [(name, method) for name in PUBLIC_NAMES for method in methods_of(name)]
    + [(SCORES, "grad"), ("linear_label_scores", "__call__"), ("linear_label_scores", "grad")],
)
def test_pickle_finds_the_same_function(name, method):
    function = public(name, method)
    for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1):
        assert pickle.loads(pickle.dumps(function, protocol)) == function
