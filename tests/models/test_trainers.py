"""A fused model and the policy-gradient recipe under Trainer, DDP and FSDP2, beside stock ones."""

import copy
import inspect

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support.tiny_models import (
    assert_same_step,
    assert_same_tensors,
    batch,
    gradients_of,
    policy_loss,
    pytorchs_policy_loss,
    step,
    tiny,
    with_lora,
)
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from cyloss.torch import fuse_causal_lm_loss as fuse

MODELS = {
    "plain": tiny,
    "capped and tied": lambda: tiny("gemma2", final_logit_softcapping=2.0),
    "adapted": lambda: with_lora(tiny(), ["q_proj"]),
    "adapted head": lambda: with_lora(tiny()),
}
RANKS = 2


def trained(model, folder, **options):
    """The losses that Trainer logs, its evaluation, and how far each parameter has moved."""
    before, rows = copy.deepcopy(model.state_dict()), batch(rows=12)
    data = [dict(zip(rows, each), unused_column=0) for each in zip(*rows.values())]
    arguments = transformers.TrainingArguments(
        folder, max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        optim="sgd", learning_rate=0.5, logging_steps=1, use_cpu=True, disable_tqdm=True, **options,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    losses = [each["loss"] for each in trainer.state.log_history[:-1]]
    moves = {name: each - before[name] for name, each in model.state_dict().items()}
    return [*losses, trainer.evaluate(data)["eval_loss"]], moves


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        *[(name, {}, 1e-4) for name in MODELS],
        ("plain", {"label_smoothing_factor": 0.1}, 1e-4),  # for which Trainer takes the logits
        ("plain", {"bf16": True}, 0.05),
    ],
)
def test_trainer_with_accumulation(name, options, tolerance, tmp_path):
    model, has_logits = fuse(MODELS[name]()), []
    model.register_forward_hook(lambda module, args, output: has_logits.append("logits" in output))
    ours, theirs = (trained(each, tmp_path, **options) for each in (model, MODELS[name]()))
    assert has_logits[:6] == [name == "adapted head" or "label_smoothing_factor" in options] * 6
    assert len(ours[0]) == 4 and ours[0] == pytest.approx(theirs[0], rel=tolerance / 10)
    assert_same_tensors(ours[1], theirs[1], tolerance)


@pytest.mark.parametrize("is_fused_first", [True, False])
def test_accelerates_mixed_precision(is_fused_first):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    ours = fuse(accelerator.prepare(fuse(tiny()) if is_fused_first else tiny()))
    pair = [copy.deepcopy(ours), accelerator.prepare(tiny())]
    assert inspect.signature(pair[0].forward) == inspect.signature(pair[1].forward)
    for each in pair:
        each.lm_head.weight.data *= 2
    assert assert_same_step(pair, tolerance=0.03, **batch())[0].logits is None
    assert not gradients_of(ours)
    pair = [accelerator.unwrap_model(each, keep_fp32_wrapper=False) for each in pair]
    output, _ = assert_same_step(pair, **batch())
    assert output.logits is None or not is_fused_first
    assert assert_same_step((fuse(pair[0]), pair[1]), **batch())[0].logits is None


def sharded(model, with_head=False):
    mesh = init_device_mesh("cpu", (RANKS,))
    for name, module in model.named_modules():
        if name.endswith("layers.0") or with_head and name == "lm_head":
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def assert_ranks_average(wrapped, stock, loss_of):
    """The wrapper's gradients are the means of the stock model's, over all the ranks' batches."""
    stock.zero_grad()
    for rank in range(RANKS):
        (loss_of(stock, batch(rank)) / RANKS).backward()
    ours = {
        name.removeprefix("module."): each.full_tensor() if hasattr(each, "placements") else each
        for name, each in gradients_of(wrapped).items()
    }
    assert_same_tensors(ours, gradients_of(stock))


def check_fused_models(rank):
    cases = [(name, wrap) for name in MODELS for wrap in (DistributedDataParallel, sharded)]
    for name, wrap in [*cases, ("plain", lambda model: sharded(model, with_head=True))]:
        stock = MODELS[name]()
        for model in wrap(fuse(MODELS[name]())), fuse(wrap(MODELS[name]())):
            for _ in range(2):  # the second step finds the parameters sharded again
                output = step(model, **batch(rank))
            assert (output.logits is None) == ((name, wrap) in cases and name != "adapted head")
            assert output.loss.item() == pytest.approx(stock(**batch(rank)).loss.item(), rel=2e-6)
            assert_ranks_average(model, stock, lambda each, inputs: 3 * each(**inputs).loss)


def check_the_policy_gradient_recipe(rank):
    options = {"advantages": torch.tensor([[1.5], [-0.5], [0.2]]), "temperature": 0.8}
    for make in MODELS.values():
        for model in DistributedDataParallel(fuse(make())), sharded(make()):
            policy_loss(model, **batch(rank), **options).backward()
            assert_ranks_average(
                model, make(), lambda each, inputs: pytorchs_policy_loss(each, **inputs, **options)
            )


def on_a_rank(rank, check, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=RANKS)
    check(rank)
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.parametrize("check", [check_fused_models, check_the_policy_gradient_recipe])
def test_ddp_and_fsdp2_on_two_ranks(check, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(on_a_rank, (check, tmp_path / "store"), RANKS)
