"""Small runs of Trainer and Lightning, which are governed if they are given any option."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from support.training import DEVICE, mlp, padded_tokens
from support.unseen import Unseen
from vramgov import hf


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = nn.functional.cross_entropy(outputs.logits.transpose(1, 2), labels)
        if model.training:
            self.log({"rows": len(labels)})
        return (loss, {"logits": outputs.logits}) if return_outputs else loss


def fit_trainer(folder, kind, width=16, save_steps=100, resume=None, hook=None, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config)
    tokens = padded_tokens(torch.randint(3, width + 1, (64,)).tolist(), width)
    rows = [{key: tensor[row] for key, tensor in tokens.items()} for row in range(64)]
    make, arguments, more = transformers.Trainer, transformers.TrainingArguments, {}
    if kind == "own loss":
        make = OwnLoss
    if kind == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    if kind == "sft":
        trl, tokenizers = pytest.importorskip("trl"), pytest.importorskip("tokenizers")
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"0": 0, "1": 1}, "0"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
        make, arguments, more = trl.SFTTrainer, trl.SFTConfig, {"processing_class": tokenizer}
        rows = pytest.importorskip("datasets").Dataset.from_list(
            [{"input_ids": row["input_ids"][row["input_ids"] > 0].tolist()} for row in rows]
        )
    else:
        more["compute_metrics"] = lambda it: {"logits": float((it.predictions**2).mean())}
    settings = arguments(
        folder,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        max_steps=4,
        optim="sgd",
        learning_rate=0.5,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=save_steps,
        report_to=[],
        disable_tqdm=True,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=DEVICE == "cpu",
    )
    trainer = make(model, settings, train_dataset=rows, eval_dataset=rows, **more)
    trainer.remove_callback(transformers.PrinterCallback)

    trainer.widths, trainer.eval_sizes = widths, eval_sizes = Unseen(), Unseen()

    def note(module, args):
        if type(args[0]) is torch.Tensor:  # and not a trace's stand-in
            widths.append(args[0].shape[1]) if module.training else eval_sizes.append(len(args[0]))

    model.get_input_embeddings().register_forward_pre_hook(note)
    if hook:
        hook.trainer = trainer
        trainer.add_callback(hook)
    if options:
        hf.govern(hf.govern(trainer), **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def fit_module(coupled, has_metrics=False, logs_perplexity=False, trainer_options=None, **options):
    import lightning
    import torchmetrics

    from vramgov.lightning import GovernorCallback

    class Logger(lightning.pytorch.loggers.Logger):
        name = version = "test"

        def log_hyperparams(self, *_):
            pass

        def log_metrics(self, metrics, step):
            logs.append(metrics)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.BatchNorm1d(6) if coupled else nn.Identity(), mlp(6, 9, 5))
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=5)
            self.f1 = torchmetrics.F1Score("multiclass", num_classes=5, average="macro")
            tops = [torchmetrics.Accuracy("multiclass", num_classes=5, top_k=k) for k in (1, 2)]
            self.tops = torchmetrics.MetricCollection(dict(zip("12", tops, strict=True)))
            self.running = torchmetrics.MeanMetric()
            self.outputs, self.guesses = [], []

        def training_step(self, batch, index):
            logits = self.net(batch[0])
            loss = nn.functional.cross_entropy(logits, batch[1], ignore_index=0)
            self.log_dict({"loss": loss, "size": logits.square().mean(), "index": float(index)})
            if has_metrics:
                self.log("accuracy", self.accuracy(logits, batch[1]))
                self.running.update(loss)
                self.log("running", self.running.compute())
            if logs_perplexity:
                self.log("perplexity", loss.exp())
            return {"loss": loss, "logits": logits}

        def on_train_batch_end(self, output, batch, index):
            assert output["logits"].shape == (8, 5)

        def validation_step(self, batch, index):
            logits = self.net(batch[0])
            self.f1.update(logits, batch[1])
            self.log("f1", self.f1)
            self.tops.update(logits, batch[1])
            self.log_dict(self.tops)
            loss = nn.functional.cross_entropy(logits, batch[1], ignore_index=0)
            self.log("val", loss, batch_size=len(logits))
            self.outputs.append({"logits": logits})
            self.guesses.extend(logits.argmax(1).tolist())

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    torch.manual_seed(0)
    module, logs = Module().double().cpu(), []
    rows = [*zip(torch.randn(64, 6).double(), torch.randint(5, (64,)), strict=True)]
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        max_epochs=1,
        gradient_clip_val=0.1,
        log_every_n_steps=1,
        logger=Logger(),
        callbacks=[GovernorCallback(**options)] if options else [],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **trainer_options or {"devices": 1, "accumulate_grad_batches": 2},
    )
    trainer.fit(module, DataLoader(rows, 8), DataLoader(rows, 20))
    return module, logs
