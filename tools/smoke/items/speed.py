"""Step times beside plain PyTorch's. They are recorded and never judged. On the dry-run GPU they
are the host's share alone."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

import vramgov
from vramgov._split.micro_batches import MicroBatches
from vramgov._split.splitter import Splitter

from ..models import Batch, has_bf16, llama, llama_loss, mlp, mlp_loss, plain_step
from ..probe import MIB, Probe


def _time(probe: Probe, steps: Iterable[Callable[[], object]], most_seconds: float) -> list[float]:
    """In milliseconds. It stops early on a slow device, but not before the second step."""
    times: list[float] = []
    for step in steps:
        probe.synchronize()
        began = time.perf_counter()
        step()
        probe.synchronize()
        times.append(1000 * (time.perf_counter() - began))
        if sum(times[1:]) > 1000 * most_seconds:
            break
    return times


def _summary(times: list[float]) -> dict[str, Any]:
    later = times[len(times) // 2 :]
    return {
        "steps": len(times),
        "first_ms": times[0],
        "later_median_ms": statistics.median(later),
        "later_mean_ms": statistics.mean(later),
    }


def _copy_rates(probe: Probe) -> None:
    on_card = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    for kind in ("pinned", "pageable"):
        on_host = torch.zeros_like(on_card, device="cpu", pin_memory=kind == "pinned")
        rates = {}
        for way, (target, source) in {"up": (on_card, on_host), "down": (on_host, on_card)}.items():
            times = _time(probe, [partial(target.copy_, source, non_blocking=True)] * 6, 0.2)
            rates[f"{way}_gb_per_second"] = on_card.nbytes / min(times) / 1e6
        probe.record(**{f"{kind}_copies": rates})


def step_times(probe: Probe) -> None:
    width, positions, count = (768, 256, 30) if probe.on_card else (128, 16, 6)
    batch = torch.randn(16, positions, width, device=probe.device)

    def measure(name: str, prepare: Callable[..., Any] | None = None) -> None:
        model = mlp(probe.device, width, blocks=8)
        optimizer = torch.optim.AdamW(model.parameters())
        governor = prepare and prepare(model, optimizer)
        step: Callable[[], object] = partial(plain_step, optimizer, partial(mlp_loss, model, batch))
        if isinstance(governor, vramgov.Governor):
            step = partial(governor.step, batch, partial(mlp_loss, model))
        probe.record(**{name: _summary(_time(probe, [step] * count, 1))})
        if isinstance(governor, vramgov.Governor):
            governor.close()
        elif prepare:
            vramgov.unwrap(model)

    if probe.on_card:
        torch.set_float32_matmul_precision("high")
    measure("plain")  # first, since attaching lasts
    if probe.is_real_gpu:
        _copy_rates(probe)
    cases: dict[str, Callable[..., Any]] = {
        "governor": vramgov.Governor,
        "governor_in_halves": partial(vramgov.Governor, policy=vramgov.Policy(max_micro_batch=8)),
        "wrap_ample": partial(vramgov.wrap, budget=probe.held_bytes() + 3072 * MIB),
        "wrap_min": partial(vramgov.wrap, budget="min"),
    }
    for name, prepare in cases.items():
        with probe.part(name):
            measure(name, prepare)


@contextmanager
def _micro_batch_shapes() -> Iterator[set[object]]:
    shapes: set[object] = set()
    prepare = Splitter.prepare

    def spy(*arguments: Any) -> MicroBatches:
        micro_batches = prepare(*arguments)
        shapes.update(cut.shape for cut in micro_batches.cuts)
        return micro_batches

    with mock.patch.object(Splitter, "prepare", spy):
        yield shapes


def trimming(probe: Probe) -> None:
    """Every trimmed batch brings new shapes, for which cuDNN's attention may make new plans."""
    model, text = llama(probe)
    samples, width, count = (32, 256, 6 + 34 * probe.has_values) if probe.on_card else (8, 128, 4)
    # A large GPU is so quick that only a large batch is worth cutting.
    samples *= 4 if probe.on_card and torch.cuda.mem_get_info()[0] > 32 << 30 else 1
    dtype = torch.bfloat16 if probe.on_card and has_bf16(probe) else torch.float32
    samples //= 2 if probe.on_card and dtype == torch.float32 else 1
    batches = list(itertools.islice(text.padded_batches(samples, width), count))
    full = float(torch.cat([batch["attention_mask"] for batch in batches]).float().mean())
    probe.record(batch={"samples": samples, "width": width, "full": full, "dtype": str(dtype)})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    loss_function, notes = partial(llama_loss, model, dtype=dtype), set()

    steps = (partial(plain_step, optimizer, partial(loss_function, batch)) for batch in batches)
    probe.record(plain=_summary(_time(probe, steps, 2)))
    with vramgov.Governor(model, optimizer) as governor:

        def step(batch: Batch) -> None:
            notes.add(governor.step(batch, loss_function).note)

        with _micro_batch_shapes() as shapes:
            times = _time(probe, (partial(step, batch) for batch in batches), 4)
        probe.record(new_batches=_summary(times) | {"shapes": len(shapes)})
        again = _time(probe, (partial(step, batch) for batch in batches[: len(times)]), 2)
        probe.record(same_batches_again=_summary(again), notes=sorted(notes))
    probe.expect(any("trimmed" in note for note in notes), "no batch was trimmed")
