"""A fused model of transformers has the stock model's loss and gradients, however it is used."""

import copy
import inspect
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
layer, models = pytest.importorskip("cyloss.torch"), pytest.importorskip("support.tiny_models")
fuse, tiny, batch = layer.fuse_causal_lm_loss, models.tiny, models.batch
fused_and_stock, assert_same_step = models.fused_and_stock, models.assert_same_step

EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},  # a tied head, and dropout
    "gpt_neox": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "phi": {},  # a bias
    "qwen3": {},
    "bert": {"is_decoder": True},  # the last layer of a larger head
    "mamba": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "recurrent_gemma": {"logits_soft_cap": 3.0, "lru_width": 32, "num_hidden_layers": 3},
    "cohere": {"logit_scale": 0.4},
    "granite": {"logits_scaling": 3.0},
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "qwen3_moe": {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 8},
}


@pytest.fixture(autouse=True)
def never_pytorchs_loss_in_a_fused_model(monkeypatch):
    """Or these tests would pass if fusing did nothing."""
    stock = torch.nn.functional.cross_entropy

    def checked(*args, **kwargs):
        frame = inspect.currentframe()
        while frame := frame.f_back:
            if frame.f_code.co_name == "_fused_forward":
                assert not frame.f_locals["model"].training
        return stock(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", checked)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture(kind):
    ours, theirs = assert_same_step(fused_and_stock(tiny(kind, **ARCHITECTURES[kind])), **batch())
    assert ours.logits is None and [*ours] == [key for key in theirs if key != "logits"]
    assert ("aux_loss" in ours) == ("router_aux_loss_coef" in ARCHITECTURES[kind])


SHIFTED = batch(1)["labels"]


@pytest.mark.parametrize("is_hooked", [False, True], ids=["deferred", "made"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"ignore_index": 7, "labels": batch()["labels"].clamp(min=7)},
        {"shift_labels": SHIFTED},
        {"shift_labels": SHIFTED.flatten(), "num_items_in_batch": 50},
        {"shift_labels": SHIFTED[:, -4:].contiguous(), "logits_to_keep": 4},
        {"return_dict": False},
    ],
    ids="-".join,
)
def test_the_options_of_the_loss(options, is_hooked):
    model = tiny()
    if is_hooked:
        model.lm_head.register_forward_hook(lambda module, args, logits: logits.sin())
    ours, _ = assert_same_step(fused_and_stock(model), **{**batch(), **options})
    assert ((ours[1] if isinstance(ours, tuple) else ours.logits) is None) != is_hooked


def test_labels_by_position():
    model, inputs = tiny(), batch()
    between = [*inspect.signature(model.forward).parameters].index("labels") - 1
    arguments = inputs["input_ids"], *[None] * between, inputs["labels"]
    assert assert_same_step(fused_and_stock(model), *arguments)[0].logits is None


@pytest.mark.parametrize("is_fused_first", [True, False])
@pytest.mark.parametrize(
    ("options", "keeps_plain_head"),
    [
        ({"targets": ["q_proj"]}, True),
        ({"targets": ["q_proj", "lm_head"]}, False),
        ({"targets": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
    ],
)
def test_peft_in_either_order(options, keeps_plain_head, is_fused_first):
    ours = models.with_lora(fuse(tiny()) if is_fused_first else tiny(), **options)
    assert is_fused_first or fuse(ours) is ours
    pair = ours, models.with_lora(tiny(), **options)
    assert (assert_same_step(pair, **batch())[0].logits is None) == keeps_plain_head
    merged = [each.merge_and_unload().requires_grad_() for each in pair]
    assert assert_same_step(merged, **batch())[0].logits is None


class Halved(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


class Quantised(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.nn.functional.linear:
                return function(args[0], args[1].round())
            return function(*args, **(kwargs or {}))


def offload(head):
    pytest.importorskip("accelerate").cpu_offload(head.requires_grad_(False), "cpu")


def quantise(head):
    weight = head.weight.detach().as_subclass(Quantised)
    del head.weight
    head.weight = weight


HEADS = {
    "subclass": lambda head: setattr(head, "__class__", Halved),
    "pre-hook": lambda head: head.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "backward hook": lambda head: head.register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)),
    "parametrized": torch.nn.utils.parametrizations.weight_norm,
    "offloaded": offload,
    "quantised": quantise,
}


@pytest.mark.parametrize("change", HEADS)
def test_a_head_that_is_changed_after_fusing(change):
    pair = fused_and_stock(tiny())
    assert_same_step(pair, **batch())
    for each in pair:
        HEADS[change](each.lm_head)
    ours, theirs = assert_same_step(pair, **batch())
    assert torch.equal(ours.logits, theirs.logits)


def test_a_hook_on_every_module():
    def halve(module, args, output):
        return output / 2 if isinstance(module, torch.nn.Linear) else output

    with torch.nn.modules.module.register_module_forward_hook(halve):
        assert assert_same_step(fused_and_stock(tiny()), **batch())[0].logits is not None


def masked(logits):
    logits[:, :, :2] = -1e4
    return logits


def masked_through_an_alias(logits):
    widened = logits.float().contiguous()
    masked(logits)
    return widened


def logged_without_gradient(logits):
    with torch.no_grad():
        assert (logits / 2).argmax(-1).shape == (3, 9)
    return logits


def partly_without_gradient(logits):
    with torch.no_grad():
        constant = logits * 3
    return 2 * logits - constant


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, upstream):
        return 3 * ctx.saved_tensors[0] ** 2 * upstream


def divided_in_place(logits):
    logits /= 3
    return logits


class Custom(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        logits = self.change(self.lm_head(self.model(input_ids).last_hidden_state))
        loss = self.loss_function(logits, labels.to(logits.device), logits.shape[-1])
        return loss + self.penalty(logits), logits

    def penalty(self, logits):
        return 0


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda x: 0.5 * (3 * torch.tanh(x.float() * 2 / 5)).contiguous().div(2), True),
        (lambda x: x.tanh(), True),
        (lambda x: x.tanh().tanh(), False),
        (lambda x: x * -2, False),
        (lambda x: x * 0 + x, False),
        (lambda x: x * torch.tensor(2.0), False),
        (lambda x: torch.linspace(0, 3, models.VOCABULARY) + x / 2, False),
        (lambda x: torch.cat([x, x], dim=-1), False),
        (lambda x: torch.clamp(input=x, max=1), False),
        (lambda x: x.div(0.1, rounding_mode="trunc") / 10 - x, False),
        (lambda x: x / 2 if torch.is_tensor(x) and x.dtype is torch.float32 else x, True),
        (lambda x: Cubed.apply(x / 2), False),
        (masked, False),
        (masked_through_an_alias, False),
        (logged_without_gradient, False),
        (partly_without_gradient, False),
        (divided_in_place, False),
    ],
)
def test_what_a_model_does_to_its_logits(change, is_fused):
    model = Custom(tiny().config).train()
    model.change = change
    ours, theirs = assert_same_step(fused_and_stock(model), **batch())
    assert ours[1] is None if is_fused else torch.equal(ours[1], theirs[1])


def test_a_model_that_reads_its_logits_after_the_loss():
    model = Custom(tiny().config).train()
    model.change, model.penalty = torch.tanh, lambda logits: logits.logsumexp(-1).square().mean()
    assert_same_step(fused_and_stock(model), **batch())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_and_a_frozen_head():
    model = tiny()
    model.gradient_checkpointing_enable()
    model.lm_head.requires_grad_(False)
    assert assert_same_step(fused_and_stock(model), **batch())[0].logits is None


def test_without_gradients():
    ours, stock = fused_and_stock(tiny())
    with torch.no_grad():
        output = ours(**batch())
    assert output.logits is None and not output.loss.requires_grad
    torch.testing.assert_close(output.loss, stock(**batch()).loss)


def test_torch_func(monkeypatch):
    def gradients(model):
        def loss(parameters):
            return torch.func.functional_call(model, parameters, (), batch()).loss

        return torch.func.grad(loss)(dict(model.named_parameters()))

    monkeypatch.undo()  # the loss is then PyTorch's
    models.assert_same_tensors(*map(gradients, fused_and_stock(tiny())))


def test_16_bits_and_float64():
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_step(fused_and_stock(tiny()), tolerance=0.03, **batch())
    assert_same_step(fused_and_stock(tiny().bfloat16()), tolerance=0.03, **batch())
    assert_same_step(fused_and_stock(tiny().double()), **batch())


def test_the_rest_of_the_model_is_as_before(tmp_path):
    (ours, stock), inputs = fused_and_stock(tiny("gpt2")), batch()
    assert type(ours) is type(stock)
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    assert ours(inputs["input_ids"]).logits.shape == (3, 9, models.VOCABULARY)
    with pytest.raises(IndexError):  # which must leave nothing patched
        ours(inputs["input_ids"] + 1000, labels=inputs["labels"])
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in ours.eval(), loaded:
        torch.testing.assert_close(each.state_dict(), stock.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close({**each(**inputs)}, {**stock.eval()(**inputs)}, rtol=0, atol=0)
        texts = [m.generate(inputs["input_ids"], max_new_tokens=4) for m in (each, stock)]
        assert torch.equal(*texts)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: fuse(pickle.loads(pickle.dumps(model)))]
)
def test_a_copy_has_its_own_weights(duplicate):
    original, stock = fused_and_stock(tiny())
    assert_same_step((original, stock), **batch())
    pair = duplicate(original), stock
    for each in pair:
        torch.manual_seed(0)
        each.resize_token_embeddings(120, mean_resizing=False)
    assert assert_same_step(pair, **batch())[0].logits is None


@pytest.mark.filterwarnings("ignore:Calling .zero_grad")
def test_a_replica_for_data_parallel_runs_its_own_layers():
    ours, stock = fused_and_stock(tiny())
    replica = ours._replicate_for_data_parallel()
    replica.lm_head = torch.nn.Linear(32, models.VOCABULARY)
    stock.lm_head = copy.deepcopy(replica.lm_head)
    assert assert_same_step((replica, stock), **batch())[0].logits is None


def test_fusing_twice_is_fusing_once():
    model = fuse(tiny())
    forward = model.forward
    assert fuse(model).forward is forward
    model.forward = lambda **inputs: forward(**inputs)
    assert assert_same_step((fuse(model), tiny()), **batch())[0].logits is None


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.slow
def test_it_is_compiled_once(fullgraph, monkeypatch):
    monkeypatch.undo()  # the compiler cannot trace the fixture's check
    torch.compiler.reset()
    pair = fused_and_stock(tiny("gemma2", **ARCHITECTURES["gemma2"]))
    if not fullgraph:
        pair[0].model.norm.register_forward_hook(lambda *unused: torch._dynamo.graph_break())
    pair[0].compile(backend="aot_eager", fullgraph=fullgraph)
    for seed, stance in enumerate(["default", "fail_on_recompile"]):
        with torch.compiler.set_stance(stance):
            assert assert_same_step(pair, **batch(seed))[0].logits is None


def test_what_cannot_be_fused():
    class OwnLoss(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            return self.model(input_ids).last_hidden_state.sum()

    own, config = tiny(), tiny().config
    own.loss_function = lambda *args, **kwargs: 0
    for model, message in [
        (torch.nn.Linear(2, 2), "model is a Linear; expected a model of transformers"),
        (
            tiny("bart", decoder_layers=1),
            "BartForCausalLM computes no loss through `loss_function`",
        ),
        (OwnLoss(config), "OwnLoss computes no loss"),
        (transformers.LlamaModel(config), "LlamaModel computes no loss"),
        (transformers.LlamaForSequenceClassification(config), "not that of a causal language"),
        (own, "not that of a causal language"),
    ]:
        with pytest.raises(TypeError, match=message):
            fuse(model)


def test_a_subclass_that_leaves_the_loss_to_its_parent():
    class Subclass(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    pair = fused_and_stock(Subclass(tiny().config).train())
    assert assert_same_step(pair, **batch())[0].logits is None


def test_a_loss_function_that_is_set_later_is_used():
    model = fuse(tiny())
    model.loss_function = lambda logits, **unused: logits.sum()
    output = model(**batch())
    assert output.loss == output.logits.sum()
