"""The main job: a language model fine-tunes under the Trainer on padded text, in bf16 and in fp16
with a scaler, while its budget moves. It must split, then offload, and match plain PyTorch.

As a script it takes a pretrained model, and prints a line of JSON for each precision.
"""

import argparse
import contextlib
import ctypes
import gc
import json
import math
import random
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import Tensor, nn

from vramgov import _memory, dryrun, hf

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Errors are taken over every 17th element, so that each step's gradients can be kept.
_STRIDE = 17
# Pretrained weights lie on bf16's grid, so autocast rounds the first updates away. The higher the
# rate, the further plain PyTorch is from float64, and the more twice its distance would allow.
_LEARNING_RATE = 1e-6
_LOSS_SCALE = 256.0  # the default's first steps overflow, and float64 would not skip them


@dataclass(frozen=True)
class FineTuning:
    make_model: Callable[[], nn.Module]  # with the same weights at every call
    rows: list[dict[str, Tensor]]
    budgets: Sequence[str]  # for each step "ample", "split" or "offload"; the first is "ample"
    device: str


@dataclass
class TrainingRun:
    """Its arrays are numpy's, which a budget on the CPU does not count."""

    gradients: list[np.ndarray] = field(default_factory=list)
    weights: list[np.ndarray] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list)


def padded_rows(
    tokenize: Callable[[str], list[int]], steps: int, samples: int, width: int
) -> list[dict[str, Tensor]]:
    """Paragraphs of Python's help. Every batch is cut to the same lengths, from a third of `width`
    to all of it, so that only the budget changes how it runs."""
    paragraphs = [" ".join(text.split()) for text in "\n".join(topics.values()).split("\n\n")]
    random.Random(0).shuffle(paragraphs)
    long_enough = (tokens for tokens in map(tokenize, paragraphs) if len(tokens) >= width)
    rows = []
    for length in torch.linspace(width // 3, width, samples).long().tolist() * steps:
        mask = torch.arange(width) < length
        tokens = torch.tensor(next(long_enough)[:width]) * mask
        labels = tokens.masked_fill(~mask, -100)
        rows.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels})
    return rows


def _sample(tensors: Iterable[Tensor]) -> np.ndarray:
    parts = [tensor.detach().flatten()[::_STRIDE].cpu().numpy() for tensor in tensors]
    return np.concatenate(parts, dtype=np.float32)


class _Recorder(transformers.TrainerCallback):
    def __init__(self, run: TrainingRun) -> None:
        self._run = run

    def on_pre_optimizer_step(self, *_: Any, model: nn.Module, **__: Any) -> None:
        self._run.gradients.append(_sample(weight.grad for weight in model.parameters()))


class _MovingBudget(transformers.TrainerCallback):
    def __init__(self, trainer: transformers.Trainer, job: FineTuning) -> None:
        self._trainer, self._job = trainer, job
        self._memory = _memory.attach(torch.device(job.device))
        self._weight_bytes = sum(weight.nbytes for weight in trainer.model.parameters())
        self._other_bytes = self._memory.usage().allocated_bytes - self._weight_bytes
        self.steps: list[dict[str, Any]] = []

    def _budget_bytes(self, name: str) -> int | None:
        if name == "ample":
            return None
        weight_bytes = self._weight_bytes
        held_bytes = self._other_bytes + self._memory.supply().overhead_bytes
        if name == "offload":  # weights, gradients and Adam's state are four times the weights
            return held_bytes + 3 * weight_bytes
        # The first step had no state yet. Autocast's copies do not shrink with the micro-batch.
        first_peak_bytes = self._trainer.state.log_history[0]["vramgov/peak_gib"] * 2**30
        activation_bytes = first_peak_bytes - self._other_bytes - 2.5 * weight_bytes
        return int(held_bytes + 4.5 * weight_bytes + 0.7 * activation_bytes)

    def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if governor := hf.governor_of(self._trainer):
            governor.budget = self._budget_bytes(self._job.budgets[state.global_step])

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        governor = hf.governor_of(self._trainer)
        savings = [saving.what for saving in governor.plan.savings] if governor.plan else []
        self.steps.append({"budget_bytes": governor.budget, "savings": savings})


@contextlib.contextmanager
def _fast_fp16_products() -> Iterator[None]:
    """Most CPUs multiply fp16 matrices twenty times slower than float32 ones. This sums in float32
    and rounds once, as they and a GPU do."""

    def mm(left: Tensor, right: Tensor) -> Tensor:
        dtype = torch.float32 if left.dtype == torch.float16 else left.dtype
        product = left.new_empty(len(left), right.shape[1], dtype=dtype)
        return torch.mm(left.to(dtype), right.to(dtype), out=product).to(left.dtype)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl("mm", mm, "CPU", allow_override=True)
    try:
        yield
    finally:
        library._destroy()


def train(job: FineTuning, precision: str, governed: bool = False) -> TrainingRun:
    """`precision` is "bf16", "fp16" or "float64"."""
    AcceleratorState._reset_state(True)
    while gc.collect():  # one collection can leave the last run's model to the next
        pass
    torch.cuda.empty_cache()
    run, model, rows = TrainingRun(), job.make_model(), job.rows
    samples, accumulation = len(rows) // len(job.budgets), 1
    if precision == "float64":  # a sample at a time, for a fraction of the memory
        model, samples, accumulation = model.double(), 1, samples
        rows = [{key: row[key][row["attention_mask"] == 1] for key in row} for row in rows]
    ctypes.CDLL(None).malloc_trim(0)  # glibc would keep gigabytes of the last run
    with contextlib.ExitStack() as stack:
        arguments = transformers.TrainingArguments(
            stack.enter_context(tempfile.TemporaryDirectory()),
            per_device_train_batch_size=samples,
            gradient_accumulation_steps=accumulation,
            learning_rate=_LEARNING_RATE,
            max_steps=len(job.budgets),
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=job.device == "cpu",
            bf16=precision == "bf16",
            fp16=precision == "fp16",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(_Recorder(run))
        if precision == "fp16":  # on the CPU, Accelerate has neither autocast nor a scaler for it
            trainer.accelerator.native_amp = True
            trainer.accelerator.scaler = torch.amp.GradScaler(job.device, _LOSS_SCALE)
            if job.device == "cpu":
                stack.enter_context(_fast_fp16_products())
        if governed:
            trainer.add_callback(budget := _MovingBudget(hf.govern(trainer), job))
        trainer.train()
    run.weights.append(_sample(model.parameters()))
    logs = trainer.state.log_history[: len(job.budgets)]
    for log, seen in zip(logs, budget.steps if governed else [{}] * len(logs), strict=True):
        figures = {key[8:]: value for key, value in log.items() if key.startswith("vramgov/")}
        run.steps.append({"loss": log["loss"], "grad_norm": log["grad_norm"], **figures, **seen})
    return run


def _distances(run: TrainingRun, exact: TrainingRun) -> dict[str, float]:
    """Relative L2 errors."""

    def distance(actual: np.ndarray, expected: np.ndarray) -> float:
        squares = (np.square(part).sum(dtype=np.float64) for part in (actual - expected, expected))
        return math.sqrt(next(squares) / next(squares))

    pairs = zip(run.gradients + run.weights, exact.gradients + exact.weights, strict=True)
    names = [*(f"gradients {step + 1}" for step in range(len(run.gradients))), "weights"]
    return {name: distance(*pair) for name, pair in zip(names, pairs, strict=True)}


def _adaptation_faults(job: FineTuning, steps: list[dict[str, Any]]) -> Iterator[str]:
    for number, (name, step) in enumerate(zip(job.budgets, steps, strict=True), 1):
        is_finer = step["micro_batch"] < steps[0]["micro_batch"]
        if name == "split" and (step["savings"] or not is_finer):
            yield f"step {number} did not meet its budget by smaller micro-batches alone"
        offloads = {"offload gradients and state", "stream weights"} & set(step["savings"])
        if name == "offload" and not offloads:
            yield f"step {number} offloaded no weights"
        if step["budget_bytes"] and step["peak_gib"] > round(step["budget_bytes"] / 2**30, 3):
            yield f"step {number} went over its budget"


def check(job: FineTuning, precision: str, exact: TrainingRun | None) -> dict[str, Any]:
    """The figures of a governed run, and its "faults". `exact` is the run in float64, which the
    dry-run GPU cannot make."""
    plain = exact and train(job, precision)
    governed = train(job, precision, governed=True)
    report: dict[str, Any] = {"steps": governed.steps}
    faults = list(_adaptation_faults(job, governed.steps))
    if exact and plain:
        ours, theirs = _distances(governed, exact), _distances(plain, exact)
        report["distance_from_float64"] = {"vramgov": ours, "plain": theirs}
        faults += [f"{name} do not match" for name in ours if not ours[name] <= 2 * theirs[name]]
        # One number may be near float64's by chance, so the loss gets a unit of rounding instead.
        rounding = torch.finfo(PRECISIONS[precision]).eps
        for number, (step, expected) in enumerate(zip(governed.steps, plain.steps, strict=True), 1):
            if not math.isclose(step["loss"], expected["loss"], rel_tol=rounding):
                faults.append(f"step {number} logged {step['loss']}, not {expected['loss']}")
    if job.device == "cuda" and dryrun.active():
        report["races"] = dryrun.counters().races
        faults += ["the host touched memory before a copy had ended"] * bool(report["races"])
    return report | {"faults": faults}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--samples", type=int, default=16, help="in a batch")
    parser.add_argument("--width", type=int, default=96, help="tokens in the longest sample")
    parser.add_argument("--budgets", default="ample,split,split,offload,offload,ample")
    parser.add_argument("--precisions", default="bf16,fp16")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def load() -> nn.Module:
        # On a GPU, transformers would otherwise download kernels.
        return transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32, use_cache=False, use_kernels=False
        )

    tokenize = transformers.AutoTokenizer.from_pretrained(options.model).encode
    budgets = options.budgets.split(",")
    rows = padded_rows(tokenize, len(budgets), options.samples, options.width)
    gc.freeze()  # or each collection would go through all that the imports have made
    job = FineTuning(load, rows, budgets, options.device)
    exact = None if options.device == "cuda" and dryrun.active() else train(job, "float64")
    has_faults = False
    for precision in options.precisions.split(","):
        report = check(job, precision, exact)
        print(json.dumps({"precision": precision, **report}), flush=True)
        has_faults |= bool(report["faults"])
    return int(has_faults)


if __name__ == "__main__":
    sys.exit(main())
