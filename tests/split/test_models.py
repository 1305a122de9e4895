"""Real architectures split, trim their padding, and match."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import vramgov
from support.processes import (
    also_on_card,
)
from support.training import DEVICE, at_most, needs_values, padded_tokens, train_both
from support.unseen import Unseen

pytestmark = also_on_card

LENGTHS = [128, 9, 30, 17, 5, 64, 12, 40, 22, 8, 31, 14] * (2 if DEVICE == "cpu" else 24)
WIDTH = 64 if DEVICE == "cpu" else 512  # a GPU runs a narrow model faster whole
SMALL = {
    "vocab_size": 50,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
BERT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def gpt2(head=hf.GPT2LMHeadModel, **options):
    sizes = {key: value for key, value in SMALL.items() if key != "intermediate_size"}
    return head(hf.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **options))


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def own_loss(model, batch):
    return model(**batch).loss


LANGUAGE_MODELS = {
    "gpt2": gpt2,
    "gpt2, eager attention": lambda: gpt2(attn_implementation="eager"),
    "gpt2, checkpointed": lambda: checkpointed(gpt2(), reentrant=False),
    "gpt2, reentrant": lambda: checkpointed(gpt2(), reentrant=True),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=2)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**SMALL, num_key_value_heads=2, head_dim=16, sliding_window=16)
    ),
    "bloom": lambda: hf.BloomForCausalLM(
        hf.BloomConfig(vocab_size=50, hidden_size=WIDTH, n_layer=2, n_head=4)
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, **BERT)),
    "roberta": lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**SMALL, **BERT)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=50,
            d_model=WIDTH,
            d_kv=16,
            d_ff=4 * WIDTH,
            num_layers=1,
            num_heads=4,
            dropout_rate=0,
            decoder_start_token_id=0,
        )
    ),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_models_are_trimmed_with_plenty_of_memory(name):
    batches = [padded_tokens(LENGTHS, 128), padded_tokens(LENGTHS[::-1], 136)]
    for result in train_both(LANGUAGE_MODELS[name]().train(), batches, own_loss, 1e-5):
        assert "trimmed" in result.note
        assert sum(result.pieces) == len(LENGTHS)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5"])
def test_language_models_split(name, size):
    batches = [padded_tokens([16, 16, 16, 16, 16], 16), padded_tokens([16, 1, 2, 16, 15], 16)]
    model = LANGUAGE_MODELS[name]().train()
    for result in train_both(model, batches, own_loss, 1e-5, policy=at_most(size)):
        assert max(result.pieces) <= size, result.note


@pytest.mark.parametrize(
    "make",
    [
        lambda: gpt2(hf.GPT2ForSequenceClassification),
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**SMALL, **BERT)),
    ],
)
def test_sequence_classifiers_are_trimmed(make):
    batch = padded_tokens(LENGTHS, 128) | {"labels": torch.randint(2, (len(LENGTHS),))}
    for result in train_both(make().train(), [batch] * 2, own_loss, 1e-5):
        assert "trimmed" in result.note


def test_both_sides_of_a_translation_are_trimmed():
    batch = padded_tokens(LENGTHS, 128)
    batch["labels"] = padded_tokens([length // 2 + 1 for length in LENGTHS], 96)["labels"]
    widths = Unseen()

    def loss_of(model, piece):
        widths.append((piece["input_ids"].shape[1], piece["labels"].shape[1]))
        return own_loss(model, piece)

    results = train_both(LANGUAGE_MODELS["t5"]().train(), [batch] * 2, loss_of, 1e-5)
    assert "trimmed" in results[-1].note
    assert any(source < 64 and target < 48 for source, target in widths)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(6, 8, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


class Checkpointed(nn.Linear):
    def forward(self, x):
        return checkpoint(
            lambda x: super(Checkpointed, self).forward(x).tanh(), x, use_reentrant=False
        )


def convolutions(norm):
    layers = [nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), norm, nn.PReLU()]
    layers += [nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 4, 2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def encoder(batch_first):
    return nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=batch_first)


IMAGES, SEQUENCES = (7, 3, 8, 8), (7, 5, 6)
MODULES = {
    "group norm": (lambda: convolutions(nn.GroupNorm(2, 4)), IMAGES),
    "instance norm": (lambda: convolutions(nn.InstanceNorm2d(4, affine=True)), IMAGES),
    "frozen batch norm": (lambda: convolutions(nn.BatchNorm2d(4).eval()), IMAGES),
    "encoder": (lambda: encoder(batch_first=True), SEQUENCES),
    "checkpointed": (lambda: Checkpointed(6, 4), SEQUENCES),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 4)), SEQUENCES),
    "rms norm": (lambda: nn.Sequential(nn.Linear(6, 4), nn.RMSNorm(4), nn.GLU()), SEQUENCES),
    "lstm": (lambda: Recurrent(nn.LSTM), SEQUENCES),
    "gru": (lambda: Recurrent(nn.GRU), SEQUENCES),
}
COUPLED_MODULES = {
    "batch norm": (lambda: convolutions(nn.BatchNorm2d(4)), IMAGES),
    "attention across samples": (lambda: encoder(batch_first=False), SEQUENCES),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*MODULES, *COUPLED_MODULES])
def test_modules(name, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    make, shape = (MODULES | COUPLED_MODULES)[name]
    batches = [torch.randn(shape, dtype=dtype) for _ in range(3)]
    tolerance = 1e-9 if dtype == torch.float64 else 1e-5
    results = train_both(
        make().to(dtype), batches, lambda m, x: m(x).sin().mean(), tolerance, policy=at_most(2)
    )
    assert results[-1].pieces == ([2, 2, 2, 1] if name in MODULES else [7]), results[-1].note


def test_vision_transformers_split():
    sizes = {"image_size": 16, "patch_size": 4, "hidden_size": 16, "intermediate_size": 16}
    vit = hf.ViTForImageClassification(
        hf.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    )
    swin = hf.SwinForImageClassification(
        hf.SwinConfig(
            image_size=16,
            patch_size=2,
            embed_dim=8,
            depths=[2],
            num_heads=[2],
            window_size=4,
            drop_path_rate=0,
        )
    )
    batch = {"pixel_values": torch.randn(5, 3, 16, 16).double(), "labels": torch.randint(2, (5,))}
    for model in (vit, swin):
        result = train_both(model.double().train(), [batch], own_loss, 1e-5, policy=at_most(2))[0]
        assert result.pieces == [2, 2, 1], result.note


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = (
            nn.Embedding(50, 512),
            nn.Sequential(nn.Linear(512, 4 * WIDTH), nn.Linear(4 * WIDTH, 50)),
        )


def masked_mean(model, b):
    mask = b["attention_mask"][..., None]
    return model.head((model.embed(b["input_ids"]) * mask).sum(1) / mask.sum(1)).square().mean()


PADDING_MATTERS = {
    "pooled over padding": lambda m, b: m.head(m.embed(b["input_ids"]).mean(1)).square().mean(),
    "padding as targets": lambda m, b: F.cross_entropy(
        m.head(m.embed(b["input_ids"])).flatten(0, 1), b["input_ids"].flatten()
    ),
    "last position": lambda m, b: m.head(m.embed(b["input_ids"][:, -1])).square().mean(),
    "divided by width": lambda m, b: masked_mean(m, b) / b["input_ids"].shape[1],
    "fixed width": lambda m, b: masked_mean(m, b) + b["input_ids"].view(-1, 128).sum() * 0,
    "zero for now": lambda m, b: masked_mean(m, b) + 0 * m.embed(b["input_ids"]).sum(1).mean(),
    "mean of zeros": lambda m, b: masked_mean(m, b) + (b["input_ids"] < 0).double().mean(),
    "faint leak": lambda m, b: masked_mean(m, b) + 1e-7 * m.embed(b["input_ids"]).sum(1).mean(),
}


@needs_values
@pytest.mark.parametrize("name", PADDING_MATTERS)
def test_padding_that_matters_is_kept(name):
    batches = [padded_tokens(LENGTHS, 128)] * 2
    assert "trimmed" in train_both(Bag().double(), batches, masked_mean)[-1].note
    results = train_both(Bag().double(), batches, PADDING_MATTERS[name])
    assert [result.pieces for result in results] == [[len(LENGTHS)]] * 2


@needs_values
def test_padding_that_starts_to_matter_is_noticed_at_once():
    batches = [padded_tokens(LENGTHS, 128) | {"step": step} for step in range(4)]

    def loss_of(model, b):
        leak = PADDING_MATTERS["pooled over padding"](model, b) if b["step"] >= 2 else 0
        return masked_mean(model, b) + leak

    results = train_both(Bag().double(), batches, loss_of)
    assert ["trimmed" in result.note for result in results] == [True, True, False, False]


def test_real_tokens_that_look_like_padding_are_kept():
    lengths = torch.tensor(LENGTHS)
    tokens = padded_tokens((lengths - 2).tolist(), 128)["input_ids"]

    def loss_of(model, b):
        mask = torch.arange(b[0].shape[1], device=DEVICE) < b[1][:, None]
        return masked_mean(model, {"input_ids": b[0], "attention_mask": mask})

    assert "trimmed" in train_both(Bag().double(), [(tokens, lengths)], loss_of)[0].note


def test_splits_follow_from_shapes_alone():
    batches = [padded_tokens(LENGTHS[i:] + LENGTHS[:i], 128) for i in range(3)]

    def run():
        torch.manual_seed(3)
        model = hf.BertForMaskedLM(hf.BertConfig(**SMALL)).to(DEVICE).train()  # with dropout
        with vramgov.Governor(model, torch.optim.AdamW(model.parameters())) as governor:
            results = [governor.step(batch, lambda b: model(**b).loss) for batch in batches]
        return [(result.pieces, float(result.loss) if DEVICE == "cpu" else 0) for result in results]

    first = run()
    assert first == run()
    assert all(len(pieces) > 1 for pieces, _ in first)
