"""What a GPU would do for the linear functions at full size, counted on meta tensors."""

import pytest

torch = pytest.importorskip("torch")
model = pytest.importorskip("benchmarks.cuda.layer_model")


@pytest.mark.parametrize("kind", model.KINDS)
@pytest.mark.parametrize("rows", [1, *model.ROWS])
@pytest.mark.parametrize("layer", model.LAYERS, ids=str)
@pytest.mark.parametrize("name", model.OBJECTIVES)
def test_the_counts_are_within_their_limits(name, layer, rows, kind):
    case = model.Case(name, *layer, rows, *model.KINDS[kind])
    ours, unfused, pytorchs = map(case.counts, model.OBJECTIVES[name])
    assert ours.unaligned == 0
    assert ours.peak_bytes <= min(case.memory_limit, pytorchs.peak_bytes + 1e6)
    products = 2 + case.is_trained
    has_another = name == "linear_label_scores" and ours.products > products
    most = (1.4 if case.is_trained else 1.55) if has_another else 1.1
    assert rows == 1 or ours.seconds <= most * unfused.seconds


def test_an_unaligned_pitch_and_a_wait_would_show():
    case = model.Case("linear_cross_entropy", *model.LAYERS[0], 512)
    assert case.counts(model.OBJECTIVES[case.name][1]).unaligned == 3
    with pytest.raises(RuntimeError, match="meta"):
        case.counts(lambda hidden, weight, labels: hidden.sum().item())


def test_the_model_of_three_products():
    case = model.Case("linear_cross_entropy", 4096, 128256, 8192)
    counts = case.counts(lambda hidden, weight, labels: (hidden @ weight.T)[0, 0].float())
    assert counts.products == 3
    assert counts.seconds == pytest.approx(6 * 4096 * 128256 * 8192 / 750e12, rel=0.05)
