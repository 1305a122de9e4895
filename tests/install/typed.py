"""A user's program, for `mypy --strict`, which fails on an `ignore` that was not needed."""

import torch

import vramgov


def train(model: torch.nn.Linear, optimizer: torch.optim.Optimizer) -> list[int]:
    try:
        with vramgov.Governor(model, optimizer, budget="6GiB") as governor:
            return governor.step(torch.ones(8, 4), lambda batch: model(batch).mean()).pieces
    except vramgov.DoesNotFit:
        return []


def wrapped(model: torch.nn.Linear) -> torch.nn.Linear:
    return vramgov.wrap(model, budget="min")


def sizes() -> int:
    with vramgov.limit("8GiB", spill="4GiB") as limit, vramgov.reserve("1GiB") as reservation:
        return limit.spilled_bytes + reservation.size_bytes + vramgov.estimate("gpt2").total_bytes


def mistakes(model: torch.nn.Linear, error: vramgov.Error) -> None:
    vramgov.Governor(model, budgte="6GiB")  # type: ignore[call-arg]
    vramgov.limit(["8GiB"])  # type: ignore[arg-type]
    vramgov.Governer(model)  # type: ignore[attr-defined]
    vramgov.hf.govern()  # type: ignore[call-arg]
    print(error.no_such_field)  # type: ignore[attr-defined]
