"""One training job in each framework: plain, governed, or with its own batch size finder."""

import logging
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import accelerate
import lightning
import torch
import transformers
from common import Batch, own_loss
from torch import nn
from torch.utils.data import DataLoader

import vramgov.accelerate
import vramgov.hf
import vramgov.lightning

Way = Literal["plain", "governed", "finder"]
RATE = 1e-4


@dataclass
class Workload:
    build: Callable[[], nn.Module]
    rows: list[Batch]  # for one epoch
    batch_size: int
    device: str
    after_step: Callable[[int], None]  # gets the step's samples


def rows_of(batch: Batch) -> list[Batch]:
    return [
        {key: column[row] for key, column in batch.items()} for row in range(len(batch["labels"]))
    ]


def with_trainer(job: Workload, way: Way) -> nn.Module:
    class Watch(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            job.after_step(state.train_batch_size)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=job.batch_size,
            learning_rate=RATE,
            auto_find_batch_size=way == "finder",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=job.device == "cpu",
        )
        model = job.build()
        trainer = transformers.Trainer(model, arguments, None, job.rows, callbacks=[Watch()])
        trainer.remove_callback(transformers.PrinterCallback)
        (vramgov.hf.govern(trainer) if way == "governed" else trainer).train()
    return model


class _Module(lightning.LightningModule):
    def __init__(self, job: Workload) -> None:
        super().__init__()
        self.net, self.batch_size, self._rows = job.build(), job.batch_size, lambda: job.rows

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss = own_loss(self.net, batch)
        self.log("loss", loss)
        return loss

    def train_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(self._rows(), self.batch_size)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), RATE)


def with_lightning(job: Workload, way: Way) -> nn.Module:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module = _Module(job)
    callbacks: list[Any] = [  # the finder's trials run without them
        lightning.pytorch.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_: job.after_step(module.batch_size)
        )
    ]
    if way == "governed":
        callbacks.append(vramgov.lightning.GovernorCallback())
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = lightning.Trainer(
            accelerator=job.device,
            devices=1,
            max_epochs=1,
            logger=False,
            callbacks=callbacks,
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        if way == "finder":
            lightning.pytorch.tuner.Tuner(trainer).scale_batch_size(
                module, init_val=job.batch_size, max_trials=1, max_val=job.batch_size
            )
        trainer.fit(module)
    return module.net


def with_accelerate(job: Workload, way: Way) -> nn.Module:
    accelerator = accelerate.Accelerator(cpu=job.device == "cpu")

    def train(batch_size: int) -> nn.Module:
        accelerator.free_memory()
        model = job.build()
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.AdamW(model.parameters(), RATE), DataLoader(job.rows, batch_size)
        )
        governor = way == "governed" and vramgov.accelerate.Governor(accelerator, model, optimizer)
        for batch in loader:
            with accelerator.accumulate(model):
                if governor:
                    loss = governor.loss(batch, lambda piece: own_loss(model, piece))
                else:
                    loss = own_loss(model, batch)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            job.after_step(batch_size)
        if governor:
            governor.close()
        return model

    if way == "finder":
        return accelerate.find_executable_batch_size(train, job.batch_size)()
    return train(job.batch_size)


LOOPS = {"Trainer": with_trainer, "Lightning": with_lightning, "Accelerate": with_accelerate}
