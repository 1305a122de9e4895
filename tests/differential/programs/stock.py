"""Tiny Hugging Face models with their own losses. Most compute a part in float32."""

from unittest import mock

import torch

from differential.parts import CLASSES, SAMPLES, STEPS, VOCABULARY, right_mask
from differential.program import FLOAT32, Job, program

splits = program(splits=True, tolerance=FLOAT32)
trims = program(trims=True, tolerance=FLOAT32)
matches = program(tolerance=FLOAT32)

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
}
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {**_SIZES, **_TEXT, "num_key_value_heads": 1}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_BERT = {**_SIZES, **_TEXT, **_NO_DROPOUT, "max_position_embeddings": 72}
_GPT2 = {**_TEXT, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 64}
_GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def _model(name, **config):
    import transformers

    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config)).train()


def _text(labels, is_padded=False, lengths=None):
    batches = []
    for length in lengths or [64 if is_padded else 24] * STEPS:
        mask = right_mask(length=length) if is_padded else torch.ones(SAMPLES, length).long()
        ids = torch.randint(3, VOCABULARY, mask.shape) * mask
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": labels(ids, mask)})
    return batches


def _next(ids, mask):
    return ids.masked_fill(mask == 0, -100)


def _some(ids, mask):
    return ids.masked_fill((mask == 0) | (torch.rand(mask.shape) < 0.6), -100)


def _classes(ids, _):
    return torch.randint(CLASSES, (len(ids),))


def _job(model, batches):
    return Job(model, lambda batch: model(**batch).loss, batches, is_stock=True)


def _with_lora(model):
    # peft imports bitsandbytes, which would ask the Hub for a kernel.
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        import peft

        config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
        return peft.get_peft_model(model, config)


@splits
def llama():
    return _job(_model("LlamaForCausalLM", **_LLAMA), _text(_some))


@splits
def gpt2():
    return _job(_model("GPT2LMHeadModel", **_GPT2), _text(_next))


@splits
def bert_masked_lm():
    return _job(_model("BertForMaskedLM", **_BERT), _text(_some))


@splits
def bert_classifier():
    model = _model("BertForSequenceClassification", **_BERT, num_labels=CLASSES)
    return _job(model, _text(_classes))


@splits
def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 128, "num_layers": 1, "num_heads": 2}
    config = {**_TEXT, **sizes, "dropout_rate": 0.0, "decoder_start_token_id": 0}
    batches = _text(lambda ids, mask: _some(ids, mask)[:, :10].contiguous())
    return _job(_model("T5ForConditionalGeneration", **config), batches)


@splits
def llama_with_lora():
    return _job(_with_lora(_model("LlamaForCausalLM", **_LLAMA)), _text(_next))


@splits
def vision_transformer():
    config = {**_SIZES, **_NO_DROPOUT, "image_size": 16, "patch_size": 4, "num_labels": CLASSES}
    pictures = torch.randn(STEPS, SAMPLES, 3, 16, 16)
    batches = [{"pixel_values": x.clone(), "labels": _classes(x, None)} for x in pictures]
    return _job(_model("ViTForImageClassification", **config), batches)


@trims
def padded_llama():
    return _job(_model("LlamaForCausalLM", **_LLAMA), _text(_next, is_padded=True))


@trims
def padded_gpt2():
    return _job(_model("GPT2LMHeadModel", **_GPT2), _text(_next, is_padded=True))


@trims
def padded_bert_masked_lm():
    return _job(_model("BertForMaskedLM", **_BERT), _text(_some, is_padded=True))


@trims
def padded_roberta_classifier():
    model = _model("RobertaForSequenceClassification", **_BERT, num_labels=CLASSES)
    return _job(model, _text(_classes, is_padded=True))


@trims
def padded_qwen2_classifier():
    model = _model("Qwen2ForSequenceClassification", **_LLAMA, num_labels=CLASSES)
    return _job(model, _text(_classes, is_padded=True))


@matches
def llama_with_dynamic_rope():
    """Its frequencies follow the longest batch so far, until a short one resets them."""
    rope = {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 100.0}
    model = _model("LlamaForCausalLM", **_LLAMA, max_position_embeddings=40, rope_parameters=rope)
    return _job(model, _text(_next, is_padded=True, lengths=[40, 64, 48, 24]))


@matches
def big_bird():
    """A short input would make it swap its attention for good."""
    model = _model("BigBirdForMaskedLM", **_BERT, block_size=2, num_random_blocks=1)
    return _job(model, _text(_next, is_padded=True, lengths=[48] * STEPS))


@matches
def mixtral_with_load_balancing():
    experts = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = _model("MixtralForCausalLM", **_LLAMA, **experts, experts_implementation="eager")
    return _job(model, _text(_next, is_padded=True, lengths=[48] * STEPS))


@matches
def fnet_mixes_in_the_padding():
    model = _model("FNetForMaskedLM", **_BERT)
    batches = _text(_next, is_padded=True, lengths=[48] * STEPS)
    return _job(model, [{key: batch[key] for key in ("input_ids", "labels")} for batch in batches])


@matches
def bert_without_its_mask():
    batches = _text(_next, is_padded=True, lengths=[48] * STEPS)
    batches = [{key: batch[key] for key in ("input_ids", "labels")} for batch in batches]
    return _job(_model("BertForMaskedLM", **_BERT), batches)


@matches
def llama_with_its_own_checkpointing():
    model = _model("LlamaForCausalLM", **_LLAMA, use_cache=False)
    model.gradient_checkpointing_enable()
    return _job(model, _text(_next, is_padded=True, lengths=[48] * STEPS))
