"""Strides, alignment and byte order of each argument change no result."""

import tracemalloc

import numpy as np
import pytest
from support.catalog import LOSSES, VARIANT, VARIANTS, each_dtype, each_variant, signed, weights
from support.checks import check
from support.layouts import LAYOUTS, WRITABLE, broadcast_first, fortran, reversed_axes, sliced

each_layout = pytest.mark.parametrize("layout", LAYOUTS)
GEOMETRIES = [((37, 5), 1), ((5, 131), 1), ((3, 6, 19), 1), ((3, 4, 21), 2), ((4, 2, 3, 5), 0)]
DTYPES = [np.float32, np.float64, np.float32, np.float16, np.float64]


@each_variant(VARIANTS)
@each_layout
def test_prediction_and_target(device, variant, layout):
    options = {"reduction": "none"} if variant.is_loss else {}
    for (shape, axis), dtype in zip(GEOMETRIES, DTYPES):
        call = variant.make(shape, dtype, axis, **options)
        moved = call.but(prediction=layout(call.prediction))
        check(device, moved)
        if variant.target:
            check(device, call.but(target=layout(call.target)))
            check(device, moved.but(target=layout(call.target)))


@each_variant(LOSSES)
@each_layout
def test_weights_and_grad_output(device, variant, layout):
    shape, axis = (3, 6, 19), 1
    loss_shape = variant.loss_shape(shape, axis)
    call = variant.make(shape, axis=axis, sample_weight=weights(loss_shape))
    arrays = {key: item for key, item in call.options.items() if isinstance(item, np.ndarray)}
    call = call.but(**{key: layout(array) for key, array in arrays.items()})
    check(device, call)
    call = call.but(prediction=fortran(call.prediction))
    check(device, call.but(reduction="none", grad_output=layout(signed(loss_shape))))


@each_variant(VARIANTS)
@pytest.mark.parametrize("layout", WRITABLE[1:])
def test_strides_across_tiles(device, variant, layout):
    for shape, axis in [((7, 41, 11), 2), ((2, 3, 523), 1), ((2, 2100), 1)]:
        call = variant.make(shape, axis=axis)
        check(device, call.but(prediction=layout(call.prediction)))


@pytest.mark.large
@each_variant([VARIANT[id] for id in ("bcel", "focal_labels", "sce", "sce_dense", "log_softmax")])
@each_dtype([np.float16, np.float32])
@pytest.mark.parametrize("layout", [sliced, fortran, reversed_axes, broadcast_first])
def test_no_temporary_of_the_predictions_size(cpu, variant, dtype, layout):
    call = variant.make((8, 128, 256), dtype)
    call = call.but(prediction=layout(call.prediction), out=np.empty_like(call.prediction))
    if variant.is_loss and not variant.has_labels:
        call = call.but(target=layout(call.target > 0.5))
    tracemalloc.start()  # NumPy reports its buffers here
    try:
        call.run(cpu, call.methods[-1])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < call.prediction.size  # not even a byte for each element
