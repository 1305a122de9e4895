"""Refusals and retries beside a real second process."""

import platform
from functools import partial
from unittest import mock

import torch

import vramgov
from vramgov._core import Supply
from vramgov.chaos import Neighbour

from ..models import mlp, mlp_loss, plain_step, sgd
from ..probe import MIB, Probe, Skip
from ..readings import nvml_memory

_SAMPLES = 16
_STEP_BYTES = 512 * MIB  # about what the whole batch takes
_IDLE_BYTES = 64 * MIB  # a desktop takes more


class _Training:
    """A model and its plain twin. They are narrow, so that a step is quick on the CPU too."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.model, self._twin = mlp(probe.device, 16), mlp(probe.device, 16)
        self._batch = torch.randn(_SAMPLES, _STEP_BYTES // _SAMPLES // 2816, 16)
        self._steps = 0
        # Libraries load their kernels now, and not when the GPU is full.
        mlp_loss(self._twin, self._batch.to(probe.device)).backward()
        probe.memory.release_cache()

    def step(self, governor: vramgov.Governor) -> dict[str, int]:
        result = governor.step(self._batch, partial(mlp_loss, self.model))
        self._steps += 1
        return {"micro_batches": len(result.pieces), "retries": result.retries}

    def error(self) -> float | str:
        optimizer, batch = sgd(self._twin), self._batch.to(self._probe.device)
        for _ in range(self._steps):
            plain_step(optimizer, partial(mlp_loss, self._twin, batch))
        return self._probe.compare(self.model.parameters(), self._twin.parameters())


def _follow(probe: Probe, neighbour: Neighbour) -> None:
    """All but 1 GiB of what is free is declared to be for others, so the device never fills."""
    training = _Training(probe)
    room_bytes = 2 * _STEP_BYTES
    free_bytes = probe.memory.supply().now_bytes - probe.memory.usage().reserved_bytes
    if free_bytes < 2 * room_bytes:
        raise Skip("it needs 2 GiB free")
    policy = vramgov.Policy(keep_free=free_bytes - room_bytes, max_wait=5)
    with vramgov.Governor(training.model, sgd(training.model), policy=policy) as governor:
        neighbour.hold(room_bytes - _STEP_BYTES * 5 // 8)
        crowded = training.step(governor)
        neighbour.hold(0)
        for _ in range(10):
            if (relieved := training.step(governor))["micro_batches"] == 1:
                break
    probe.record(refused_by_vramgov={"crowded": crowded, "relieved": relieved})
    probe.expect(crowded["retries"] and crowded["micro_batches"] > 1, "no attempt was refused")
    probe.expect(relieved["micro_batches"] == 1, "it kept splitting after the neighbour left")
    probe.record(weights_error=training.error())


def _fill(probe: Probe, neighbour: Neighbour) -> None:
    """The neighbour takes the GPU just after the governor has read what is free, so that it is the
    driver that refuses."""
    training = _Training(probe)
    held_bytes, read_supply = 0, probe.memory.supply

    def read_and_arrive() -> Supply:
        nonlocal held_bytes
        supply = read_supply()
        if not held_bytes:
            held_bytes = neighbour.hold(torch.cuda.mem_get_info()[0] - _STEP_BYTES * 5 // 8)
        return supply

    policy = vramgov.Policy(max_wait=5)
    with vramgov.Governor(training.model, sgd(training.model), policy=policy) as governor:
        with mock.patch.object(probe.memory, "supply", read_and_arrive):
            crowded = training.step(governor)
    neighbour.hold(0)
    probe.record(refused_by_driver=crowded | {"neighbour_bytes": held_bytes})
    probe.expect(crowded["retries"] and crowded["micro_batches"] > 1, "no attempt was refused")
    probe.record(weights_error_after_driver=training.error())


def _reason_not_to_fill(probe: Probe) -> str:
    if not probe.on_card or torch.cuda.get_device_properties().is_integrated:
        return "it would take all of the machine's RAM"
    if "microsoft" in platform.release().lower():
        return "under WSL2 the driver overflows into host memory, and does not refuse"
    if (memory := nvml_memory()) is None or memory.process_bytes > _IDLE_BYTES:
        return "other programs may be using the GPU, and would find it full"
    return ""


def follow_and_retry(probe: Probe) -> None:
    reason = _reason_not_to_fill(probe)  # before we have a context
    with Neighbour(0 if probe.on_card else None) as neighbour:
        with probe.part("refused_by_vramgov"):
            _follow(probe, neighbour)
        neighbour.hold(0)
        with probe.part("refused_by_driver"):
            if reason:
                raise Skip(reason)
            _fill(probe, neighbour)
