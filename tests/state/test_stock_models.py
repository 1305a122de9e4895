"""Stock models have no irreversible effect, and a digest that lasts from step to step."""

import pytest
import torch

from state.snapshots import new_tracker, watched
from support import savings_models as models

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}


def llama(**settings):
    return models.language("LlamaForCausalLM", **SIZES, num_attention_heads=2, **settings)


def lora(folder):
    peft = pytest.importorskip("peft")
    model, batch, _ = llama()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    return lambda: model(**batch).loss


def trainer(folder):
    import transformers

    model, batch, _ = models.language("BertForMaskedLM", **SIZES, num_attention_heads=2)
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
    stock = transformers.Trainer(model, arguments)

    def loss():
        return stock.compute_loss(model, dict(batch))

    loss.between_steps = lambda: vars(stock.state).update(global_step=stock.state.global_step + 1)
    return loss


def resnet(folder):
    model, batch, _ = models.resnet()
    return lambda: model(batch["x"][:2, :, :8, :8]).sum()


def vision_transformer(folder):
    model = pytest.importorskip("timm").create_model("vit_tiny_patch16_224", img_size=16, depth=1)
    return lambda: model(torch.ones(1, 3, 16, 16)).sum()


@pytest.mark.parametrize("make", [lora, trainer, resnet, vision_transformer])
def test_a_stock_model_needs_no_guard(make, tmp_path):
    loss, tracker, digests = make(tmp_path), new_tracker(), set()
    between_steps = vars(loss).pop("between_steps", lambda: None)
    for _ in range(3):
        snapshot = watched(lambda: loss().backward(), tracker)
        assert (snapshot.may_be_irreversible, snapshot.generators_moved()) == ("", "")
        assert all(change.place.startswith("BatchNorm") for change in snapshot.changes())
        digests.add(snapshot.digest)
        between_steps()
    assert len(digests) == 1


def test_dynamic_rope_goes_back_whole():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, batch, _ = llama(max_position_embeddings=32, rope_parameters=rope)
    rotary, snapshot = model.model.rotary_emb, new_tracker().snapshot([model])
    before = rotary.inv_freq
    model(**batch)
    assert rotary.inv_freq is not before
    snapshot.restore()
    assert rotary.inv_freq is before and rotary.max_seq_len_cached == 32
