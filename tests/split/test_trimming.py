"""The proof of trimming. Whatever it approves is checked against numbers, with random weights."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from split.trimming_proofs import obstacle, randomise, trimming_error
from vramgov._batch.batch import Batch
from vramgov._batch.padding import find_axes

WIDTH = 14
LENGTHS = [9, 1, 2, 5, 14, 3]


def tokens(lengths=LENGTHS, width=WIDTH):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, 30, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


# Hand-written losses


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 8)
        self.places = nn.Parameter(torch.zeros(40, 8))
        self.prompt = nn.Parameter(torch.zeros(1, 3, 8))
        self.linear = nn.Linear(8, 8)
        self.head = nn.Linear(8, 30)
        self.convolution = nn.Conv1d(8, 8, 3, padding=1)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.norm = nn.BatchNorm1d(8)


class Values:
    """A batch and a model, by short names."""

    def __init__(self, model, batch):
        self.net = model
        self.ids, self.mask = batch["input_ids"], batch["attention_mask"]
        self.labels, self.classes, self.lengths = batch["labels"], batch["y"], batch["lengths"]
        self.width = self.ids.shape[1]
        self.keep = self.mask.bool()
        self.states = model.linear(model.embed(self.ids)).tanh()
        self.steps = torch.arange(self.width)
        self.rows = torch.arange(len(self.ids))

    def pool(self, states):
        return (states * self.mask[..., None]).sum(1) / self.mask.sum(1, keepdim=True)

    def classify(self, features):
        return F.cross_entropy(self.net.head(features), self.classes)

    def pooled(self, states):
        return self.classify(self.pool(states))

    def tag(self, states, labels=None, **options):
        labels = self.labels if labels is None else labels
        return F.cross_entropy(self.net.head(states).flatten(0, 1), labels.flatten(), **options)

    def each(self):
        return F.cross_entropy(self.net.head(self.states).mT, self.ids, reduction="none")

    def attend(self, hide):
        return hide(self.states @ self.states.mT / 8**0.5).softmax(-1) @ self.states


def assigned_labels(v):
    labels = v.ids.clone()
    labels[v.mask == 0] = -100
    return v.tag(v.states, labels)


def prompted(v):
    states = torch.cat([v.net.prompt.expand(len(v.ids), -1, -1), v.states], 1)
    keep = F.pad(v.mask, (3, 0), value=1).bool()[:, None]
    return v.classify(F.scaled_dot_product_attention(states, states, states, keep)[:, 0])


def last_column_overwritten(v):
    labels = v.labels.clone()
    labels[:, -1] = 3
    return v.tag(v.states, labels)


def zero_coefficient(v):
    return (v.each() * v.mask + 0.0 * v.states.pow(2).sum(-1)).sum() / v.mask.sum()


def future(v):
    return torch.ones(v.width, v.width, dtype=torch.bool).triu(1)


PROVED = {
    "mean pooling": lambda v: v.pooled(v.states),
    "pooling by lengths": lambda v: v.classify(
        (v.states * (v.steps < v.lengths[:, None])[..., None]).sum(1) / v.lengths[:, None]
    ),
    "pooling by the padding token": lambda v: v.classify(
        v.states.masked_fill((v.ids == 0)[..., None], 0).sum(1)
    ),
    "pooling by a product": lambda v: v.classify(
        torch.einsum("btf,bt->bf", v.states, v.mask.to(v.states))
    ),
    "max pooling": lambda v: v.classify(v.states.masked_fill(~v.keep[..., None], -1e9).amax(1)),
    "attention pooling": lambda v: v.classify(
        (v.states.masked_fill(~v.keep[..., None], -torch.inf).softmax(1) * v.states).sum(1)
    ),
    "first token": lambda v: v.classify(v.states[:, 0]),
    "last token": lambda v: v.classify(v.states[v.rows, v.mask.sum(1) - 1]),
    "last token by gather": lambda v: v.classify(
        v.states.gather(1, (v.lengths - 1)[:, None, None].expand(-1, 1, 8))[:, 0]
    ),
    "ignored labels": lambda v: v.tag(v.states),
    "smoothed labels": lambda v: v.tag(v.states, label_smoothing=0.1),
    "padding token ignored": lambda v: v.tag(v.states, v.ids, ignore_index=0),
    "assigned labels": assigned_labels,
    "shifted labels": lambda v: v.tag(v.states[:, :-1], v.labels[:, 1:]),
    "masked token loss": lambda v: (v.each() * v.mask).sum() / v.mask.sum(),
    "selected tokens": lambda v: F.cross_entropy(v.net.head(v.states[v.keep]), v.ids[v.keep]),
    "log-probabilities": lambda v: (
        (v.net.head(v.states[:, :-1]).log_softmax(-1).gather(2, v.ids[:, 1:, None])[..., 0])
        .mul(v.mask[:, 1:])
        .sum(1)
        .sigmoid()
        .mean()
    ),
    "accuracy beside the loss": lambda v: (
        v.tag(v.states),
        ((v.net.head(v.states).argmax(-1) == v.ids) & v.keep).sum() / v.keep.sum(),
    ),
    "learned positions": lambda v: v.tag(v.states + v.net.places[: v.width]),
    "running sum": lambda v: v.tag(v.states.cumsum(1)),
    "causal attention": lambda v: v.tag(v.attend(lambda s: s.masked_fill(future(v), -1e9))),
    "additive mask": lambda v: v.tag(v.attend(lambda s: s - (1.0 - v.mask[:, None]) * 1e4)),
    "torch's encoder": lambda v: v.pooled(v.net.encoder(v.states, src_key_padding_mask=~v.keep)),
    "torch's causal encoder": lambda v: v.tag(v.net.encoder(v.states, future(v), is_causal=True)),
    "prompt": prompted,
}

# Each of these does change with the width.
REFUSED = {
    "mean over the padding": lambda v: v.classify(v.states.mean(1)),
    "mean of masked losses": lambda v: (v.each() * v.mask).mean(),
    "sum over the padding": lambda v: v.classify(v.states.sum(1) / v.mask.sum(1, True)),
    "divided by the width": lambda v: (v.each() * v.mask).sum() / v.width,
    "padding counted": lambda v: v.tag(v.states) * (1 + (v.mask == 0).sum()),
    "labels not ignored": lambda v: v.tag(v.states, v.ids),
    "convolution": lambda v: v.pooled(v.states + 0.05 * v.net.convolution(v.states.mT).mT),
    "unmasked attention": lambda v: v.tag(v.attend(lambda scores: scores)),
    "weakly masked attention": lambda v: v.tag(v.attend(lambda s: s - (1 - v.mask[:, None]) * 5)),
    "masked by a product": lambda v: v.tag(v.attend(lambda s: s * v.mask[:, None])),
    "attention to the future": lambda v: v.tag(
        v.attend(lambda s: s.masked_fill(future(v).T, -1e9))
    ),
    "a query that sees nothing": lambda v: v.tag(
        v.attend(lambda s: s.masked_fill(~future(v).T, -1e30))
    ),
    "max over zeros": lambda v: v.classify((v.states * v.mask[..., None]).amax(1)),
    "soft maximum of the mask": lambda v: v.tag(v.states) * v.mask.double().logsumexp(1).sum(),
    "last column": lambda v: v.classify(v.states[:, -1]),
    "last column overwritten": last_column_overwritten,
    "positions from the end": lambda v: v.tag(v.states + v.net.places[-v.width :]),
    "positions as fractions": lambda v: v.tag(v.states * torch.linspace(1, 2, v.width)[:, None]),
    "largest position": lambda v: v.tag(v.states * v.steps.max()),
    "flipped": lambda v: v.tag(v.states.flip(1)),
    "rolled": lambda v: v.tag(v.states.roll(1, 1)),
    "mask not shifted": lambda v: (v.each()[:, 1:] * v.mask[:, :-1]).sum(),
    "next state": lambda v: v.tag(F.pad(v.states[:, 1:], (0, 0, 0, 1))),
    "first half": lambda v: (v.each() * v.mask)[:, : v.width // 2].sum(),
    "wide batches weigh more": lambda v: v.tag(v.states) * (2 if v.width > 12 else 1),
    "a metric over the padding": lambda v: (v.tag(v.states), v.states.norm()),
    "looked up by frequency": lambda v: v.tag(
        F.embedding(v.ids * 0, v.net.places, scale_grad_by_freq=True)
    ),
}

# These do not change with the width yet, or their outputs cannot be compared.
REFUSED_FOR_LATER = {
    "zero coefficient": zero_coefficient,
    "zero tensor": lambda v: v.tag(v.states) + torch.tensor(0.0) * v.states.sum(),
    "zero weight for the padding": lambda v: (v.each() * (v.mask + 0.0 * (1 - v.mask))).sum(),
    "zero added to the mask": lambda v: (v.each() * (v.mask + 0.0)).sum(),
    "zero parameter": lambda v: v.tag(v.states) + (v.states * v.net.places[0]).sum(),
    "another sample's mask": lambda v: (v.each() * v.mask[:1]).sum(),
    "batch statistics": lambda v: (v.tag(v.states), v.net.norm(v.states.mT))[0],
    "logits returned": lambda v: (v.tag(v.states), v.states),
    "uninitialised": lambda v: (v.each() * torch.empty(v.mask.shape)).sum(),
}


def hand_written(loss):
    model = Parts()
    data = tokens() | {"y": torch.tensor([0, 1, 2, 0, 1, 20]), "lengths": torch.tensor(LENGTHS)}
    return model, lambda batch: loss(Values(model, batch)), data


@pytest.mark.parametrize("name", PROVED)
def test_a_loss_that_ignores_the_padding_is_proved(name):
    model, function, data = hand_written(PROVED[name])
    assert obstacle(model, function, data) == ""
    randomise(model)
    assert trimming_error(model, function, data) < 1e-9


@pytest.mark.parametrize("name", REFUSED)
def test_a_loss_that_sees_the_padding_is_refused(name):
    model, function, data = hand_written(REFUSED[name])
    assert obstacle(model, function, data)
    randomise(model)
    assert trimming_error(model, function, data) > 1e-6


@pytest.mark.parametrize("name", REFUSED_FOR_LATER)
def test_nothing_is_proved_from_what_happens_to_hold(name):
    assert obstacle(*hand_written(REFUSED_FOR_LATER[name]))


def test_a_refusal_names_the_operator():
    assert "mean" in obstacle(*hand_written(REFUSED["mean over the padding"]))


def test_an_empty_sample_is_another_kind_of_batch_and_may_attend_to_the_padding():
    def loss(v):
        v.states = v.states + v.net.places[: v.width]
        return v.classify(v.attend(lambda s: s.masked_fill(~v.keep[:, None], -1e30))[:, 0])

    model, function, data = hand_written(loss)
    emptied = data | tokens([9, 0, 2, 5, 14, 3])
    assert find_axes(Batch(data))[0].kind != find_axes(Batch(emptied))[0].kind
    assert obstacle(model, function, data) == ""
    assert obstacle(model, function, emptied)
    randomise(model)
    assert trimming_error(model, function, emptied) > 1e-6


def test_the_kind_of_an_axis_follows_its_fills_and_masks_but_not_its_lengths():
    def kind(data):
        return find_axes(Batch(data))[0].kind

    usual = kind(tokens())
    assert kind(tokens([4, 20, 7], width=24)) == usual
    other_fill, with_hole = tokens(), tokens()
    other_fill["labels"].clamp_(min=0)
    with_hole["attention_mask"][0, 3] = 0
    assert len({usual, kind(other_fill), kind(with_hole)}) == 3


# Random programs

STEPS = [
    lambda v, x: v.net.linear(x).tanh(),
    lambda v, x: x * v.mask[..., None],
    lambda v, x: x.masked_fill(~v.keep[..., None], 0),
    lambda v, x: x + v.states,
    lambda v, x: x.cumsum(1),
    lambda v, x: x + v.net.places[1 : v.width + 1],
    lambda v, x: x * (v.steps < 3)[:, None],
    lambda v, x: x * (v.steps <= v.lengths[:, None])[..., None],
    lambda v, x: x * (v.steps < v.lengths[:, None] - 1)[..., None],
    lambda v, x: F.pad(x, (0, 0, 0, 1))[:, 1:],
    lambda v, x: F.pad(x, (0, 0, 2, 0))[:, :-2],
    lambda v, x: F.pad(x[:, :-1], (0, 0, 0, 1)),
    lambda v, x: F.pad(x[:, 1:], (0, 0, 1, 0), value=1),
    lambda v, x: torch.cat([x[:, :1], x[:, :-1]], 1),
    lambda v, x: torch.cat([x[..., 4:], v.states[..., :4]], 2),
    lambda v, x: x + x.sum(1, keepdim=True),
    lambda v, x: x + x.sum(0),
    lambda v, x: x + x[:, 1:2],
    lambda v, x: x + x.amax(1, keepdim=True),
    lambda v, x: x + x[v.rows, v.lengths - 1][:, None],
    lambda v, x: x.transpose(0, 1).reshape(-1, 8).sin().view(v.width, -1, 8).transpose(0, 1),
    lambda v, x: x.mT.reshape(x.shape),
    lambda v, x: x.transpose(0, 1).reshape(x.shape),
    lambda v, x: (x @ x.mT).tril() @ x / 9,
    lambda v, x: (x @ x.mT).tril(1) @ x / 9,
    lambda v, x: (x @ x.mT).masked_fill(future(v), -1e30).softmax(2) @ x,
    lambda v, x: (x @ x.mT).masked_fill(future(v), -1e30).softmax(1) @ x,
    lambda v, x: F.scaled_dot_product_attention(x, x, x, v.keep[:, None]),
    lambda v, x: x.clone().index_fill_(2, torch.tensor([1]), 2),
    lambda v, x: overwrite(x, (slice(None), slice(1, None)), v.states[:, :-1]),
    lambda v, x: overwrite(x, (slice(None), slice(-1)), v.states[:, 1:]),
    lambda v, x: overwrite(x, (slice(None), 1), 1),
    lambda v, x: overwrite(x, (..., slice(4)), x[..., 4:]),
]
ENDINGS = [
    lambda v, x: v.pooled(x),
    lambda v, x: v.tag(x),
    lambda v, x: v.tag(x[:, :-1], v.labels[:, 1:]),
    lambda v, x: v.classify(x[:, 0]),
    lambda v, x: v.classify(x.sum(1)),
    lambda v, x: x.square().sum(),
]


def overwrite(tensor, index, values):
    tensor = tensor.clone()
    tensor[index] = values
    return tensor


def run_program(steps, ending, v):
    states = v.states
    for step in steps:
        states = step(v, states)
    return ending(v, states)


def test_a_random_program_that_is_proved_does_not_change_with_the_width():
    programs, proved = 120, 0
    for seed in range(programs):
        chance = random.Random(seed)
        steps = chance.choices(STEPS, k=chance.randint(1, 4))
        model, function, data = hand_written(partial(run_program, steps, chance.choice(ENDINGS)))
        if not obstacle(model, function, data):
            proved += 1
            randomise(model)
            assert trimming_error(model, function, data) < 1e-9, seed
    assert programs / 5 < proved < programs * 4 / 5


# Stock models

SMALL = {
    "vocab_size": 30,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
DECODER = SMALL | {"num_key_value_heads": 1, "head_dim": 8}
CONFIGS = {
    "Llama": DECODER,
    "Qwen2": DECODER,
    "Qwen3": DECODER,
    "Gemma": DECODER,
    "Gemma2": DECODER | {"sliding_window": 4},
    "Mistral": DECODER,
    "Phi": DECODER,
    "GPTNeoX": SMALL,
    "GPT2": SMALL,
    "OPT": SMALL | {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "Bert": SMALL,
    "Roberta": SMALL,
    "DistilBert": SMALL | {"hidden_dim": 16},
    "T5": SMALL | {"d_kv": 8, "d_ff": 16, "num_layers": 2, "decoder_start_token_id": 0},
    "Bart": {"vocab_size": 30, "d_model": 16, "pad_token_id": 0}
    | {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim")},
}
DECODERS = "Llama", "Qwen2", "Qwen3", "Gemma", "Mistral", "Phi", "GPTNeoX", "OPT"
STOCK = [
    *((family, "ForCausalLM") for family in DECODERS),
    ("GPT2", "LMHeadModel"),
    ("GPT2", "ForSequenceClassification"),
    ("Llama", "ForSequenceClassification"),
    ("Bert", "ForMaskedLM"),
    ("Bert", "ForSequenceClassification"),
    ("Bert", "ForTokenClassification"),
    ("Roberta", "ForMaskedLM"),
    ("Roberta", "ForSequenceClassification"),
    ("DistilBert", "ForSequenceClassification"),
    ("T5", "ForConditionalGeneration"),
    ("Bart", "ForConditionalGeneration"),
]
# transformers computes some steps in float32, whatever the model's type.
STOCK_TOLERANCE = 1e-5


def stock(family, head, attention="sdpa", **options):
    transformers = pytest.importorskip("transformers")
    options = CONFIGS[family] | {"attn_implementation": attention, "num_labels": 30} | options
    model = getattr(transformers, family + head)(
        getattr(transformers, f"{family}Config")(**options)
    )
    data = tokens()
    if head == "ForSequenceClassification":
        data["labels"] = torch.tensor([0, 1, 2, 0, 1, 20])
    elif head == "ForConditionalGeneration":
        data["labels"] = tokens([3, 10, 1, 2, 4, 7], width=10)["labels"]
    return model.train(), lambda batch: model(**batch).loss, data


def assert_proved(model, function, data):
    assert obstacle(model, function, data) == ""
    randomise(model)
    assert trimming_error(model, function, data) < STOCK_TOLERANCE


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("family", "head"), STOCK)
def test_a_stock_model_is_proved(family, head, attention):
    assert_proved(*stock(family, head, attention))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("family", "head"), [("Mistral", "ForCausalLM"), ("GPT2", "LMHeadModel")])
def test_a_causal_model_needs_no_mask(family, head, attention):
    model, function, data = stock(family, head, attention, use_cache=False)
    del data["attention_mask"]
    assert_proved(model, function, data)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing_autocast_and_a_count_of_items_is_proved(reentrant):
    peft = pytest.importorskip("peft")
    model, _, data = stock("Llama", "ForCausalLM")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")
    )

    def function(batch):
        with torch.autocast("cpu", torch.bfloat16):
            return model(**batch).loss

    assert_proved(model, function, data | {"num_items_in_batch": torch.tensor(28)})


def test_sliding_windows_and_capped_scores_are_proved():
    assert_proved(*stock("Gemma2", "ForCausalLM", "eager"))


def test_an_encoder_without_its_mask_is_refused():
    model, function, data = stock("Bert", "ForMaskedLM")
    del data["attention_mask"]
    assert obstacle(model, function, data)


def test_labels_that_count_the_padding_are_refused():
    model, function, data = stock("Llama", "ForCausalLM")
    assert obstacle(model, function, data | {"labels": data["input_ids"].clone()})


def test_dynamic_rope_is_refused_on_a_batch_that_stretches_it():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert obstacle(*stock("Llama", "ForCausalLM", rope_parameters=rope, max_position_embeddings=8))
