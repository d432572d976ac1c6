"""The example, on real models' logits, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cyloss
from examples import language_model as example


@pytest.fixture(scope="module")
def batch():
    tokens = example.padded_batch(example.MODEL, example.TEXTS)
    assert (tokens == example.PADDING).any()
    return *(example.logits_of(name, tokens) for name in (example.MODEL, example.TEACHER)), tokens


def real_positions(batch):
    logits, teacher_logits, tokens = map(torch.from_numpy, batch)
    is_real = tokens[:, 1:] != example.PADDING
    x, t = (each[:, :-1][is_real].double() for each in (logits, teacher_logits))
    return x, t, tokens[:, 1:][is_real]


def divergence(x, t, beta):
    def kl(first, second):
        return (first * (first / second).log()).sum(-1).mean()

    p, q = x.softmax(-1), t.softmax(-1)
    if beta in (0, 1):
        return kl(p, q) if beta else kl(q, p)
    m = beta * q + (1 - beta) * p
    return beta * kl(q, m) + (1 - beta) * kl(p, m)


def entropy(x):
    return torch.distributions.Categorical(logits=x).entropy().mean()


def test_every_figure(batch):
    x, t, labels = real_positions(batch)
    hits = x.argsort(descending=True, stable=True) == labels[:, None]
    exact = {
        "perplexity": torch.nn.functional.cross_entropy(x, labels).exp(),
        "top-1 accuracy": hits[:, 0].double().mean(),
        "top-5 accuracy": hits[:, :5].any(-1).double().mean(),
        "entropy": entropy(x),
        "KL(teacher, model)": divergence(x, t, 0),
        "KL(model, teacher)": divergence(x, t, 1),
        "Jensen-Shannon": divergence(x, t, 0.5),
    }
    scores = example.score(*batch)
    assert scores == pytest.approx({name: each.item() for name, each in exact.items()}, rel=2e-6)
    assert 10 < scores["perplexity"] < 100  # which labels out of step would not give


@pytest.mark.parametrize("beta", [0, 0.5, 1, None])
def test_gradients(batch, beta):
    x, t, _ = real_positions(batch)
    x.requires_grad_()
    (entropy(x / 2) if beta is None else divergence(x / 2, t / 2, beta)).backward()
    logits, teacher_logits = batch[0][:, :-1], batch[1][:, :-1]
    is_real = batch[2][:, 1:] != example.PADDING
    options = {"temperature": 2, "sample_weight": is_real}
    if beta is None:
        gradient = cyloss.softmax_entropy.grad(logits, **options)
    else:
        gradient = cyloss.distillation_loss.grad(logits, teacher_logits, beta=beta, **options)
    exact = x.grad.numpy()
    assert (abs(gradient[is_real] - exact).sum(-1) < 1e-5 * abs(exact).sum(-1)).all()
    assert not gradient[~is_real].any()


def test_a_folder_and_a_file_of_ones_own(tmp_path, capsys):
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(example.MODEL).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("One two three four five six.\n\nGood morning.\n")
    example.main([f"--model={tmp_path}", f"--teacher={tmp_path}", f"--text={tmp_path}/text"])
    figures = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert np.sign(figures).tolist() == [1, 1, 1, 1, 0, 0, 0]  # it is its own teacher
