"""Classification losses and their gradients for NumPy arrays."""

# isort: off
from cyloss._host import openmp as _openmp  # noqa: F401  # it must load the CPU backend first

# isort: on
import sys as _sys
import typing as _typing

from cyloss import boosting as boosting
from cyloss import cuda as cuda
from cyloss._api import losses as _losses  # noqa: F401  # these three declare the functions
from cyloss._api import plain_functions as _plain_functions
from cyloss._api.config import __version__ as __version__
from cyloss._api.config import get_include as get_include
from cyloss._api.config import show_config as show_config
from cyloss._api.public import PUBLISHED as _PUBLISHED
from cyloss._cpu import get_num_threads as get_num_threads
from cyloss._cpu import set_num_threads as set_num_threads
from cyloss._linear import functions as _linear_functions  # noqa: F401

if _typing.TYPE_CHECKING:
    from cyloss._api.losses import *  # noqa: F403
    from cyloss._api.plain_functions import *  # noqa: F403
    from cyloss._linear.functions import *  # noqa: F403
else:
    globals().update(_PUBLISHED)
    __all__ = ["__version__", *sorted(name for name in globals() if not name.startswith("_"))]

# Stored pickles name these modules, so the names must go on leading to what they held.
_sys.modules["cyloss._margin_loss"] = boosting._margin_loss
for _name in "cyloss._scores", "cyloss._sigmoid", "cyloss._softmax":
    _sys.modules[_name] = _plain_functions
