"""Weights in host memory: a scaler's view of them, their step on the host, and what they pin."""

import gc
import time
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn

import vramgov
from vramgov import _core
from vramgov._savings.host_step import HostStep
from vramgov._savings.mover import Mover

from ..models import mlp, mlp_loss, plain_step, sgd
from ..probe import MIB, Probe, Skip, relative_error
from ..readings import resident_bytes

_OVERFLOWS = (False, False, True, False, False)
_OFFLOADING = {"offload gradients and state", "stream weights"}


def _offloads(plan: vramgov.Plan | None) -> bool:
    return plan is not None and any(saving.what in _OFFLOADING for saving in plan.savings)


def _train_scaled(probe: Probe, how: str) -> tuple[list[Tensor], list[float]]:
    """Returns how far the weights moved, and the scale after each step. The scale doubles or halves
    at every step, so a stale one shows."""
    model = mlp(probe.device, 256 if probe.on_card else 128, blocks=3)
    first_weights = [weight.detach().cpu().double() for weight in model.parameters()]
    batches = torch.randn(len(_OVERFLOWS), 32, first_weights[0].shape[1], device=probe.device)
    is_half = how != "float64"
    if not is_half:
        model, batches = model.double(), batches.double()
    optimizer = sgd(model)
    scaler = torch.amp.GradScaler(probe.device.type, 1024, growth_interval=1, enabled=is_half)
    # Only this weight's gradient overflows. The small ones that stay on the GPU are all finite.
    victim = next(module for module in model.modules() if isinstance(module, nn.Linear)).weight
    overflows = False
    victim.register_hook(lambda gradient: gradient * (torch.inf if overflows else 1))
    busy = torch.ones(4096, 4096, device=probe.device) if probe.is_real_gpu else None

    def loss_function(batch: Tensor) -> Tensor:
        with torch.autocast(probe.device.type, torch.float16, enabled=is_half):
            return mlp_loss(model, batch) if is_half else model(batch).square().mean()

    governor = None
    if how == "governor":
        governor = vramgov.Governor(model, optimizer, scaler=scaler, budget="min")
    elif how == "wrap":
        vramgov.wrap(model, optimizer, "min")
    scales = []
    for batch, overflows in zip(batches, _OVERFLOWS, strict=True):
        if governor:
            governor.step(batch[None], loss_function)
        elif is_half or not overflows:
            optimizer.zero_grad()
            scaler.scale(loss_function(batch)).backward()
            if busy is not None:  # the scale's copy to the host queues behind this
                busy @ busy
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    if governor:
        probe.expect(_offloads(governor.plan), "no weight was offloaded")
        governor.close()
    elif how == "wrap":
        probe.expect(_offloads(vramgov.plan_of(model)), "no weight was offloaded")
        vramgov.unwrap(model)
    pairs = zip(model.parameters(), first_weights, strict=True)
    return [weight.detach().cpu().double() - first for weight, first in pairs], scales


def fp16_with_scaler(probe: Probe) -> None:
    (exact, _), (plain, plain_scales) = (_train_scaled(probe, how) for how in ("float64", "plain"))
    for how in ("wrap", "governor"):
        with probe.part(how):
            moves, scales = _train_scaled(probe, how)
            if not probe.has_values:
                probe.record(**{how: {"distance_from_float64": "not computed"}})
                continue
            ours, theirs = relative_error(moves, exact), relative_error(plain, exact)
            probe.record(
                **{how: {"distance_from_float64": ours, "plain": theirs, "scales": scales}}
            )
            probe.expect(scales == plain_scales, f"plain PyTorch's scales are {plain_scales}")
            probe.expect(ours <= 2 * theirs, "the weights do not match")
    probe.expect_no_races()


def _train_with_adamw(probe: Probe, host_rate: float | None) -> tuple[list[Tensor], float]:
    """Returns how far the weights moved, and the time of the last step. With a `host_rate` the
    model is wrapped, and the planner is told that the host steps so many bytes a second."""
    model = mlp(probe.device, 512 if probe.on_card else 128, blocks=4)
    first_weights = [weight.detach().cpu().clone() for weight in model.parameters()]
    # With this epsilon, rounding in small gradients stays small.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    batch = torch.randn(64, first_weights[0].shape[1], device=probe.device)
    rates, measure = [], HostStep.measure_rate

    def told_rate(step: HostStep) -> float:
        rates.append(measure(step))
        return host_rate or 0

    with (
        mock.patch.object(HostStep, "measure_rate", told_rate),
        mock.patch.object(Mover, "has_own_memory", True),  # so that the CPU runs this code too
    ):
        if host_rate is not None:
            vramgov.wrap(model, optimizer, "min")
        for _ in range(5):
            probe.synchronize()
            began = time.perf_counter()
            optimizer.zero_grad()
            mlp_loss(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        probe.synchronize()
        seconds = time.perf_counter() - began
    if host_rate is not None:
        plan = vramgov.plan_of(model)
        on_host = plan is not None and any(it.what == "step on the host" for it in plan.savings)
        probe.expect(_offloads(plan), "no weight was offloaded")
        probe.expect(on_host == bool(host_rate), "the step was taken on the other side")
        probe.record(host_bytes_per_second=max(rates, default=0))
        vramgov.unwrap(model)
    pairs = zip(model.parameters(), first_weights, strict=True)
    return [weight.detach().cpu() - first for weight, first in pairs], seconds


def step_on_the_host(probe: Probe) -> None:
    plain, plain_seconds = _train_with_adamw(probe, None)
    probe.record(plain={"step_seconds": plain_seconds})
    for name, host_rate in ("in_slices", 0), ("on_the_host", 1e15):
        with probe.part(name):
            moves, seconds = _train_with_adamw(probe, host_rate)
            error = probe.compare(moves, plain, 1e-3)
            probe.record(**{name: {"step_seconds": seconds, "error_of_moves": error}})
    probe.expect_no_races()


def _host_figures(first_resident_bytes: int) -> dict[str, int]:
    torch.cuda.synchronize()
    gc.collect()
    usage = _core.lower_tier_usage()
    return {
        "stored_bytes": usage.stored_bytes,
        "pinned_bytes": usage.pinned_bytes,
        "pageable_bytes": usage.pageable_bytes,
        "pinned_by_torch_bytes": torch.cuda.host_memory_stats().get("allocated_bytes.current", 0),
        "resident_growth_bytes": resident_bytes() - first_resident_bytes,
    }


def _wrap_and_train(probe: Probe, name: str, budget: int | str) -> dict[str, int]:
    """Its matrices take 9 MiB each, which torch's pinned allocator would round up to 16."""
    model = mlp(probe.device, 768, blocks=12)
    optimizer = sgd(model)
    step = partial(plain_step, optimizer, partial(mlp_loss, model, torch.ones(64, 768).cuda()))
    step()
    first_bytes = resident_bytes()
    vramgov.wrap(model, optimizer, budget)
    steps = []
    for _ in range(3):
        step()
        steps.append(_host_figures(first_bytes))
    vramgov.unwrap(model)
    after = _host_figures(first_bytes)
    probe.record(**{name: {"first_step": steps[0], "last_step": steps[-1], "unwrapped": after}})
    probe.expect(after["pinned_bytes"] + after["pageable_bytes"] == 0, "unwrap kept host memory")
    return max(steps[::-1], key=lambda figures: figures["stored_bytes"])


def pinned_bytes(probe: Probe) -> None:
    with probe.part("ample"):
        if torch.cuda.mem_get_info()[0] < 2048 * MIB:
            raise Skip("it needs 2 GiB free")
        figures = _wrap_and_train(probe, "ample", probe.held_bytes() + 2048 * MIB)
        probe.expect(figures["stored_bytes"] + figures["pinned_bytes"] == 0, "tensors left the GPU")
    with probe.part("offloaded"):
        figures = _wrap_and_train(probe, "offloaded", "min")
        probe.expect(figures["stored_bytes"], "nothing was offloaded")
        is_packed = figures["pinned_bytes"] <= 1.05 * figures["stored_bytes"]
        probe.expect(is_packed, "over 5% more is pinned than is stored")
    probe.expect_no_races()
