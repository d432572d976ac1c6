"""The losses and functions of cyloss for Dask's arrays. Their results are lazy."""

from typing import TYPE_CHECKING, Any

from cyloss._api.function import FUNCTIONS as _FUNCTIONS
from cyloss.dask._functions import lazy as _lazy

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...

else:
    __all__ = sorted(_FUNCTIONS)
    globals().update({name: _lazy(name) for name in __all__})
