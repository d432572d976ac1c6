"""cyloss.special gives what scipy.special does."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.special
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support.newest_scipy import of_scipy
from support.optional import HAS_EXTENDED_PRECISION

from cyloss import special

WIDEST = np.longdouble if HAS_EXTENDED_PRECISION else np.float64
FLOATS = [np.float16, np.float32, np.float64, WIDEST, np.dtype(">f4")]
WHOLE = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint64, np.bool_]
NUMBERS = st.integers(-480, 480).map(lambda n: n / 16) | st.sampled_from([0, 1, 1, -1000, 1000])
SPECIAL = st.sampled_from([np.inf, -np.inf, -np.inf, np.nan])
SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5) | st.just((3, 40))


@st.composite
def arrays(draw, shapes=SHAPES, dtypes=FLOATS * 2 + WHOLE):
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    if dtype.kind == "f":
        elements = draw(st.sampled_from([NUMBERS, NUMBERS | NUMBERS | SPECIAL]))
    else:
        elements = st.integers(0, 30)
    array = draw(hnp.arrays(float, shapes, elements=elements)).astype(dtype)
    return draw(st.sampled_from([array, array.copy("F"), array[()]]))


def axes_of(array):
    rank = np.ndim(array)
    if rank == 0:
        return st.sampled_from([None, 0, -1, ()])
    return st.none() | st.integers(-rank, rank - 1) | hnp.valid_tuple_axes(rank)


def assert_agree(ours, theirs, floor=0.0):
    """To 100 units in the last place of the result, or of `floor`; 8 in float16."""
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    # SciPy wraps a complex logarithm around a pi that is only a float64.
    info = np.finfo(complex if ours.dtype == np.clongdouble else ours.dtype)
    unit = info.eps * (8 if info.bits == 16 else 100)
    ours, theirs = (np.asarray(x, np.promote_types(x.dtype, np.longdouble)) for x in (ours, theirs))
    np.testing.assert_allclose(
        ours, theirs, unit, unit * floor + 2 * np.longdouble(info.tiny) * info.eps
    )


@settings(max_examples=400)
@given(arrays(), st.data())
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(name, x, data):
    assume(x.ndim or np.lib.NumpyVersion(np.__version__) >= "2.0.0")  # or SciPy widens a scalar
    axis = data.draw(axes_of(x))
    # SciPy subtracts unsigned integers as they are, which wraps round, and refuses bools.
    exact = x.astype(np.exp(x[None][:0]).dtype) if x.dtype.kind in "bu" else x
    try:
        theirs = of_scipy(name, exact, axis)
    except ValueError:
        with pytest.raises(ValueError, match="zero-size"):
            getattr(special, name)(x, axis)
        return
    with np.errstate(all="ignore"):
        ours = getattr(special, name)(x, axis)
    assert_agree(ours, theirs, floor=float(name == "log_softmax"))  # SciPy loses a tiny logarithm


@settings(max_examples=800)
@given(arrays(), st.booleans(), st.booleans(), st.data())
def test_logsumexp(a, keepdims, return_sign, data):
    shapes = hnp.broadcastable_shapes(a.shape, max_dims=4, max_side=3)
    b = data.draw(st.none() | st.sampled_from([2, -0.5]) | arrays(shapes))
    whole = np.broadcast_to(a, np.broadcast(a, b).shape)
    axis = data.draw(axes_of(whole))
    if whole.size == 0 and not isinstance(axis, int) and whole.ndim > 1:
        axis = -1  # SciPy fails on several axes of an empty array
    elif whole.size == 0 and axis == ():
        axis = None
    ours = special.logsumexp(a, axis, b, keepdims, return_sign)
    theirs = of_scipy("logsumexp", a, axis, b, keepdims, return_sign)
    assert isinstance(ours, tuple) == return_sign
    sizes = np.abs(np.float64(a))
    floor = 1 + np.where(np.isfinite(sizes), sizes, 0).max(initial=0)
    for mine, other, least in zip(*[r if return_sign else [r] for r in (ours, theirs)], [floor, 0]):
        assert_agree(mine, other, least)


@settings(max_examples=200)
@given(arrays())
@pytest.mark.parametrize("name", ["expit", "log_expit"])
def test_expit(name, x):
    assert_agree(getattr(special, name)(x), of_scipy(name, x))


@pytest.mark.parametrize("name", special.__all__)
def test_python_numbers_and_lists(name):
    for x in 3, 0.5, [1, 2], [[0.5, -2.0]]:
        assert_agree(getattr(special, name)(x), of_scipy(name, x))


@pytest.mark.parametrize("name", ["expit", "log_expit"])
def test_what_a_ufunc_does(name):
    ours, theirs, x = getattr(special, name), getattr(scipy.special, name), np.linspace(-3, 3, 6)
    for shape, dtype, where in [(6, float, True), ((2, 6), "f4", True), (6, float, x > 0)]:
        out = np.ones(shape, dtype)
        assert ours(x, out, where=where) is out
        assert_agree(out, theirs(x, np.ones(shape, dtype), where=where))
    assert_agree(ours(x, dtype=np.float32), theirs(x, dtype=np.float32))
    series = pd.Series(x, list("abcdef"), name="margin")
    pd.testing.assert_series_equal(ours(series), theirs(series))
    pd.testing.assert_frame_equal(ours(series.to_frame()), theirs(series.to_frame()))
    masked = np.ma.masked_less(x, 0)
    assert ours(masked).mask.tolist() == masked.mask.tolist()
    assert_agree(ours(masked).compressed(), theirs(masked).compressed())
    expected = theirs(x)
    assert ours(x, out=(x,)) is x
    assert_agree(x, expected)


@pytest.mark.parametrize("name", ["expit", "log_expit"])
def test_it_is_a_ufunc_like_scipys(name):
    ours, theirs = getattr(special, name), getattr(scipy.special, name)
    assert (type(ours), ours.__name__) == (np.ufunc, name)
    # As dtypes, since on Windows `g` and `d` name the same one.
    loops = [[(np.dtype(io[0]), np.dtype(io[-1])) for io in each.types] for each in (ours, theirs)]
    assert loops[0] == loops[1]
    x = np.linspace(-3, 3, 7, dtype=np.longdouble)
    np.testing.assert_allclose(ours(x, signature="g->g"), theirs(x), rtol=1e-14)
    assert pickle.loads(pickle.dumps(ours)) is ours
    masked = np.ma.array([0.0, 9.0], mask=[0, 1])
    assert ours(masked, out=masked).mask.tolist() == [False, True]
    x = np.ones(3)
    ours.at(x, [0, 0])
    assert_agree(x, np.array([theirs(theirs(1.0)), 1, 1]))
    with np.errstate(all="raise"):
        for dtype in FLOATS:
            ours(np.array([-np.inf, -6e4, -710, -90, 90, 710, 6e4, np.inf, np.nan], dtype))


@pytest.mark.parametrize("name", ["expit", "log_expit"])
@pytest.mark.parametrize(("library", "container"), [("polars", "Series"), ("torch", "tensor")])
@pytest.mark.filterwarnings("ignore:__array_wrap__:DeprecationWarning")  # PyTorch's own
def test_other_libraries_get_their_own_type_back(name, library, container):
    x = getattr(pytest.importorskip(library), container)([-1.0, 2.0])
    ours, theirs = getattr(special, name)(x), getattr(scipy.special, name)(x)
    assert type(ours) is type(x)
    assert_agree(np.asarray(ours), np.asarray(theirs))


@pytest.mark.parametrize("name", ["expit", "log_expit"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_arrays_with_strides_and_overlap(name, dtype):
    x, whole = np.sin(np.arange(300_001, dtype=dtype)) * 20, slice(None)
    for source, target in [
        (whole, whole),
        (slice(1, None), slice(-1)),
        (slice(-1), slice(1, None)),
        (slice(None, None, -1), whole),
        (slice(1000, None, 2), slice(149_501)),
        (slice(1, None, 2), slice(0, -1, 2)),
    ]:
        ours, theirs = x.copy(), x.copy()
        getattr(special, name)(ours[source], out=ours[target])
        theirs[target] = of_scipy(name, x[source])
        assert_agree(ours, theirs)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_subnormal_results(cpu, dtype):
    least = np.log(np.finfo(dtype).tiny)
    tail = (least - np.arange(-2, 45, 0.5)).astype(dtype)
    rows = np.stack([0 * tail, tail, tail - 1, tail - np.inf], axis=1)
    for name, x, options in [
        ("log_expit", -tail, {}),
        ("expit", tail[:7], {}),  # beyond which SciPy overflows, and gives 0
        ("softmax", rows + 8, {"axis": 1}),
        ("softmax", np.append(tail, [0, 0]).astype(dtype), {}),
        ("logsumexp", rows, {"axis": 1}),
        ("logsumexp", rows[6], {}),
        ("logsumexp", rows, {"axis": 1, "b": np.array([1, 3, -2, 1], dtype)}),
    ]:
        ours, theirs = getattr(special, name)(x, **options), of_scipy(name, x, **options)
        assert np.any((abs(theirs) < np.finfo(dtype).tiny) & (theirs != 0))
        assert_agree(ours, theirs, floor=np.finfo(dtype).tiny / 25)
    assert special.log_expit(710.0) == pytest.approx(-4.47628622567513e-309, rel=1e-14, abs=0)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_a_mask_is_refused_and_dim_is_explained(name):
    masked = np.ma.array([0.0, 9.0], mask=[0, 1])
    with pytest.raises(TypeError, match="is a masked array"):
        getattr(special, name)(masked)
    with pytest.raises(TypeError, match="b is a masked array"):
        special.logsumexp(masked.data, b=masked)
    with pytest.raises(TypeError, match=f"{name}.* 'dim'; use axis"):
        getattr(special, name)(masked.data, dim=0)


@pytest.mark.parametrize("name", special.__all__)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_float_keeps_its_dtype(name, dtype):
    for x in np.zeros(3, dtype), np.zeros(3, np.dtype(dtype).newbyteorder()), dtype(0):
        assert getattr(special, name)(x).dtype == dtype


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128, np.promote_types(WIDEST, "F")])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
def test_complex_input(dtype, axis):
    rng = np.random.default_rng(0)
    z, b = (rng.normal(0, 3, (2, 3, 4, 5, 2)) @ [1, 1j]).astype(dtype)
    z[0, 0, 0], z[1] = -np.inf, z[1] + 200
    for name in "softmax", "log_softmax":
        assert_agree(getattr(special, name)(z, axis), of_scipy(name, z, axis), floor=1)
    b[2, 1], edges = 0, np.array([[-np.inf] * 2, [np.inf, 1], [np.nan, 0]], dtype)[..., None]
    for a, factors in (z, None), (z, b), (z, b.real), (z.real, b), (z.real, 2j), (edges, None):
        for keepdims in False, True:
            arguments = a, axis, factors, keepdims
            assert_agree(special.logsumexp(*arguments), of_scipy("logsumexp", *arguments), 1)
        if a is not edges:
            pairs = zip(
                special.logsumexp(*arguments, True), of_scipy("logsumexp", *arguments, True)
            )
            for ours, theirs in pairs:
                assert_agree(ours, theirs, floor=1)
    assert_agree(special.logsumexp(z[:0], 0), of_scipy("logsumexp", z[:0], 0))


def test_a_complex_step_gives_the_derivative():
    result = special.logsumexp([1e-20j, 0])
    assert (result.real, result.imag) == pytest.approx((np.log(2), 5e-21), rel=1e-15, abs=0)
    x = np.array([1000 + 1e-20j, 1000 + np.log(3)])
    assert special.logsumexp(x, b=[2, 1]).imag == pytest.approx(0.4e-20, rel=1e-12, abs=0)
    np.testing.assert_allclose(special.softmax(x).imag, [3e-20 / 16, -3e-20 / 16], rtol=1e-12)
    np.testing.assert_allclose(special.log_softmax(x).imag, [0.75e-20, -0.25e-20], rtol=1e-12)


@pytest.mark.parametrize("name", ["expit", "log_expit"])
def test_the_ufuncs_refuse_complex_input_as_scipys_do(name):
    for module in special, scipy.special:
        with pytest.raises(TypeError, match="not supported"):
            getattr(module, name)(np.zeros(2, complex))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_the_signature_is_scipys(name):
    ours, theirs = (inspect.signature(getattr(each, name)) for each in (special, scipy.special))
    assert [(p.name, p.kind, p.default) for p in ours.parameters.values()] == [
        (p.name, p.kind, p.default) for p in theirs.parameters.values()
    ]


def test_no_other_library_is_loaded():
    code = "import sys, cyloss.special; assert not {'scipy', 'torch', 'dask'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
