"""Tiny random language models of transformers, and how to compare their training steps."""

import copy
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

import cyloss.torch

VOCABULARY = 96
SIZES = {
    **{"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False},
    "initializer_range": 0.3,  # so that the logits are large enough for a cap to matter
}


def tiny(kind="llama", **options):
    torch.manual_seed(0)
    defaults = transformers.AutoConfig.for_model(kind)
    sizes = {key: each for key, each in SIZES.items() if hasattr(defaults, key)}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **options})
    return transformers.AutoModelForCausalLM.from_config(config).train()


def fused_and_stock(model):
    return cyloss.torch.fuse_causal_lm_loss(copy.deepcopy(model)), model


def with_lora(model, targets=("q_proj", "lm_head"), **options):
    """The adapters are random, and not the identity."""
    torch.manual_seed(1)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=[*targets], init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config).train()


def batch(seed=0, rows=3):
    """Each row has its own number of ignored labels."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, VOCABULARY, (rows, 9), generator=generator)
    is_prompt = torch.arange(9) < torch.randint(1, 7, (rows, 1), generator=generator)
    return {"input_ids": tokens, "labels": tokens.masked_fill(is_prompt, -100)}


def step(model, *args, **inputs):
    """The output of a training step, after its backward pass."""
    torch.manual_seed(2)  # for dropout
    model.zero_grad()
    output = model(*args, **inputs)
    (3 * output[0]).backward()
    return output


def gradients_of(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_same_tensors(ours, theirs, tolerance=2e-5):
    """Each to within a share of its norm. One that should be 0 holds the largest one's rounding."""
    assert ours.keys() == theirs.keys() and theirs
    floor = 0.01 * max(each.norm() for each in theirs.values())
    for name, right in theirs.items():
        assert ours[name].dtype == right.dtype
        assert (ours[name] - right).norm() < tolerance * max(right.norm(), floor), name


def assert_same_step(models, *args, tolerance=2e-5, **inputs):
    """Compares the loss and every gradient, and returns both outputs."""
    ours, theirs = (step(each, *args, **inputs) for each in models)
    assert (type(ours), ours[0].dtype) == (type(theirs), theirs[0].dtype)
    assert ours[0].item() == pytest.approx(theirs[0].item(), rel=tolerance / 10)
    assert_same_tensors(*map(gradients_of, models), tolerance)
    return ours, theirs


def policy_loss(*args, **kwargs):
    """The recipe of that name in the docs."""
    page, namespace = (Path(__file__).parents[2] / "docs/language-models.md").read_text("utf-8"), {}
    (code,) = re.findall(r"<!-- needs: torch -->\n```python\n(.*?)```", page, re.DOTALL)
    exec(code, namespace)
    return namespace["policy_loss"](*args, **kwargs)


def pytorchs_policy_loss(model, labels, advantages, temperature, **inputs):
    policy = torch.distributions.Categorical(logits=model(**inputs).logits[:, :-1] / temperature)
    gains = advantages * policy.log_prob(labels[:, 1:].clamp(min=0)) + 0.01 * policy.entropy()
    return -gains[labels[:, 1:] != -100].mean()
