"""cyloss.dask: the shared tests' results whatever the chunks, lazily, and on a cluster."""

import graphlib
import inspect
import itertools
import pickle
import re
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
from support import reference
from support.catalog import (
    LINEAR_NAMES,
    LOSSES,
    PUBLIC_NAMES,
    REDUCTIONS,
    SCE,
    SCORES,
    SCORES_GRAD,
    VARIANT,
    VARIANTS,
    each_variant,
    methods_of,
    signed,
    stacked,
    weights,
)
from support.checks import assert_between, expected, expected_hessian
from support.optional import import_or_skip

import cyloss
from cyloss import _cpu
from cyloss._host import large_results

dask, da = import_or_skip("dask"), import_or_skip("dask.array")
distributed, layer = import_or_skip("distributed"), import_or_skip("cyloss.dask")
Callback, dumps = import_or_skip("dask.callbacks").Callback, import_or_skip("cloudpickle").dumps
convert_legacy_graph = import_or_skip("dask._task_spec").convert_legacy_graph
_flattened = import_or_skip("cyloss.dask._functions")._flattened
psutil = import_or_skip("psutil")
SHAPE = 5, 4, 3


@pytest.fixture(autouse=True)
def on_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunked(item, size):
    return da.from_array(item, size) if isinstance(item, np.ndarray) else item


def scores_grad(*arrays, d_log_prob, d_entropy, **options):
    return layer.label_scores.grad(*arrays, grad_output=(d_log_prob, d_entropy), **options)


def function_of(name):
    return scores_grad if name == SCORES_GRAD else getattr(layer, name)


def lazily(call, method="__call__", size=2):
    """The other arrays' chunks do not line up with the prediction's."""
    options = dict(call.options)
    if method == "__call__":
        options.pop("grad_output", None)
    others = [chunked(each, 3) for each in call.arrays[1:]]
    options = {key: chunked(each, 3) for key, each in options.items()}
    return getattr(function_of(call.name), method)(
        chunked(call.prediction, size), *others, **options
    )


def computed(results):
    lazy = list(results) if isinstance(results, tuple) else [results]
    arrays = dask.compute(*lazy)
    assert [(each.shape, each.dtype) for each in lazy] == [(x.shape, x.dtype) for x in arrays]
    return arrays


def check(call, size=2):
    value_range, gradient_range = expected(call)
    values = computed(lazily(call, size=size))
    assert_between(stacked(*values) if call.name == SCORES else values[0], value_range, "value")
    if gradient_range:
        value, gradient = computed(lazily(call, "value_and_grad", size))
        assert_between(value, value_range, "fused value")
        assert_between(gradient, gradient_range, "gradient")


def test_it_has_the_names_and_keywords_of_cyloss():
    assert {*layer.__all__} == {*PUBLIC_NAMES, *LINEAR_NAMES}
    for name in layer.__all__:
        for method in [*methods_of(name), *["grad"] * ("scores" in name)]:
            function, own = (getattr(each, name) for each in (layer, cyloss))
            if method != "__call__":
                function, own = getattr(function, method), getattr(own, method)
            whole = inspect.signature(own).parameters
            kept = [each for key, each in whole.items() if key not in ("out", "device", "stream")]
            assert list(inspect.signature(function).parameters.values()) == kept
            assert pickle.loads(pickle.dumps(function)) is function


@each_variant(VARIANTS)
def test_each_operation(variant):
    check(variant.make(SHAPE, np.float16, 1))
    if variant.is_loss:
        each = variant.loss_shape(SHAPE)
        check(variant.make(SHAPE, sample_weight=weights(each)), size=(1, 3, -1))
        check(variant.make(SHAPE, np.float64, reduction="none", grad_output=signed(each)))


@each_variant([VARIANT[name] for name in ("bcel_soft", "sce_smooth")])
def test_the_other_methods(variant):
    call = variant.make(SHAPE, reduction="sum")
    gradient, hessian = computed(lazily(call, "grad_and_hess"))
    assert_between(hessian, expected_hessian(call), "Hessian")
    for each in gradient, *computed(lazily(call, "grad")):
        assert_between(each, expected(call)[1], "gradient")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("sce", {"normalizer": np.array(7), "grad_output": np.array(3.0)}),
        ("sce", {"normalizer": np.array([7])}),
        ("sce", {"target": np.full((5, 4, 1), -100)}),
        ("sce", {"target": np.zeros((5, 4, 1)), "reduction": "none"}),
        ("sce", {"sample_weight": 1e-200 * weights((5, 1)), "class_weight": np.full(3, 1e-200)}),
        ("sce", {"sample_weight": np.logspace(290, 308, 5)[:, None]}),
        # Some blocks have no divisor of their own, and still cost something.
        ("sce_smooth", {"target": np.arange(20).reshape(5, 4) // 8, "class_weight": [0, 1, 2]}),
        ("focal_labels", {"fg_num": np.array([3]), "alpha": np.array([0.1, 0.5, 1])}),
        ("focal", {"alpha": np.array([0.1, 0.5, 1]), "weight": weights((4, 1))}),
        ("bcel", {"target": np.uint8(signed(SHAPE) > 0) * 255, "ignore_index": 255}),
        ("bcel", {"target": 1, "sample_weight": weights(5)}),
        ("logsumexp_weighted", {"axis": (0, 2), "keepdims": True}),
        ("logsumexp", {"axis": None, "weights": weights(3)}),
        ("softmax", {"axis": (2, 0)}),
    ],
    ids=lambda item: item if isinstance(item, str) else "-".join(item),
)
def test_divisors_and_shapes(name, changes):
    check(VARIANT[name].make(SHAPE, np.float64).but(**changes))


def test_empty_blocks_no_samples_and_numpy_arrays():
    call = VARIANT["sce"].make((5, 3))
    check(call, size=((2, 0, 3), (1, 0, 2)))
    check(VARIANT["sce"].make((0, 3)))
    check(VARIANT["sce"].make((3,)))
    for logits in call.prediction, da.from_array(call.prediction, 2):
        loss = layer.softmax_cross_entropy(logits, call.target.tolist())
        assert_between(loss.compute(), expected(call)[0], "value")


@each_variant([*{each.name: each for each in VARIANTS}.values()])
def test_arrays_that_were_filtered_to_nothing(variant):
    def filtered(array):
        lazy = da.from_array(array, 2)
        return lazy[da.arange(len(array), chunks=2) < 0].compute_chunk_sizes()

    call = variant.make((6,) if variant.is_elementwise and not variant.has_labels else (6, 3))
    options = {
        key: each for key, each in call.options.items() if not np.ndim(each) or len(each) != 6
    }
    if variant.name == SCORES_GRAD:
        options.update(d_log_prob=1.0, d_entropy=1.0)
    function = function_of(call.name)
    results = getattr(function, "value_and_grad", function)(*map(filtered, call.arrays), **options)
    for result in computed(results):
        assert result.shape[:1] == (0,) or result == 0


def test_the_sign_of_logsumexp():
    x = da.zeros((2, 2), chunks=1)
    size, sign = computed(layer.logsumexp(x, weights=[[1, -3], [1, 1]], return_sign=True))
    assert (size.tolist(), sign.tolist()) == ([pytest.approx(np.log(2))] * 2, [-1, 1])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("sample_weight", [None, weights((5, 1))], ids=["plain", "weighted"])
def test_the_linear_loss(reduction, sample_weight):
    hidden, weight, bias = signed((5, 4, 6)), signed((3, 6), 3), signed(3, 4)
    labels = VARIANT["sce"].make(SHAPE).target
    options = {"reduction": reduction, "sample_weight": sample_weight}
    value, d_logits = reference.evaluate(
        "softmax_cross_entropy", hidden @ weight.T + bias, labels, **options
    )
    d_logits = d_logits.value.astype(float)
    d_weight = d_logits.reshape(-1, 3).T @ hidden.reshape(-1, 6)
    exact = value.value.astype(float), d_logits @ weight, d_weight, d_logits.sum((0, 1))
    arrays = chunked(hidden, 2), chunked(weight, 2), chunked(labels, 3), bias
    loss, gradients = layer.linear_cross_entropy.value_and_grad(*arrays, **options)
    alone = layer.linear_cross_entropy(*arrays, **options)
    for result, right in zip(computed((loss, *gradients, alone)), (*exact, exact[0])):
        np.testing.assert_allclose(result, right, rtol=1e-11)
    d_hidden, d_weight, d_bias = layer.linear_cross_entropy.grad(*arrays, wrt="weight", **options)
    assert (d_hidden, d_bias) == (None, None)
    np.testing.assert_allclose(d_weight.compute(), exact[2], rtol=1e-11)


def test_the_linear_scores():
    hidden, weight, bias = signed((5, 4, 6)), signed((3, 6), 3), signed(3, 4)
    labels, logits = VARIANT["sce"].make(SHAPE).target, hidden @ weight.T + bias
    upstream = signed((5, 1), 5)
    d_logits = reference.label_scores_grad(logits, labels, d_log_prob=upstream, d_entropy=0.5)
    d_logits, scores = d_logits.value.astype(float), reference.label_scores(logits, labels).value
    d_weight = d_logits.reshape(-1, 3).T @ hidden.reshape(-1, 6)
    exact = *scores.astype(float), d_logits @ weight, d_weight, d_logits.sum((0, 1))
    arrays = chunked(hidden, 2), chunked(weight, 2), chunked(labels, 3), bias
    gradients = layer.linear_label_scores.grad(*arrays, grad_output=(chunked(upstream, 3), 0.5))
    for result, right in zip(computed((*layer.linear_label_scores(*arrays), *gradients)), exact):
        np.testing.assert_allclose(result, right, rtol=1e-11)


@each_variant([VARIANT[name] for name in ("sce", "bcel")])
def test_nothing_runs_early_and_each_block_runs_once_on_one_thread(monkeypatch, variant):
    loads, kernels = [], []

    def load(block):
        loads.append(block.shape)
        return block

    def execute(*arguments):
        kernels.append(_cpu._is_task.get())
        return real_execute(*arguments)

    call, real_execute = variant.make((6, 4)), _cpu._execute
    monkeypatch.setattr(_cpu, "_execute", execute)
    logits = da.from_array(call.prediction, (2, 4)).map_blocks(load, meta=call.prediction)
    results = getattr(layer, variant.name).value_and_grad(logits, chunked(call.target, 3))
    assert loads == kernels == []
    dask.compute(*results)
    assert (loads, kernels) == ([(2, 4)] * 3, [True] * 3)
    assert not _cpu._is_task.get()


def test_a_loss_joins_a_split_class_axis_in_blocks_of_the_same_size():
    result = layer.softmax_entropy.grad(da.zeros((4000, 1000), chunks=(1000, 100)))
    assert result.chunksize == (100, 1000)


BY_PARTS = [each for each in VARIANTS if each.name in ("softmax", "log_softmax", "logsumexp")]
LABELS_BY_PARTS = [each for each in VARIANTS if each.name in (SCE, SCORES, SCORES_GRAD)]
LABELS_BY_PARTS = [each for each in LABELS_BY_PARTS if each.has_labels]


@each_variant(BY_PARTS + LABELS_BY_PARTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_split_axis_with_hard_rows(variant, dtype):
    call = variant.make((10, 40), dtype)
    x = call.prediction
    x[0, 7] += 60  # confident
    x[1] += 1e7
    x[2, :21], x[3], x[4, 30], x[5, 30] = -np.inf, -np.inf, np.inf, np.nan
    x[6] = x[6].max()
    x[7, ::2], x[7, 1::2] = np.finfo(dtype).max, np.finfo(dtype).min
    if variant.has_labels:
        call.target[0], call.target[2], call.target[6] = 7, 30, 25
        return check(call.but(reduction="none") if variant.is_loss else call, size=(4, 2))
    check(call, size=(4, 2))
    check(variant.make((3, 40), dtype).but(prediction=x[[0, 2, 8]], axis=None), size=(2, 7))


def test_weights_of_both_signs_cancel_across_blocks():
    x = da.full((3, 2), 1e8, dtype=np.float32, chunks=1)
    size, sign = computed(layer.logsumexp(x, weights=[[-1, 3], [2, -2], [1, -3]], return_sign=True))
    assert (size.tolist(), sign.tolist()) == ([1e8, -np.inf, 1e8], [1, 0, -1])
    assert np.isnan(layer.logsumexp(x, weights=[1, -3]).compute()).all()


def largest_array(results):
    """The most elements that any task's array has."""
    sizes = []

    def note(key, result, *_):
        sizes.extend(each.size for each in _flattened(result) if isinstance(each, np.ndarray))

    with Callback(posttask=note):
        totals = [each.sum() for each in _flattened(results) if each is not None]
        dask.compute(*totals, optimize_graph=False)
    return max(sizes)


@each_variant([each for each in BY_PARTS + LABELS_BY_PARTS if "class_weight" not in each.options])
def test_a_split_axis_is_never_joined(variant):
    call = variant.make((2, 4000))
    function = function_of(call.name)
    logits = da.random.default_rng(0).normal(size=(2, 4000), chunks=100)
    results = getattr(function, "value_and_grad", function)(
        logits, *call.arrays[1:], **call.options
    )
    assert largest_array(results) <= 200


def test_the_rows_of_a_weight_are_never_joined():
    hidden, weight, labels = signed((2, 3)), da.ones((4000, 3), chunks=100), [0, 3999]
    for results in (
        layer.linear_cross_entropy.value_and_grad(hidden, weight, labels),
        layer.linear_label_scores(hidden, weight, labels),
        layer.linear_label_scores.grad(hidden, weight, labels, grad_output=(1.0, 1.0)),
    ):
        assert largest_array(results) <= 300


def size_of_graph(results):
    """Its edges and its tasks' bytes, as optimised: fusing can repeat a task's inputs."""
    (whole,) = dask.optimize(da.stack([each.sum() for each in results if each is not None]))
    tasks = convert_legacy_graph(dict(whole.dask)).values()
    return np.array([sum(len(t.dependencies) for t in tasks), sum(len(dumps(t)) for t in tasks)])


def graph_of(variant, blocks, splits_classes, **options):
    call = variant.make((4, blocks) if splits_classes else (blocks, 4), **options)
    chunks = (-1, 1) if splits_classes else (1, -1)
    arrays = [da.from_array(each, chunks[: each.ndim]) for each in call.arrays]
    function = function_of(call.name)
    if call.name == "linear_cross_entropy":
        del call.options["axis"]
        arrays.insert(1, np.eye(4))
    results = getattr(function, "value_and_grad", function)(*arrays, **call.options)
    return size_of_graph(_flattened(results))


LINEAR = VARIANT["sce"]._replace(id="linear", name="linear_cross_entropy")


@each_variant([*{each.name: each for each in VARIANTS}.values(), LINEAR])
def test_the_graph_grows_in_step_with_the_blocks(variant):
    def assert_linear(size):
        assert np.all(size(96) < 4.6 * size(24))

    if variant.is_loss or variant is LINEAR:
        for each in REDUCTIONS:
            assert_linear(
                lambda n, r=each: graph_of(variant, n, False, reduction=r, sample_weight=np.ones(n))
            )
    else:
        assert_linear(lambda n: graph_of(variant, n, False))
    if variant in BY_PARTS + LABELS_BY_PARTS:
        assert_linear(lambda n: graph_of(variant, n, True))


@pytest.mark.parametrize("source", ["numpy", "lazy", "random", "the logits"])
@pytest.mark.parametrize("use", ["labels", "labels and weights", "targets and weights"])
def test_the_sets_of_roots_by_which_dask_orders_a_mean_grow_in_step_too(source, use):
    def size(blocks):
        logits = da.zeros((blocks, 4), chunks=(1, 4))
        labels = {
            "numpy": np.zeros(blocks),
            "lazy": da.zeros(blocks, chunks=1),
            "random": da.random.default_rng(0).integers(2, size=blocks, chunks=1),
        }.get(source, logits[:, 0])
        options = {"sample_weight": labels != 0} if "weights" in use else {}
        if "labels" in use:
            gradient = layer.softmax_cross_entropy.grad(logits, labels, **options)
        else:
            gradient = layer.binary_cross_entropy_with_logits.grad(logits[:, 0], labels, **options)
        (whole,) = dask.optimize(gradient.sum())
        needs, roots = dask.core.get_deps(dict(whole.dask))[0], {}
        for key in graphlib.TopologicalSorter(needs).static_order():
            roots[key] = frozenset().union(*map(roots.get, needs[key])) or frozenset([key])
        return sum(map(len, set(roots.values())))

    assert size(200) < 2.3 * size(100)


def test_labels_that_share_a_task_with_the_logits_share_its_result():
    draws = itertools.count()

    def shard():
        return np.array([[0.0, 0, next(draws) % 2]])

    shards = [da.from_delayed(dask.delayed(shard)(), (1, 3), float) for _ in range(4)]
    whole = da.concatenate(shards)
    gradient = layer.softmax_cross_entropy.grad(whole[:, :2], whole[:, 2])
    gradient, labels = dask.compute(gradient, whole[:, 2])
    assert next(draws) == 4
    assert gradient[:, 0].tolist() == (labels / 4 - 1 / 8).tolist()


def test_weights_that_share_a_task_with_the_labels_share_its_result():
    draws = itertools.count()
    shard = dask.delayed(lambda: np.array([next(draws) % 2]))
    labels = da.concatenate([da.from_delayed(shard(), (1,), int) for _ in range(4)])
    gradient = layer.softmax_cross_entropy.grad(
        da.zeros((4, 2), chunks=(1, 2)), labels, sample_weight=labels != 0
    )
    assert sorted(gradient.compute().tolist()) == [[0, 0]] * 2 + [[0.25, -0.25]] * 2
    assert next(draws) == 4


def test_masks_and_series_are_refused():
    masked = np.ma.array([0.0, 9.0], mask=[0, 1])
    hidden = da.from_array(masked, 1).map_blocks(lambda block: block, meta=masked.data)
    for call in (
        lambda: layer.logsumexp(masked),
        lambda: layer.logsumexp(da.from_array(masked, 1)),
        lambda: cyloss.logsumexp(da.from_array(masked, 1)),
        lambda: layer.logsumexp(hidden).compute(),
        lambda: layer.softmax_cross_entropy(
            da.zeros((2, 2)), [0, 1], class_weight=hidden[:2]
        ).compute(),
    ):
        with pytest.raises(TypeError, match="is a masked array"):
            call()
    labels = import_or_skip("dask.dataframe").from_pandas(pd.Series([0, 1]), 2)
    with pytest.raises(TypeError, match=re.escape("pass its to_dask_array(lengths=True)")):
        layer.softmax_cross_entropy(da.zeros((2, 2)), labels)
    loss = layer.softmax_cross_entropy(da.zeros((2, 2)), labels.to_dask_array(lengths=True))
    assert loss.compute() == pytest.approx(np.log(2))


@each_variant([variant for variant in LOSSES if variant.has_labels] + [VARIANT["bce"]])
@pytest.mark.parametrize("method", ["__call__", "grad"])
def test_bad_input_is_named_by_its_index_in_the_whole_array(variant, method):
    call = variant.make(SHAPE)
    target, each_row = call.target.copy(), np.ones((5, 1))
    target[(4, 3, 0)[: target.ndim]], each_row[3] = 9, -1
    where = "labels[4, 3]" if variant.has_labels else "targets[4, 3, 0]"
    for bad, message in [
        (call.but(target=target), f"{where} is 9"),
        (call.but(sample_weight=each_row[..., None]), "sample_weight[3, 0, 0] is -1.0; expected"),
    ]:
        result = lazily(bad, method)
        with pytest.raises(ValueError, match=re.escape(message)):
            result.compute()


def test_a_wrong_call_fails_at_once():
    logits = da.zeros((6, 4), chunks=2)
    with pytest.raises(
        ValueError, match=r"targets has shape \(5,\), but logits has shape \(6, 4\)"
    ):
        layer.softmax_cross_entropy(logits, da.zeros(5))
    with pytest.raises(ValueError, match="temperature is 0"):
        layer.softmax(logits, temperature=0)
    with pytest.raises(ValueError, match="x has chunks of unknown size"):
        layer.softmax(logits[logits[:, 0] > 0])


def test_a_task_keeps_no_memory():
    large_results.free_kept_blocks()
    total = layer.softmax(da.zeros((9000, 1024), np.float32, chunks=-1)).sum()
    assert total.compute() == 9000
    assert large_results.free_kept_blocks() == 0


def test_an_idle_worker_holds_no_results():
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with dask.config.set(scheduler=None), ExitStack() as stack:
        cluster = distributed.LocalCluster(n_workers=1, memory_limit="600MB", **settings)
        client = stack.enter_context(distributed.Client(stack.enter_context(cluster)))
        sizes = []
        for megabytes in 1, 110, 140, 180, 230:
            x = da.zeros((250 * megabytes, 1000), np.float32, chunks=-1)
            assert layer.softmax(x).sum().compute() == pytest.approx(len(x), rel=1e-4)
            sizes += client.run(lambda: psutil.Process().memory_info().rss).values()
    assert max(sizes) < sizes[0] + 30e6


def test_logits_far_beyond_the_workers_memory():
    """2.1 GB on two workers of 250 MB that may not spill. Row i has i % 7 at its label."""
    rows, classes, limit = 2**16, 8000, 250e6

    def make_logits(index):
        block = np.zeros((len(index), classes), np.float32)
        block[np.arange(len(index)), index % classes] = index % 7
        return block

    index = da.arange(rows, chunks=512)
    logits = index.map_blocks(make_logits, new_axis=1, chunks=(512, classes), dtype=np.float32)
    labels = da.where(index % 5 == 0, -100, index % classes)
    assert logits.nbytes > 4 * 2 * limit
    picked = (np.arange(rows) % 7)[np.arange(rows) % 5 != 0]
    p = np.exp(picked) / (np.exp(picked) + classes - 1)

    memory = {f"distributed.worker.memory.{key}": False for key in ("target", "spill", "pause")}
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    memory["distributed.scheduler.allowed-failures"] = 0
    with dask.config.set(memory, scheduler=None), ExitStack() as stack:
        cluster = distributed.LocalCluster(n_workers=2, memory_limit=limit, **settings)
        client = stack.enter_context(distributed.Client(stack.enter_context(cluster)))
        workers = set(client.nthreads())
        loss, gradient = layer.softmax_cross_entropy.value_and_grad(logits, labels)
        results = client.gather(client.compute([loss, gradient.min(axis=1).sum(dtype=float)]))
        assert results == pytest.approx([-np.log(p).mean(), (p - 1).mean()], rel=1e-5)
        held = layer.softmax_cross_entropy.grad(logits[:2048], client.persist(labels[:2048]))
        assert client.compute(held.clip(0).sum(dtype=float)).result() == pytest.approx(
            1 - p[:1638].mean(), rel=1e-5
        )
        with pytest.raises(ValueError, match=r"labels\[1029\] is 8000"):
            bad = da.where(index == 1029, classes, labels)
            client.compute(layer.softmax_cross_entropy(logits[:2048], bad[:2048])).result()
        assert set(client.nthreads()) == workers
