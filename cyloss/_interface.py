"""The only module that `_linear`, `torch` and `dask` may import from the layers below them.

`FUNCTIONS` maps each public name to a `Function`, which can run a call, outline its shapes, or sum
what its mean divides by. The other names read arrays as the planner does, and give the functions of
`cyloss.torch` and `cyloss.dask` their signatures and docstrings.
"""

from typing import TYPE_CHECKING

from cyloss._api import losses  # noqa: F401  # importing it adds the losses to FUNCTIONS
from cyloss._api.docstrings import EXAMPLE_INPUTS, docstring_of
from cyloss._api.function import (
    FUNCTIONS,
    METHODS,
    Function,
    Outline,
    gpu_backend,
    placeholder,
    result_dtype,
    working_dtype,
)
from cyloss._api.plain_functions import LabelScores, with_named_upstreams
from cyloss._api.public import publish, signature_of, with_methods
from cyloss._api.signature import ARRAY_PARAMETERS, SCORE_UPSTREAMS, STORED_SUMS, Arguments
from cyloss._cpu import _begin_large_call as begin_large_call
from cyloss._cpu import _is_task as is_task
from cyloss._host.openmp import load_pytorchs_runtime
from cyloss._plan.errors import in_whole_array
from cyloss._plan.plan import WideNormalizer, values_shape
from cyloss._plan.view import (
    as_array,
    host_array,
    host_output,
    read_tensor,
    refuse_masks,
    single_number,
)
from cyloss.cuda import is_available as gpu_is_available

if TYPE_CHECKING:
    from cyloss._api.types import (  # noqa: F401
        Array,
        LayerGradients,
        Loss,
        P,
        Reduction,
        Scores,
        ScoreUpstreams,
    )

__all__ = [
    # Calls.
    "FUNCTIONS", "METHODS", "Arguments", "Function", "LabelScores", "Outline", "WideNormalizer",
    "in_whole_array", "placeholder", "result_dtype", "values_shape", "working_dtype",
    "SCORE_UPSTREAMS", "STORED_SUMS", "with_named_upstreams",
    # Signatures and docstrings.
    "ARRAY_PARAMETERS", "EXAMPLE_INPUTS", "docstring_of", "publish", "signature_of",
    "with_methods",
    # Arrays.
    "as_array", "host_array", "host_output", "read_tensor", "refuse_masks", "single_number",
    "begin_large_call",
    # Threads and devices.
    "gpu_backend", "gpu_is_available", "is_task", "load_pytorchs_runtime",
]  # fmt: skip
