"""Unmodified library models in tiles, and recomputation at several levels."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import vramgov
from support.processes import on_card
from support.savings_models import MIB, Block, adamw, held_bytes, memory
from support.tiling import assert_trains_in, room_for, tiled_modules
from support.training import cpu_only, padded_tokens

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}


def decoder(name="LlamaForCausalLM", **sizes):
    model_class = getattr(transformers, name)
    sizes = SIZES | {"intermediate_size": 512, "num_key_value_heads": 1} | sizes
    return model_class(model_class.config_class(**sizes, use_cache=False))


def next_tokens(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def texts(samples=1, length=768):
    return [torch.randint(64, (samples, length)) for _ in range(2)]


@cpu_only
@pytest.mark.parametrize("checkpoints", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_a_decoder_with_or_without_checkpointing_of_its_own(checkpoints):
    model = decoder()
    if checkpoints:
        model.gradient_checkpointing_enable(checkpoints)
    result = assert_trains_in(0.5 if checkpoints else 0.25, model, texts(), next_tokens)
    assert {"model.layers.0.mlp", "model.layers.1.mlp"} <= result.tiled


@cpu_only
def test_tiles_within_micro_batches():
    result = assert_trains_in(0.08, decoder(), texts(3), next_tokens, governed=True)
    assert "model.layers.1.mlp" in result.tiled


@cpu_only
def test_lora_on_a_mixture_of_experts():
    import peft

    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 768}
    model = decoder("Qwen2MoeForCausalLM", num_experts=4, num_experts_per_tok=2, **sizes)
    layers = ["q_proj", "shared_expert.up_proj", "shared_expert.down_proj"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=layers, init_lora_weights=False)
    )
    result = assert_trains_in(0.35, model, texts(), next_tokens)
    assert any(name.endswith("1.mlp.shared_expert") for name in result.tiled)


@cpu_only
def test_a_diffusion_transformer():
    from diffusers import WanTransformer3DModel

    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 1024}
    model = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, num_layers=2, **sizes
    )
    batch = torch.randn(1, 4, 3, 32, 32), torch.tensor([500]), torch.randn(1, 6, 8)
    result = assert_trains_in(0.4, model, [batch] * 2, lambda it, x: it(*x).sample.square().mean())
    assert {"blocks.0.ffn", "blocks.1.ffn"} <= result.tiled


def in_batch_negatives(model, batch):
    def embed(side):
        states, mask = model(**side).last_hidden_state, side["attention_mask"][..., None]
        return F.normalize((states * mask).sum(1) / mask.sum(1), dim=1)

    scores = 20 * embed(batch["queries"]) @ embed(batch["passages"]).T
    return F.cross_entropy(scores, torch.arange(len(scores)))


@cpu_only
@pytest.mark.parametrize("governed", [False, True])
def test_in_batch_negatives_tile_the_whole_encoder_by_rows(governed):
    def side(lengths):
        return {key: it for key, it in padded_tokens(lengths, 16).items() if key != "labels"}

    sizes = SIZES | {"num_hidden_layers": 4, "hidden_size": 16, "intermediate_size": 64}
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = transformers.BertModel(transformers.BertConfig(**sizes, **rates), False).double()
    # Some tiles of the queries have no padding, and nor have any of the passages.
    batch = {"queries": side([16] * 100 + [5, 9] * 14), "passages": side([16] * 128)}
    result = assert_trains_in(0.1, model, [batch] * 2, in_batch_negatives, governed, host_budget=0)
    assert result.tiled == {""}


class Narrow(Block):
    """Its input is much of what it saves, and it mixes the samples."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(128, 8), nn.Linear(8, 128)

    def forward(self, x):
        self.calls += 1
        return x + self.down(self.up(x.tanh()).softmax(0)) * self.calls


class Deep(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.blocks, self.checkpoints = nn.ModuleList(Narrow() for _ in range(48)), checkpoints

    def forward(self, x):
        for block in self.blocks:
            if self.checkpoints:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        return x.square().mean()


@cpu_only
@pytest.mark.parametrize("governed", [False, True])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_inputs_that_neither_memory_can_hold_are_made_again(checkpoints, governed):
    """The blocks' inputs take 24 MiB."""
    model, batches = Deep(checkpoints), [torch.randn(1024, 128) for _ in range(3)]
    result = assert_trains_in(0.33, model, batches, Deep.__call__, governed, host_budget=6 * MIB)
    assert "recompute inputs too" in result.savings
    assert [it.calls for it in model.blocks] == [it.calls for it in result.twin.blocks]


@on_card(memory="2GiB")
@pytest.mark.parametrize("checkpoints", [False, True])
def test_qlora_on_a_sequence_of_which_one_block_would_fill_the_card(checkpoints):
    import bitsandbytes as bnb
    import peft

    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_attention_heads": 4}
    model = decoder(**sizes | {"num_hidden_layers": 3}).bfloat16()
    for mlp in (layer.mlp for layer in model.model.layers):
        for name in "gate_proj", "up_proj", "down_proj":
            outputs, inputs = getattr(mlp, name).weight.shape
            setattr(mlp, name, bnb.nn.Linear4bit(inputs, outputs, False, torch.bfloat16))
    model.is_loaded_in_4bit = True
    model = peft.get_peft_model(model.cuda(), peft.LoraConfig(target_modules=["up_proj"])).train()
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer, tokens = adamw(model), texts(1, 65536)[0].cuda()
    vramgov.wrap(model, optimizer, "1536MiB", host_budget="900MiB")
    try:
        for _ in range(2):
            before_bytes = held_bytes()
            with torch.autocast("cuda", torch.bfloat16):
                loss = next_tokens(model, tokens)
            loss.backward()
            optimizer.step()
            # The loss lives on. Under checkpoints it leads to the embeddings and their gradient.
            assert held_bytes() < before_bytes + (48 + 128 * checkpoints) * MIB
        assert "base_model.model.model.layers.2.mlp" in tiled_modules(model)
        assert memory().usage().peak_spilled_bytes == 0
    finally:
        vramgov.unwrap(model)


@cpu_only
def test_a_trainer_that_only_evaluates_gets_tiles_and_a_chunked_loss(tmp_path):
    import vramgov.hf

    tokens = texts(1, 1024)[0][0]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, prediction_loss_only=True)
    trainer = transformers.Trainer(decoder(vocab_size=2048, intermediate_size=2048), arguments)
    samples = [{"input_ids": tokens, "labels": tokens}]
    expected = trainer.evaluate(samples)["eval_loss"]
    vramgov.hf.govern(trainer, budget=room_for(7 * MIB))  # the logits alone take 8
    assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(expected, 1e-6)
