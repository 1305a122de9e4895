"""A program under Trainer, Lightning and Accelerate. Plain runs get no `memory`."""

import logging
from contextlib import ExitStack

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import vramgov.accelerate
from differential.loops import loss_and_extras
from differential.recording import Split
from vramgov import hf
from vramgov.lightning import GovernorCallback

_TIMES = "runtime", "per_second"


def _loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def _note_logs(recorder, logs, accumulation):
    """The governor's own figures tell how it split. The rest are compared."""
    if "vramgov/pieces" in logs:
        sizes = logs["vramgov/pieces"], logs["vramgov/micro_batch"], bool(logs["vramgov/savings"])
        recorder.run.splits.append(Split(len(recorder.run.splits) * accumulation, *sizes))
    logs = {
        key: value
        for key, value in logs.items()
        if not key.startswith("vramgov/") and not key.endswith(_TIMES)
    }
    if logs:
        # The frameworks keep their sums in float32.
        frozen = {key: torch.as_tensor(value, dtype=torch.float32) for key, value in logs.items()}
        recorder.logged(frozen)


def _scalars(extras, kinds):
    return {
        key: value
        for key, value in (extras or {}).items()
        if isinstance(value, kinds) and getattr(value, "ndim", 0) == 0
    }


class _StockTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        return _loader(self.train_dataset)


class _OwnLossTrainer(_StockTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, extras = loss_and_extras(self.loss_function(inputs.get("whole", inputs)))
        if numbers := _scalars(extras, (int, float)):
            self.log(numbers)
        return loss


def _reset_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def trainer(recorder, memory=None, accumulation=1):
    job = recorder.job

    class Recorded(_StockTrainer if job.is_stock else _OwnLossTrainer):
        def training_step(self, *args, **kwargs):
            if memory and (budget := memory.new_budget(recorder.step)):
                hf.governor_of(self).budget = budget
            recorder.begin()
            loss = super().training_step(*args, **kwargs)
            recorder.computed(loss=loss)
            return loss

    class Listener(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            recorder.end()

        on_step_end = on_substep_end

        def on_log(self, *_, logs, **__):
            _note_logs(recorder, logs, accumulation)

    arguments = transformers.TrainingArguments(
        "trainer",
        num_train_epochs=1,
        gradient_accumulation_steps=accumulation,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    batches = [batch if type(batch) is dict else {"whole": batch} for batch in job.batches]
    optimizers = job.optimizer(job.model.parameters()), None
    try:
        runner = Recorded(
            job.model,
            arguments,
            train_dataset=batches,
            optimizers=optimizers,
            callbacks=[Listener()],
        )
        runner.loss_function = job.loss
        runner.remove_callback(transformers.PrinterCallback)
        (hf.govern(runner, **memory.options) if memory else runner).train()
    finally:
        _reset_accelerate()


class _Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.net, self.loss_function, self.make_optimizer = job.model, job.loss, job.optimizer

    def configure_optimizers(self):
        return self.make_optimizer(self.net.parameters())

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch  # so that a change in place reaches the program's own batch

    def training_step(self, batch):
        loss, extras = loss_and_extras(self.loss_function(batch))
        if loss is None:
            return None
        self.log("loss", loss, on_epoch=True)
        self.log_dict(_scalars(extras, (int, float, torch.Tensor)))
        return {"loss": loss, "extras": extras} if extras else loss

    def validation_step(self, batch):
        loss, extras = loss_and_extras(self.loss_function(batch))
        if loss is not None:
            values = {"loss": loss, **_scalars(extras, (int, float, torch.Tensor))}
            self.log_dict({f"val_{key}": value for key, value in values.items()})


def fit(recorder, memory=None, accumulation=1, validates=True):
    governed = memory and GovernorCallback(**memory.options)

    class Listener(lightning.Callback):
        def on_train_batch_start(self, *_):
            if memory and (budget := memory.new_budget(recorder.step)):
                governed.governor.budget = budget
            recorder.begin()

        def on_after_backward(self, *_):
            recorder.computed()

        def on_train_batch_end(self, _trainer, _module, outputs, *_):
            recorder.end(outputs=outputs)

    class Logger(lightning.pytorch.loggers.Logger):
        name = version = "differential"

        def log_hyperparams(self, *_):
            pass

        def log_metrics(self, metrics, step):
            _note_logs(recorder, metrics, accumulation)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    job = recorder.job
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=accumulation,
        num_sanity_val_steps=0,
        limit_val_batches=2 * validates,
        log_every_n_steps=1,
        logger=Logger(),
        callbacks=[Listener(), governed] if governed else [Listener()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(_Module(job), _loader(job.batches), _loader(job.batches))


def accelerated(recorder, memory=None, accumulation=1):
    class Accelerator(accelerate.Accelerator):
        def log(self, values, *_, **__):
            _note_logs(recorder, values, accumulation)

    job, governor = recorder.job, None
    with ExitStack() as stack:
        _reset_accelerate()
        stack.callback(_reset_accelerate)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
        model, optimizer = accelerator.prepare(job.model, job.optimizer(job.model.parameters()))
        if memory:
            governor = vramgov.accelerate.Governor(accelerator, model, optimizer, **memory.options)
            stack.enter_context(governor)
        for index, batch in enumerate(job.batches):
            if memory and (budget := memory.new_budget(index)):
                governor.budget = budget
            recorder.begin()
            with accelerator.accumulate(model):
                output = governor.loss(batch, job.loss) if governor else job.loss(batch)
                loss, extras = loss_and_extras(output)
                accelerator.backward(loss)
                recorder.computed(loss=loss, extras=extras or None)
                del output, loss, extras
                optimizer.step()
                optimizer.zero_grad()
            if governor and accelerator.sync_gradients:
                governor.log({})
            recorder.end()
