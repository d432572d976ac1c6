"""Calls on the caller's stream, and what a call without one costs the host."""

from types import SimpleNamespace

import numpy as np
import pytest
import standin
from pycuda import driver
from support import gpu
from support.catalog import (
    LOSSES,
    SCORES,
    VARIANT,
    VARIANTS,
    WITH_OUT,
    WITH_TARGETS,
    bfloat16,
    each_variant,
    function_named,
    stacked,
    weights,
)
from support.checks import assert_between, assert_same_bits, expected

import cyloss
from cyloss._api.function import FUNCTIONS
from cyloss.cuda import _device, _execute, _memory

CALL = VARIANT["sce"].make((9, 131))
# Narrow rows, held ones, split ones and columns.
SHAPES = [(9, 5, 1), (9, 131, 1), (2, 9001, 1), (3, 6, 19)]


@pytest.fixture
def new_stream():
    streams = []

    def make():
        with gpu.current():
            streams.append(driver.Stream(gpu.NON_BLOCKING))
        return streams[-1]

    yield make
    standin.is_active() and standin.forget_faults()
    cyloss.cuda.empty_cache()
    with gpu.current():
        streams.clear()


@pytest.fixture
def stream(new_stream):
    return new_stream()


def wait_for(stream):
    with gpu.current():
        stream.synchronize()


def on_device(call):
    def moved(item):
        return gpu.upload(item) if isinstance(item, np.ndarray) else item

    options = {key: moved(item) for key, item in call.options.items()}
    return call.but(prediction=moved(call.prediction), target=moved(call.target), **options)


def enqueue(call, stream):
    """The last method's results, as a tuple."""
    function = function_named(call.name)
    results = getattr(function, "value_and_grad", function)(
        *call.arrays, **call.options, stream=stream
    )
    return results if isinstance(results, tuple) else (results,)


def fetched(call, stream):
    moved = on_device(call)
    results = enqueue(moved, stream)
    wait_for(stream)
    results = [gpu.download(result) for result in results]
    return [stacked(*results)] if call.name == SCORES else results


def assert_right(call, results):
    for result, ends in zip(results, expected(call)):
        assert_between(result, ends, call.name)


@each_variant(VARIANTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_operation(stream, variant, shape):
    call = variant.make(shape, axis=1)
    if variant.is_loss:
        call = call.but(sample_weight=weights(variant.loss_shape(shape, 1)) * 1e-12)
    assert_right(call, fetched(call, stream))


@pytest.mark.parametrize("attribute", [None, "cuda_stream", "ptr"])
def test_a_handle_or_another_librarys_stream(stream, attribute):
    given = SimpleNamespace(**{attribute: stream.handle}) if attribute else stream.handle
    moved = on_device(CALL)
    loss, gradient = enqueue(moved, given)
    assert (loss.shape, loss.dtype) == ((), np.float64)
    assert gradient.__cuda_array_interface__["stream"] == stream.handle
    wait_for(stream)
    assert_right(CALL, map(gpu.download, (loss, gradient)))


@pytest.mark.parametrize("handle", [0, 1, 2])
def test_the_default_streams(handle):
    moved = on_device(CALL)
    results = enqueue(moved, handle)
    with gpu.current():
        driver.Context.synchronize()
    assert_right(CALL, map(gpu.download, results))


@pytest.mark.parametrize("case", ["no rows", "all ignored", "all masked"])
def test_a_loss_of_nothing_is_0(stream, case):
    call = {
        "no rows": VARIANT["sce"].make((0, 131)),
        "all ignored": CALL.but(target=np.full(9, -100)),
        "all masked": CALL.but(sample_weight=np.zeros(9)),
    }[case]
    loss, gradient = fetched(call, stream)
    assert loss == 0
    assert not gradient.any()


@each_variant([each for each in WITH_TARGETS if each.id != "focal_background_last"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("spoilt", ["target", "sample_weight"])
def test_bad_input_makes_nan_of_its_own_sample_and_of_the_mean(stream, variant, shape, spoilt):
    call = variant.make(shape, axis=1, reduction="none")
    call = call.but(sample_weight=np.ones(variant.loss_shape(shape, 1), np.float32))
    good = fetched(call, stream)
    array = (call.target if spoilt == "target" else call.options[spoilt]).copy()
    array.flat[0] = 2**40 if spoilt == "target" and variant.has_labels else -1
    bad = call.but(**{spoilt: array})
    for result, before in zip(fetched(bad, stream), good):
        is_own = np.zeros(result.shape, bool)
        if variant.is_elementwise:
            is_own[0, 0, slice(None) if variant.has_labels and spoilt == "target" else 0] = True
        else:
            is_own[0, ..., 0] = True
        assert np.isnan(result[is_own]).all()
        assert_same_bits(result[~is_own], before[~is_own])
    assert np.isnan(fetched(bad.but(reduction="mean"), stream)[0])


@pytest.mark.parametrize(
    "options",
    [
        {"class_weight": np.full(131, -1.0)},
        *({"normalizer": np.array(value)} for value in (-1.0, np.nan, np.inf, -3)),
    ],
    ids=str,
)
def test_what_spoils_the_divisor_gives_nan_and_no_wrong_number(stream, options):
    loss, gradient = fetched(CALL.but(**options), stream)
    assert np.isnan(loss)
    assert np.isnan(gradient[CALL.target >= 0]).all()


@each_variant([VARIANT[id] for id in ("bcel", "focal_labels", "sce", "sce_smooth", "kl")])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(np.float32, 1e-44), (np.float32, 1e-300), (np.float64, 1e-322), (np.float64, 5e307)],
)
def test_extreme_weights(stream, variant, dtype, scale):
    call = variant.make((9, 131), dtype, sample_weight=scale * weights(9))
    assert_right(call, fetched(call, stream))
    assert_right(call.but(normalizer=scale), fetched(call.but(normalizer=np.array(scale)), stream))
    if variant.takes("class_weight"):
        call = call.but(class_weight=scale * weights(131))
        assert_right(call, fetched(call, stream))


def test_a_tiny_class_weight_worked_by_hand(stream):
    call = CALL.but(prediction=np.float32([[1, 0], [0, 2]]), target=np.array([0, 0]))
    for class_weight in None, np.float32([1e-20, 1]), np.array([1e-60, 1]):
        loss, _ = fetched(call.but(class_weight=class_weight), stream)
        assert loss == pytest.approx(1.2200949, rel=1e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": CALL.target}, ValueError, "labels is on the host"),
        ({"class_weight": [1] * 131}, ValueError, "class_weight is on the host"),
        ({"prediction": CALL.prediction}, ValueError, "logits is on the host"),
        ({"stream": "default"}, TypeError, "stream is 'default'"),
        ({"stream": True}, TypeError, "stream is True"),
        ({"stream": -1}, ValueError, "stream is -1"),
    ],
)
def test_refusals(changes, error, message):
    call = on_device(CALL).but(**{"stream": 0, **changes})
    with pytest.raises(error, match=message):
        cyloss.softmax_cross_entropy(*call.arrays, **call.options)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_bad_label_has_no_scores(stream, shape):
    call = VARIANT["scores"].make(shape, axis=1)
    (scores,) = fetched(call, stream)
    call.target[0, 0], scores[:, 0, 0] = 2**40, [np.nan, np.nan, -1]
    assert_same_bits(fetched(call, stream)[0], scores)


@each_variant(LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_normalizer_is_read_on_the_gpu(stream, variant, reduction):
    call = variant.make((9, 131), reduction=reduction)
    for number in 7, 0, 1e-25, 1e25:
        held = call.but(normalizer=np.array([number]))
        assert_right(call.but(normalizer=number), fetched(held, stream))


@pytest.mark.parametrize("kind", ["?", "i1", "u2", "i4", "i8", "u8", "f2", bfloat16, "f4", "f8"])
@pytest.mark.parametrize(("name", "shape"), [("normalizer", ()), ("fg_num", (1, 1, 1))])
def test_a_divisor_of_any_dtype(stream, kind, name, shape):
    call = VARIANT["focal"].make((4, 3))
    for number in 0, 1 if kind == "?" else 5:
        held = call.but(**{name: np.full(shape, number, kind)})
        assert_right(call.but(**{name: number}), fetched(held, stream))


def test_fg_num_is_at_least_1_and_finite(stream):
    call = VARIANT["focal"].make((4, 3))
    assert_right(call.but(normalizer=1), fetched(call.but(fg_num=np.array(-2.5)), stream))
    assert np.isnan(fetched(call.but(fg_num=np.array(np.nan)), stream)[0])


@pytest.mark.parametrize(
    ("id", "option"),
    [
        *((id, name) for id in ("sce", "bcel") for name in ("normalizer", "grad_output")),
        *(("sce_capped", name) for name in ("temperature", "softcap", "z_loss")),
        ("sce_smooth", "label_smoothing"),
        ("focal", "gamma"),
    ],
)
def test_a_number_that_changes_keeps_its_program(stream, id, option):
    programs = _device.device_of(0).programs
    programs.clear()
    for number in np.linspace(0.3, 0.9, 5).tolist():
        call = VARIANT[id].make((9, 131), **{option: number})
        assert_right(call, fetched(call, stream))
    assert len(programs) == 1


def test_a_number_that_needs_other_kernels_gets_them(stream):
    for id, option, numbers in [
        ("bcel", "normalizer", [3, 0, 1e-25, 3]),
        ("bcel", "grad_output", [2, 0, 2]),
        ("sce", "temperature", [2, 1, 2]),
        ("sce_capped", "softcap", [30, 300, 30]),
        ("sce_smooth", "label_smoothing", [0.1, 0, 0.1]),
        ("log_softmax", "shift_floor", [None, -2, None]),
    ]:
        for number in numbers:
            call = VARIANT[id].make((2, 9001), **{option: number})
            assert_right(call, fetched(call, stream))


def warmed_up(variant, stream, **options):
    call = variant.make((9, 131), **options)
    moved = on_device(call.but(out=np.empty(9 if call.name == "logsumexp" else (9, 131), "f")))
    return call, moved, enqueue(moved, stream)


@pytest.mark.standin
@each_variant(WITH_OUT)
def test_after_a_warm_up_nothing_holds_the_host_up(stream, variant):
    call, moved, first_results = warmed_up(variant, stream)
    with standin.counting() as counts:
        results = enqueue(moved, stream)
    assert counts == {}
    wait_for(stream)
    assert_right(call, map(gpu.download, results))


@pytest.mark.standin
@each_variant(WITH_OUT)
def test_without_a_stream_a_call_waits_before_and_after(variant):
    _, moved, _ = warmed_up(variant, None)
    with standin.counting() as counts:
        enqueue(moved, None)
    may_fail = variant.is_loss or variant.has_labels  # so its second wait is a copy of the status
    assert counts == ({"waits": 1, "copies_to_host": 1} if may_fail else {"waits": 2})


@pytest.mark.standin
def test_the_work_is_on_that_stream(stream):
    moved = on_device(CALL.but(out=np.zeros_like(CALL.prediction)))
    _, out = enqueue(moved, stream)
    assert not gpu.download(out).any()
    wait_for(stream)
    assert gpu.download(out).any()


def run_on_two_streams(new_stream):
    calls = [VARIANT["sce"].make((9, 131), seed=seed) for seed in range(4)]
    moved, streams = list(map(on_device, calls)), [new_stream(), new_stream()]
    results = [enqueue(call, stream) for call, stream in zip(moved, streams * 2)]
    with gpu.current():
        driver.Context.synchronize()
    for call, pair in zip(calls, results):
        assert_right(call, map(gpu.download, pair))


def test_two_streams_share_no_scratch_memory(new_stream):
    run_on_two_streams(new_stream)


@pytest.mark.standin
def test_an_early_reuse_would_show(new_stream, monkeypatch):
    monkeypatch.setattr(_memory, "owner_of", lambda stream: "any")
    with pytest.raises(driver.Error, match="race with another stream"):
        run_on_two_streams(new_stream)


def loss_of_pending_work(stream):
    moved = on_device(CALL)
    (result,) = enqueue(moved._replace(name="log_softmax", target=None), stream)
    loss = cyloss.nll_loss(result, moved.target)
    wait_for(stream)
    return loss


def test_a_call_without_a_stream_waits_for_one_with(stream):
    assert_between(loss_of_pending_work(stream), expected(CALL)[0], "the loss")


@pytest.mark.standin
def test_a_missing_wait_would_show(stream, monkeypatch):
    monkeypatch.setattr(_execute, "call", lambda name: None)
    with pytest.raises(driver.Error, match="race with another stream"):
        loss_of_pending_work(stream)


def captured(call, stream):
    """A function that replays the call on a stream, and the call's results."""
    gpu.begin_capture(stream)
    try:
        results = enqueue(call, stream)
    finally:
        replay = gpu.end_capture(stream)
    return replay, results


@pytest.fixture
def nothing_loaded(monkeypatch):
    """The first GPU, as if no call had run on it yet."""
    for name in "_modules", "programs":
        monkeypatch.setattr(_device.device_of(0), name, {})


@each_variant([VARIANT[id] for id in ("sce", "sce_smooth", "bcel", "softmax")])
@pytest.mark.usefixtures("nothing_loaded")
def test_a_warm_up_needs_no_stream(stream, variant):
    call = variant.make((9, 131))
    moved = on_device(call)
    enqueue(moved, None)
    replay, results = captured(moved, stream)
    replay(stream)
    wait_for(stream)
    assert_right(call, map(gpu.download, results))


@pytest.mark.usefixtures("nothing_loaded")
def test_a_capture_without_a_warm_up_is_refused_and_not_spoilt(stream):
    with pytest.raises(RuntimeError, match="make the same call once before"):
        captured(on_device(CALL), stream)


def test_graphs_that_replay_at_once_each_add_up_their_own_loss(new_stream):
    streams = [new_stream(), new_stream()]
    calls = [VARIANT["sce"].make((900, 5), seed=seed) for seed in range(2)]
    moved = list(map(on_device, calls))
    enqueue(moved[0], None)
    graphs = [captured(each, streams[0]) for each in moved]
    for _ in range(2):
        for (replay, _), stream in zip(graphs, streams):
            replay(stream)
    for call, (_, results), stream in zip(calls, graphs, streams):
        wait_for(stream)
        assert_right(call, map(gpu.download, results))


def test_a_replay_reads_the_normalizer_and_the_weights_again(stream):
    call = CALL.but(normalizer=np.array([3.0]), sample_weight=weights(9))
    moved = on_device(call)
    enqueue(moved, None)
    replay, results = captured(moved, stream)
    for scale in 1, 1e-200:
        options = {name: scale * call.options[name] for name in ("normalizer", "sample_weight")}
        with gpu.current():
            for name, array in options.items():
                driver.memcpy_htod(moved.options[name].__cuda_array_interface__["data"][0], array)
            driver.Context.synchronize()
        replay(stream)
        wait_for(stream)
        assert_right(call.but(normalizer=3), map(gpu.download, results))


@pytest.mark.parametrize("warms_up_there", [True, False])
def test_graphs_own_their_memory(new_stream, warms_up_there):
    capturing, replaying = new_stream(), new_stream()
    calls = [VARIANT["sce"].make((9, 131), seed=seed) for seed in range(3)]
    moved = list(map(on_device, calls))
    enqueue(moved[0], capturing if warms_up_there else replaying)
    wait_for(capturing if warms_up_there else replaying)
    replay_first, first = captured(moved[0], capturing)
    replay_dropped = captured(moved[1], capturing)[0]
    later = enqueue(moved[2], capturing)
    replay_first(replaying)
    replay_dropped(replaying)
    wait_for(capturing)
    wait_for(replaying)
    assert_right(calls[0], map(gpu.download, first))
    assert_right(calls[2], map(gpu.download, later))


@pytest.mark.standin
def test_a_graph_that_shares_its_memory_would_show(new_stream, monkeypatch):
    monkeypatch.setattr(_memory, "life_of", lambda stream, is_scratch: 1)
    with pytest.raises(driver.Error, match="race with another stream"):
        test_graphs_own_their_memory(new_stream, True)


class Lender:
    """As PyTorch is, for cyloss.torch."""

    def __init__(self, loss_dtype=np.float64, call_state=None):
        self.loss_dtype, self.call_state, self.lent = loss_dtype, call_state, []

    def empty(self, shape, dtype):
        self.lent.append(gpu.upload(np.full(shape, 255, dtype)))
        return self.lent[-1]

    def run(self, call, method, stream):
        function = FUNCTIONS[call.name]
        given = function.signature.bind(call.arrays, {**call.options, "stream": stream})
        results = function.run(given, method, self)
        wait_for(stream)
        return results


@pytest.mark.parametrize("loss_dtype", [np.float32, np.float64])
def test_a_lender_provides_all_the_memory(stream, monkeypatch, loss_dtype):
    call = CALL.but(prediction=CALL.prediction[:, ::-1], sample_weight=weights(9))
    monkeypatch.delattr(_device.device_of(0), "pool")
    lender = Lender(loss_dtype)
    results = lender.run(on_device(call), "value_and_grad", stream)
    monkeypatch.undo()
    assert all(result in lender.lent for result in results)
    loss, gradient = map(gpu.download, results)
    assert loss.dtype == loss_dtype
    assert_right(call, [loss.item(), gradient])


def test_a_captured_gradient_does_not_read_the_losss_scales(stream):
    call, forward = on_device(CALL.but(grad_output=np.array(1, np.float32))), Lender()
    out = gpu.upload(np.zeros_like(CALL.prediction))
    forward.run(on_device(CALL), "", stream)
    Lender().run(call, "grad", stream)  # a warm-up
    scratch = gpu.upload(np.zeros(1024, np.uint8))
    backward = SimpleNamespace(call_state=forward.call_state, empty=lambda *_: scratch)
    given = {"logits": call.prediction, "targets": call.target, **call.options}
    gpu.begin_capture(stream)
    FUNCTIONS[call.name].run({**given, "stream": stream, "out": out}, "grad", backward)
    replay = gpu.end_capture(stream)
    with gpu.current():
        driver.memcpy_htod(forward.call_state.address, bytes(64))  # as its next owner might
        driver.Context.synchronize()
    replay(stream)
    wait_for(stream)
    assert_between(gpu.download(out), expected(CALL)[1], "the gradient")


def test_an_upstream_gradient_that_rounds_to_0_drops_even_nan(stream):
    call = VARIANT["bcel"].make((4, 8), grad_output=1e-50)
    call.prediction[0] = np.nan
    assert not fetched(call, stream)[1].any()


@each_variant(LOSSES)
@pytest.mark.parametrize("scale", [None, 1, 1e-300])
def test_a_gradient_from_the_losss_scales_has_the_same_bits(stream, variant, scale):
    call = variant.make((9, 131), **{"sample_weight": scale * weights(9)} if scale else {})
    forward, backward = Lender(), on_device(call.but(grad_output=np.array(3, np.float32)))
    forward.run(on_device(call), "", stream)
    assert forward.call_state
    gradients = [
        Lender(call_state=each).run(backward, "grad", stream) for each in (forward.call_state, None)
    ]
    assert_same_bits(*map(gpu.download, gradients))
    assert_between(gpu.download(gradients[0]), expected(call.but(grad_output=3))[1], "gradient")
