"""The table of the C-level functions, from which the build writes each form of their signatures.

`write_sources` refreshes the lists of functions in `_cpu.pxd` and `include/cyloss.h`, and writes
the definitions that `_cpu.pyx` and the C library include. Compiled callers depend on every row: add
rows at the end, and never change one.

setup.py runs this file before anything is built, so it imports no cyloss.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from pathlib import Path

_LOSS = "options loss losses grad bad_index"
_HESSIAN = "options grad hess bad_index"
_AXES = "outer classes inner"

# Maps each function to its parameters.
# - A key is `name`, or `name:operation` if the operation is not the name without "_grad_and_hess".
# - A parameter is `name`, or `name:field` to override its field in PARAMETERS.
FUNCTIONS = {
    "binary_cross_entropy": f"probabilities targets size {_LOSS}",
    "binary_cross_entropy_with_logits": f"logits targets size {_LOSS}",
    "sigmoid_focal_loss": f"logits labels targets rows classes {_LOSS}",
    "cross_entropy": f"probabilities labels targets {_AXES} {_LOSS}",
    "nll_loss": f"log_probabilities labels targets {_AXES} {_LOSS}",
    "softmax_cross_entropy": f"logits labels targets {_AXES} {_LOSS}",
    "log_softmax": f"x {_AXES} options out",
    "log_softmax_grad": f"y grad_output:targets {_AXES} options out",
    "softmax": f"x {_AXES} options out",
    "softmax_grad": f"y grad_output:targets {_AXES} options out",
    "logsumexp": f"x {_AXES} options out:values",
    "softmax_focal_loss": f"logits labels {_AXES} {_LOSS}",
    "softmax_kl_divergence": f"logits targets {_AXES} {_LOSS}",
    "binary_cross_entropy_with_logits_grad_and_hess": f"logits targets size {_HESSIAN}",
    "sigmoid_focal_loss_grad_and_hess": f"logits labels targets rows classes {_HESSIAN}",
    "softmax_cross_entropy_grad_and_hess": f"logits labels targets {_AXES} {_HESSIAN}",
    "softmax_focal_loss_grad_and_hess": f"logits labels {_AXES} {_HESSIAN}",
    "distillation_loss": f"logits teacher_logits {_AXES} {_LOSS}",
    "softmax_entropy": f"logits {_AXES} {_LOSS}",
    "label_scores": f"logits labels {_AXES} options log_prob entropy rank bad_index",
    "weighted_logsumexp:logsumexp": f"x weights {_AXES} options out:values sign",
    "sigmoid": "x size options out",
    "log_sigmoid": "x size options out",
    "logsumexp_grad:logsumexp": f"x weights grad_output {_AXES} options out",
    "label_scores_grad": f"logits labels d_log_prob d_entropy {_AXES} options grad bad_index",
}
# Each parameter's type, and its field of `Pointers` in from_pointers.pxd.
PARAMETERS = {
    **dict.fromkeys(
        ["logits", "log_probabilities", "probabilities", "x", "y"], ("const real*", "prediction")
    ),
    **dict.fromkeys(["targets", "teacher_logits", "weights"], ("const real*", "targets")),
    "labels": ("const int64_t*", "labels"),
    **dict.fromkeys(["grad_output", "d_log_prob"], ("const real*", "grad_output")),
    "d_entropy": ("const real*", "second_grad_output"),
    **dict.fromkeys(["outer", "rows", "size"], ("Py_ssize_t", "outer")),
    "classes": ("Py_ssize_t", "classes"),
    "inner": ("Py_ssize_t", "inner"),
    "options": ("const Options*", "options"),
    "loss": ("double*", "loss"),
    **dict.fromkeys(["losses", "log_prob"], ("real*", "values")),
    **dict.fromkeys(["grad", "out"], ("real*", "result")),
    "hess": ("real*", "hessian"),
    **dict.fromkeys(["entropy", "sign"], ("real*", "second")),
    "rank": ("int64_t*", "rank"),
    "bad_index": ("Py_ssize_t*", "bad_index"),
}
_MARKER = "The build writes this list from _host/c_functions.py."


def _rows() -> Iterator[tuple[str, str, list[tuple[str, str, str]]]]:
    """Yields each function's name, its operation, and each parameter's type, name and field."""
    for key, words in FUNCTIONS.items():
        name, _, operation = key.partition(":")
        parameters = []
        for parameter, _, field in (word.partition(":") for word in words.split()):
            kind, usual_field = PARAMETERS[parameter]
            parameters.append((kind, parameter, field or usual_field))
        yield name, (operation or name.removesuffix("_grad_and_hess")).upper(), parameters


def _wrapped(items: list[str], indent: int, width: int) -> list[str]:
    """Joins items with commas, and wraps them into lines without breaking an item."""
    text = ", ".join(item.replace(" ", "~") for item in items)
    return [" " * indent + line.replace("~", " ") for line in textwrap.wrap(text, width - indent)]


def functions() -> Iterator[tuple[str, list[str], str]]:
    """Yields each function in each precision: its name, its parameters, and the call it makes."""
    for name, operation, parameters in _rows():
        fields = {field: "NULL" for _, field in PARAMETERS.values()}
        fields.update(classes="1", inner="1")
        fields.update((field, parameter) for _, parameter, field in parameters)
        del fields["options"]  # it is a separate argument of `call`
        pointers = ", ".join(f"{field}={value}" for field, value in fields.items())
        for bits, real in (32, "float"), (64, "double"):
            typed = [f"{kind.replace('real', real)} {each}" for kind, each, _ in parameters]
            call = f"call(Operation.{operation}, Dtype.FLOAT{bits}, options, Pointers({pointers}))"
            yield f"{name}_f{bits}", typed, call


def _cython_head(start: str, parameters: list[str]) -> str:
    return "\n".join([f"cdef {start}(", *_wrapped(parameters, 4, 100), ") noexcept nogil"])


def _in_c(parameter: str) -> str:
    return parameter.replace("* ", " *").replace("Options", "cyloss_options")


def _header_lines() -> Iterator[str]:
    yield "#define CYLOSS_FUNCTIONS(X, real, suffix)"
    for name, _, parameters in _rows():
        lines = _wrapped([_in_c(f"{kind} {each}") for kind, each, _ in parameters], 8, 96)
        yield from [f"    X({name}##suffix, (", *lines[:-1], lines[-1] + "))"]


def library_prototypes() -> Iterator[str]:
    """Yields the declarations for libcyloss.h."""
    for name, parameters, _ in functions():
        typed = [_in_c(each).replace("Py_ssize_t", "ptrdiff_t") for each in parameters]
        yield "\n".join([f"int cyloss_{name}(", *_wrapped(typed, 4, 98)]) + ");"


def write_if_changed(path: Path, text: str) -> None:
    """Writes a file only if its text changes, so that an unchanged file causes no rebuild."""
    if not path.exists() or path.read_text("utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")


def _replace_list(path: Path, text: str, end: str | None = None) -> None:
    """Replaces what lies between the line that holds the marker and `end`, or the file's end."""
    old = path.read_text("utf-8")
    start = old.index("\n", old.index(_MARKER)) + 1
    write_if_changed(path, old[:start] + text + (old[old.index(end, start) :] if end else ""))


def write_sources(package: Path, generated: Path) -> None:
    """Updates `_cpu.pxd` and `cyloss.h` in `package`, and writes two .pxi files to `generated`."""
    declarations = ""
    in_module = in_library = 'from libc.stdint cimport int64_t\ninclude "cyloss/_host/c_api.pxi"\n'
    for name, parameters, call in functions():
        head = _cython_head(f"int {name}", parameters)
        declarations += f"\n{head}\n"
        in_module += f"{head}:\n    return {call}\n\n"
        head = _cython_head(f"public int cyloss_{name}", parameters)
        in_library += f"{head}:\n    return {call}\n\n"
    _replace_list(package / "_cpu.pxd", declarations)
    _replace_list(package / "include/cyloss.h", " \\\n".join(_header_lines()), "\n\n")
    write_if_changed(generated / "c_functions.pxi", in_module)
    write_if_changed(generated / "library_functions.pxi", in_library)
