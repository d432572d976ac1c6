"""How much a warm call asks of the driver: launches, pointer queries and pushes of a context."""

import numpy as np
import pytest
import standin
from support import gpu
from support.catalog import LOSSES, VARIANT, VARIANTS, each_variant, function_named, weights
from support.checks import assert_between, check, expected

import cyloss
from cyloss.cuda._totals import LABELS_FOR_ONE_BLOCK

pytestmark = pytest.mark.standin
CALL = VARIANT["sce"].make((9, 131))


def counted(name, function, call, **options):
    """How often a second call makes the driver's call `name`, and that call's results."""
    arrays = [gpu.upload(each) for each in call.arrays]
    for key, each in call.options.items():
        options[key] = gpu.upload(each) if isinstance(each, np.ndarray) else each
    function(*arrays, **options)
    with standin.counting(name) as counts:
        results = function(*arrays, **options)
    return counts.get(name, 0), results


@pytest.mark.parametrize("stream", [0, None])
@pytest.mark.parametrize(
    ("rows", "launches"), [(9, 2), (LABELS_FOR_ONE_BLOCK, 2), (LABELS_FOR_ONE_BLOCK + 1, 3)]
)
def test_a_mean_with_labels_and_its_gradient(stream, rows, launches):
    call, function = VARIANT["sce"].make((rows, 3)), cyloss.softmax_cross_entropy.value_and_grad
    count, (loss, gradient) = counted("launches", function, call, stream=stream)
    assert count == launches
    results = loss if stream is None else gpu.download(loss), gpu.download(gradient)
    for result, ends in zip(results, expected(call)):
        assert_between(result, ends, call.name)


@pytest.mark.parametrize("rows", [4096, 4097])
def test_weights_are_summed_by_one_block_or_by_several(device, rows):
    check(device, VARIANT["sce"].make((rows, 3), sample_weight=weights(rows).astype(np.float32)))


@each_variant([each for each in LOSSES if not {"class_weight", "pos_weight"} & {*each.options}])
def test_a_gradient_with_a_normalizer_is_one_launch(variant):
    call = variant.make((9, 131), normalizer=7)
    count, gradient = counted("launches", function_named(call.name).grad, call, stream=0)
    assert count == 1
    assert_between(gpu.download(gradient), expected(call)[1], call.name)


@each_variant([each for each in VARIANTS if not each.is_loss and each.name != "label_scores_grad"])
def test_a_function_that_is_no_loss_is_one_launch(variant):
    call = variant.make((9, 131))
    if "weights" in call.options:  # which would be copied if they were broadcast, or wider
        call = call.but(weights=np.ones_like(call.prediction))
    assert counted("launches", function_named(call.name), call, stream=0)[0] == 1


def test_no_pointer_is_queried_on_a_stream_whose_gpu_is_named():
    function = cyloss.softmax_cross_entropy
    assert counted("pointer_queries", function, CALL, stream=0)[0] > 0
    assert counted("pointer_queries", function, CALL, stream=0, device="cuda:0")[0] == 0
    with pytest.raises(ValueError, match="device is 'cuda:1', but logits is on cuda:0"):
        counted("pointer_queries", function, CALL, stream=0, device="cuda:1")


def test_a_context_is_pushed_only_if_it_is_not_current():
    logits = gpu.upload(CALL.prediction)
    out = cyloss.softmax(logits, stream=0)
    for index, pushes in (0, {}), (1, {"context_pushes": 1}):
        with gpu.current(index), standin.counting("context_pushes") as counts:
            cyloss.softmax(logits, out=out, stream=0)
        assert counts == pushes


def test_a_step_in_pytorch_is_three_launches_and_no_query():
    torch, layer = pytest.importorskip("torch"), pytest.importorskip("cyloss.torch")
    logits, labels = map(torch.tensor, CALL.arrays)
    for loss_of in layer.softmax_cross_entropy, layer.CrossEntropyLoss():
        branch = pytest.importorskip("support.torch_on_gpu").gpu_branch()
        with branch, standin.counting("launches", "pointer_queries") as counts:
            loss = loss_of(logits.requires_grad_(), labels)
            (gradient,) = torch.autograd.grad(loss, logits)
        assert counts == {"launches": 3}
        for result, ends in zip((loss.item(), gradient.numpy()), expected(CALL)):
            assert_between(result, ends, CALL.name)


def test_a_tensor_names_its_own_gpu():
    torch, on_gpu = pytest.importorskip("torch"), pytest.importorskip("support.torch_on_gpu")
    given = {"x": torch.tensor(CALL.prediction).T, "y": torch.zeros(131, 9)}

    def softmax(_, given):
        stream = torch._C._cuda_getCurrentRawStream(0)
        return cyloss.softmax(given["x"], axis=0, out=given["y"], stream=stream)

    with standin.counting("pointer_queries") as counts:
        assert on_gpu.Posing().run(softmax, None, given) is given["y"]
    assert counts == {}
    ends = expected(VARIANT["softmax"].make((9, 131)).but(prediction=CALL.prediction))[0]
    assert_between(given["y"].numpy().T, ends, "softmax")
