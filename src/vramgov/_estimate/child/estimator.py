"""Answers a request about a model: one run for the job that is asked, and more for the searches."""

import gc
from collections.abc import Iterator
from typing import Any

import torch

from ... import _core, _torch, dryrun
from ..._core import Error, InvalidInput, JobOptions
from ..request import EstimateRequest, settings_of
from ..result import largest_fields, remedy_fields
from ..values import Doubt
from . import answers, batches, doubts, examples, generation, ranks, setup, sources, tasks
from .failures import message_for
from .loop import TrainingLoop
from .recorder import AllocationRecorder

_EXACT_UP_TO = 1000
_BATCH_NORMS_REFUSAL = "Expected more than 1 value per channel"


class ModelEstimator:
    def __init__(
        self, recorder: AllocationRecorder, request: EstimateRequest, config: dict[str, Any]
    ) -> None:
        self._recorder = recorder
        self._request = request
        self._gpu = request.card()
        self._host = setup.HostModelCache(sources.builder(request, config), request.lora_targets)
        self._fields: dict[str, Any] = {}
        self._stage = "while it was built"
        # The core works out the next ones, where the first allows. DDP's second makes new buckets.
        self._steps = 3 if request.job().parallel else 1
        self._has_unused = False

    def answers(self) -> Iterator[dict[str, Any]]:
        """The fields of an `Estimate`, and again each time that a search has added to them."""
        job = self._request.job()
        try:
            asked = self._run_asked(job)
        except (Error, ImportError):
            raise
        except Exception as error:
            raise InvalidInput(f"the model failed {self._stage}") from error
        fields = self._fields
        yield fields
        if self._gpu is None or not self._request.search:
            return
        try:
            largest = _core.largest_batch(job, asked, self._gpu, _EXACT_UP_TO, self._try_size)
            fields = fields | largest_fields(largest, fields["notes"])
        except Error as error:
            note = f"The largest batch is unknown: {message_for(error)['error']}"
            fields = fields | {"largest_batch": None, "notes": [*fields["notes"], note]}
        yield fields
        if asked.fits is False:
            size = _core.ModelSize(fields["parameters"], fields["trainable_parameters"])
            most = fields["largest_batch"] or 0
            found = _core.remedies(job, asked, self._gpu, size, most, self._try_change)
            yield fields | {"remedies": remedy_fields(found)}

    def _run_asked(self, job: JobOptions) -> _core.Answer:
        try:
            return self._run(job, is_asked=True)
        except RuntimeError as error:
            if not ranks.tells_of_unused(error):
                raise
        self._has_unused = True
        answer = self._run(job, is_asked=True)
        self._fields["notes"].append("DDP needs find_unused_parameters=True for this model.")
        return answer

    def _try_size(self, job: JobOptions) -> _core.Answer | None:
        try:
            return self._run(job, is_asked=False)
        except torch.OutOfMemoryError:
            return None
        except Error:
            raise
        except Exception as error:
            if job.batch_size == 1 and _BATCH_NORMS_REFUSAL in str(error):
                return None
            raise Error(f"the model failed with a batch of {job.batch_size}") from error

    def _try_change(self, job: JobOptions) -> _core.Answer | None:
        is_new = job.expandable_segments != self._request.job().expandable_segments
        if is_new:
            _torch.set_expandable_segments(True)
        try:
            return self._run(job, is_asked=False)
        except Exception:  # such as LoRA without peft
            return None
        finally:
            if is_new:
                _torch.set_expandable_segments(False)

    def _run(self, job: JobOptions, is_asked: bool) -> _core.Answer:
        self._host.take_back(is_unchanged=self._steps == 1)
        if job.parallel:
            _torch.release_last_backward(torch.device("cuda"))  # FSDP2's callbacks hold the model
        gc.collect()
        _torch.free_cublas_workspaces()
        torch.cuda.empty_cache()
        dryrun.leave_room(answers.PLENTY_BYTES)
        torch.manual_seed(0)
        recorder, request = self._recorder, self._request
        doubts.take_refusal()  # an earlier run's
        recorder.start(with_layers=is_asked)
        built = self._host.model_for(job)
        kind = type(built.model).__name__  # which FSDP2 changes
        with recorder.values:
            model = built.model.train(not job.inference)
            called = ranks.spread(model, job, recorder, self._has_unused)
            while built.loose:
                _move(built.loose.pop())
            batch = batch_for(built, request, job)
            self._stage = f"on {batch.describe() or 'its inputs'}{self._hint(built)}"
            loop = TrainingLoop(recorder, called, job, batch)
            if any(map(torch.nn.parameter.is_lazy, model.parameters())):
                loop.infer(new_tokens=0)
            optimizer = setup.optimizer_for(model, job)
            loss = built.loss or batches.loss_for(batch)
            # A model's choices are even in the first step, lopsided in the second, and so on.
            reads = recorder.values.reads
            while recorder.steps < (3 if reads.has_met(Doubt.RANKED) else self._steps):
                began = dryrun.counters().simulated_seconds
                if job.inference:
                    loop.infer(request.new_tokens)
                else:
                    loop.train(optimizer, loss)
                seconds = dryrun.counters().simulated_seconds - began + loop.left_out_seconds
                recorder.end_step()
        answer = answers.assess(
            recorder,
            self._gpu,
            world_size=job.world_size,
            outputs_may_be_kept=not request.new_tokens,
        )
        if answer is None:
            self._steps = 3
            del built, model, called, batch, loop, optimizer
            return self._run(job, is_asked)
        if is_asked:
            self._fields = answers.fields(answer, recorder)
            self._fields["notes"] += dict.fromkeys(built.notes + batch.notes)
            # The others' work is only imitated, by its allocations.
            is_imitated = job.dtype == "int8" or job.optimizer == "8-bit"
            if not (is_imitated or job.parallel or request.new_tokens):
                self._fields["simulated_step_seconds"] = seconds
            if request.new_tokens:
                self._fields["notes"].append(generation.NOTE)
            weights = max(model.parameters(), key=torch.numel, default=torch.empty(0))
            self._fields["settings"] = {
                **settings_of(job),
                "dtype": job.dtype or setup.name_of(weights.dtype),
                "model": kind,
                "inputs": batch.describe(),
                "new_tokens": request.new_tokens,
            }
        return answer

    def _hint(self, built: sources.BuiltModel) -> str:
        if isinstance(built.inputs, list):
            return " (a list is one argument; a tuple is several)"
        if len(self._request.input_shape or ()) > 1:
            return " (--input-shape is one sample's, without the batch)"
        return ""


def batch_for(
    built: sources.BuiltModel, request: EstimateRequest, job: JobOptions
) -> batches.ModelInputs:
    if built.inputs is not None:
        dtype = setup.DTYPES.get(job.dtype)
        return examples.from_example(built.model, built.inputs, job.batch_size, dtype)
    model = built.model
    if hasattr(model, "get_base_model"):  # peft's wrapper passes its arguments on
        model = model.get_base_model()  # type: ignore[operator]
    make = tasks.batch_for if tasks.is_transformers(model) else batches.guess
    return make(model, request, job.batch_size, not job.inference)


def _move(tensor: torch.Tensor) -> None:
    """Moves the tensor in place, since other objects may refer to it."""
    tensor.data = tensor.to("cuda")
