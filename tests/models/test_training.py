"""The PyTorch recipes of docs/language-models.md on distilgpt2, against PyTorch's own steps."""

import copy

import pytest
import torch
from support.tiny_models import policy_loss, pytorchs_policy_loss
from transformers import AutoModelForCausalLM

import cyloss.torch
from examples import language_model as example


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
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = AutoModelForCausalLM.from_pretrained(example.MODEL, **rates).train()
    exact = copy.deepcopy(model).double()
    return cyloss.torch.fuse_causal_lm_loss(model), exact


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


def test_fine_tuning(models, batch):
    optimizers, history = [torch.optim.SGD(each.parameters(), lr=1e-3) for each in models], []
    for _ in range(3):
        ours = models[0](labels=batch[0], **batch[1])
        assert ours.logits is None
        assert_same_step(models, (ours.loss, pytorchs_loss(models[1], *batch)))
        history.append(ours.loss.item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert history[0] > history[1] > history[2]


def test_a_share_of_an_accumulated_batch(models, batch):
    ours = models[0](labels=batch[0], num_items_in_batch=torch.tensor(500), **batch[1]).loss
    assert_same_step(models, (ours, pytorchs_loss(models[1], *batch, reduction="sum") / 500))


def test_a_policy_gradient_step(models, batch):
    (labels, inputs), advantages = batch, torch.linspace(-0.5, 1.5, len(batch[0]))[:, None]
    ours = policy_loss(models[0], labels, advantages, temperature=0.8, **inputs)
    theirs = pytorchs_policy_loss(models[1], labels, advantages, 0.8, **inputs)
    assert_same_step(models, (ours, theirs))
