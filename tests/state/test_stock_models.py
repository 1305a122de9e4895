"""Stock models have no irreversible effect, and a digest that lasts from step to step."""

import pytest
import torch
from torch.nn import functional as F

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
        snapshot = watched(loss, tracker, runs_backward=True)
        assert (snapshot.may_be_irreversible, snapshot.generators_moved()) == ("", "")
        assert all(change.place.startswith("BatchNorm") for change in snapshot.changes())
        digests.add(snapshot.digest)
        between_steps()
    assert len(digests) == 1


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_step_that_logs_needs_no_guard(tmp_path):
    lightning = pytest.importorskip("lightning")
    torchmetrics = pytest.importorskip("torchmetrics")
    tracker, reasons = new_tracker(), []

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"smoothing": 0.1})
            self.net, self.accuracy = (
                torch.nn.Linear(4, 3),
                torchmetrics.Accuracy("multiclass", num_classes=3),
            )

        def training_step(self, batch, index):
            logits = self.net(batch[0])
            loss = F.cross_entropy(logits, batch[1], label_smoothing=self.hparams.smoothing)
            self.log("loss", loss, prog_bar=True, on_epoch=True)
            self.log_dict({"accuracy": self.accuracy(logits, batch[1]), "step": self.global_step})
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Asks(lightning.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            reasons.append(tracker.snapshot([module, module.training_step]).may_be_irreversible)

    trainer = lightning.Trainer(
        default_root_dir=tmp_path, accelerator="cpu", max_epochs=1, callbacks=Asks()
    )
    batches = [(torch.randn(2, 4), torch.tensor([0, 2]))] * 2
    trainer.fit(Classifier(), torch.utils.data.DataLoader(batches, batch_size=None))
    assert reasons == ["", ""]


def test_dynamic_rope_goes_back_whole():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, batch, _ = llama(max_position_embeddings=32, rope_parameters=rope)
    rotary, snapshot = model.model.rotary_emb, new_tracker().snapshot([model])
    before = rotary.inv_freq
    model(**batch)
    assert rotary.inv_freq is not before
    snapshot.restore()
    assert rotary.inv_freq is before and rotary.max_seq_len_cached == 32
