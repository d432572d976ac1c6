"""The PyTorch recipes of docs/language-models.md on distilgpt2, against PyTorch's own steps."""

import copy
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from examples import language_model as example

PAGE = Path(__file__).parents[2] / "docs/language-models.md"


@pytest.fixture(scope="module")
def recipes():
    """The functions that the page defines."""
    namespace, text = {}, PAGE.read_text("utf-8")
    for code in re.findall(r"<!-- needs: torch -->\n```python\n(.*?)```", text, re.DOTALL):
        exec(code, namespace)
    return namespace


@pytest.fixture(scope="module")
def batch():
    """The labels and the model's inputs. Every other text is padded on the left."""
    labels = torch.from_numpy(example.padded_batch(example.MODEL, example.TEXTS))
    for row in labels[::2]:
        row[:] = row.roll(int((row == -100).sum()))
    is_real = labels != -100
    inputs = {"input_ids": labels.clamp(min=0), "attention_mask": is_real.long()}
    inputs["position_ids"] = (is_real.cumsum(1) - 1).clamp(min=0)
    assert not is_real[:, 0].all() and not is_real[:, -1].all()
    labels[:, 1:][~is_real[:, :-1]] = -100  # nothing predicts a text's first token
    return labels, inputs


@pytest.fixture
def models():
    """Two copies, without dropout. The head is tied to the embedding."""
    model = AutoModelForCausalLM.from_pretrained(example.MODEL).eval()
    return model, copy.deepcopy(model).double()


def pytorchs_loss(model, labels, inputs, **options):
    logits = model(**inputs).logits[:, :-1].flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), **options)


def assert_same_step(models, losses):
    """The float32 model is held to the float64 one, so its own rounding sets the tolerance."""
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=2e-5)
    for loss in losses:
        loss.backward()
    for (name, ours), theirs in zip(models[0].named_parameters(), models[1].parameters()):
        assert (ours.grad - theirs.grad).norm() < 5e-4 * theirs.grad.norm(), name


def test_fine_tuning(recipes, models, batch):
    optimizers, history = [torch.optim.SGD(each.parameters(), lr=1e-3) for each in models], []
    for _ in range(3):
        ours = recipes["next_token_loss"](models[0], batch[0], **batch[1])
        assert_same_step(models, (ours, pytorchs_loss(models[1], *batch)))
        history.append(ours.item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert history[0] > history[1] > history[2]


def test_a_policy_gradient_step(recipes, models, batch):
    (labels, inputs), tokens = batch, batch[1]["input_ids"]
    advantages, is_real = torch.linspace(-0.5, 1.5, len(tokens))[:, None], labels[:, 1:] != -100
    policy = torch.distributions.Categorical(logits=models[1](**inputs).logits[:, :-1] / 0.8)
    gains = advantages * policy.log_prob(tokens[:, 1:]) + 0.01 * policy.entropy()
    ours = recipes["policy_loss"](models[0], labels, advantages, temperature=0.8, **inputs)
    assert_same_step(models, (ours, -gains[is_real].mean()))


@pytest.mark.parametrize("count", [None, 500])
def test_a_models_loss_function(recipes, models, batch, count):
    inputs = {**batch[1], "labels": batch[0], "num_items_in_batch": count and torch.tensor(count)}
    own = models[0](**inputs).loss
    models[0].loss_function = recipes["causal_lm_loss"]
    ours = models[0](**inputs).loss
    assert ours.item() == pytest.approx(own.item(), rel=2e-5) and "Direct" in ours.grad_fn.name()
    exact = pytorchs_loss(models[1], *batch, reduction="sum" if count else "mean") / (count or 1)
    assert_same_step(models, (ours, exact))
