"""Estimates a model that is named or given live."""

import os
import sys
from typing import Any

from .._core import Error
from .launch import launch
from .request import EstimateRequest


def estimate_model(
    request: EstimateRequest, deadline: float, limit: str, network: bool
) -> dict[str, Any]:
    paths = [os.getcwd(), *sys.path]  # so that the child finds the modules that we would
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths)))}
    child = launch(
        request,
        [sys.executable, "-m", "vramgov._estimate.child"],
        env,
        deadline,
        is_isolated=_runs_users_code(request) and not request.on_real_gpu,
        network=network,
    )
    child.raise_its_error()
    if not child.messages and child.is_late:
        raise Error(f"{request.name} gave no answer within {limit}. Raise --timeout.")
    if not child.messages:
        raise Error(f"the dry run of {request.name} {child.ending()}.{child.last_output()}")
    fields: dict[str, Any] = child.messages[0]["fields"]
    if child.status != 0:
        cause = f"did not end within {limit}" if child.is_late else child.ending()
        fields["notes"].append(f"The search for what fits {cause}.")
    return fields


def _runs_users_code(request: EstimateRequest) -> bool:
    """Importing a training script without a main guard would run it, and save its garbage."""
    if request.source != "factory":
        return request.source == "live"
    package = request.name.partition(":")[0].strip().partition(".")[0]
    return package not in ("torch", "torchvision", "timm")
