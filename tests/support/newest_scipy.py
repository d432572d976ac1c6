"""The results of SciPy 1.17, which cyloss.special follows. Beside an old NumPy, they are lent."""

import io
import pickle
import warnings

import numpy as np
import pytest
import scipy.special

from support import lent_reference

IS_INSTALLED = tuple(map(int, scipy.__version__.split(".")[:2])) >= (1, 17)


def _rebuilt(data, dtype, shape, is_scalar):
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array[()] if is_scalar else array


class _Pickler(pickle.Pickler):
    """NumPy 1 cannot read the pickles of NumPy 2."""

    def reducer_override(self, item):
        if not isinstance(item, (np.ndarray, np.generic)):
            return NotImplemented
        return _rebuilt, (item.tobytes(), item.dtype.str, item.shape, np.isscalar(item))


def _pickled(item):
    _Pickler(file := io.BytesIO()).dump(item)
    return file.getvalue()


def of_scipy(name, *args, **kwargs):
    """Before NumPy 1.22, the ufuncs have the dtypes of the SciPy that runs beside it."""
    if IS_INSTALLED or name.endswith("expit"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return getattr(scipy.special, name)(*args, **kwargs)
    if not lent_reference.ADDRESS:
        pytest.skip("needs SciPy 1.17")
    return pickle.loads(lent_reference.ask(_pickled((name, args, kwargs))))


def answer(question):
    """What the lender runs."""
    name, args, kwargs = pickle.loads(question)
    return _pickled(of_scipy(name, *args, **kwargs))
