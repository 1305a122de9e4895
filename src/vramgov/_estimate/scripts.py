"""Estimates an unmodified script, whose changes to files are discarded."""

import os
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _attach, _core
from .._core import Error, InvalidInput
from . import torchrun
from .launch import ChildResult, launch
from .request import EstimateRequest
from .result import largest_fields, remedy_fields

BATCH = "{batch}"
_EXACT_UP_TO = 32  # each try starts the script again


class ScriptEstimator:
    def __init__(
        self,
        request: EstimateRequest,
        command: Sequence[str],
        deadline: float,
        limit: str,
        network: bool,
    ) -> None:
        self._request = request
        self._command = command
        self._deadline = deadline
        self._limit = limit
        self._network = network
        self._gpu = request.card()

    def estimate(self) -> dict[str, Any]:
        job = self._request.job()
        has_batch = any(BATCH in word for word in self._command)
        fields = self._measure(job)
        if has_batch:
            fields["settings"]["batch_size"] = job.batch_size
        if self._gpu is None or not self._request.search:
            return fields
        fitting = [job.batch_size] if fields["fits"] else []

        def run(other: _core.JobOptions) -> _core.Answer | None:
            changed = {
                key for key, value in self._request.settings.items() if getattr(other, key) != value
            }
            if changed - {"batch_size", "expandable_segments"}:
                return None  # only the script's author could do that
            answer = _answer(self._fields(self._launch(other, None)))
            if answer.fits and changed == {"batch_size"}:
                fitting.append(other.batch_size)
            return answer

        asked = _answer(fields)
        try:
            if has_batch:
                largest = _core.largest_batch(job, asked, self._gpu, _EXACT_UP_TO, run)
                fields |= largest_fields(largest, fields["notes"])
            if fields["fits"] is False:
                found = _core.remedies(job, asked, self._gpu, _core.ModelSize(0, 0), 0, run)
                fields["remedies"] = remedy_fields(found)
        except Error as error:
            note = f"The search for what fits stopped: {str(error).splitlines()[0]}"
            if has_batch and fitting and "largest_batch" not in fields:
                fields["largest_batch"] = max(fitting)
                note = f"Batches above {max(fitting)} may fit too. {note}"
            fields["notes"].append(note)
        return fields

    def _measure(self, job: _core.JobOptions) -> dict[str, Any]:
        """On a card of the real size, since scripts adapt to it; if that fails, on a roomy one."""
        gpu = self._gpu
        has_room = gpu is not None and gpu.usable_bytes > gpu.context_bytes
        child = self._launch(job, gpu.usable_bytes if gpu and has_room else None)
        starved = [message for message in child.messages if message.get("out_of_memory")]
        if not starved or not has_room:
            return self._fields(child)
        if child.has_ended_well() and all("fields" in message for message in starved):
            fields = self._fields(child)
            fields["notes"].append(self._on_a_roomy_card(job))
            return fields
        fields = self._fields(self._launch(job, None))
        if fields["fits"] is not False:
            fields |= {"fits": False, "margin_bytes": None}
            fields["notes"].append(
                "It ran out of memory on the card, and took less on a larger one."
            )
        return fields

    def _on_a_roomy_card(self, job: _core.JobOptions) -> str:
        try:
            size_bytes = self._fields(self._launch(job, None))["smallest_bytes"]
        except Error as error:
            return f"On a roomy card, {str(error).splitlines()[0]}"
        return f"Given a roomy card, it needs {_core.format_size(size_bytes)}."

    def _launch(self, job: _core.JobOptions, room_bytes: int | None) -> ChildResult:
        env = dict(os.environ) | (torchrun.environ(1, job.world_size) if job.parallel else {})
        if job.expandable_segments and not self._request.settings["expandable_segments"]:
            env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        return launch(
            self._request,
            [word.replace(BATCH, str(job.batch_size)) for word in self._command],
            _attach.environ(env, "vramgov._estimate.child.script:attach"),
            self._deadline,
            is_isolated=True,
            room_bytes=room_bytes,
            network=self._network,
        )

    def _fields(self, child: ChildResult) -> dict[str, Any]:
        child.raise_its_error()
        results = [message for message in child.messages if "fields" in message]
        if not results or not child.has_ended_well():
            raise self._failure(child)
        largest = max(results, key=lambda result: result["fields"]["smallest_bytes"])
        fields: dict[str, Any] = largest["fields"]
        gaps = [gap for result in results for gap in result["fields"]["gaps"]]
        if child.has_traceback and not any(result["has_worked"] for result in results):
            cause = child.output.splitlines()[-1]
            gaps.append(
                f"The script printed a traceback, and ran no module. It ended with: {cause}"
            )
        if gaps:
            fields["gaps"] = list(dict.fromkeys(gaps))
            fields["fits"] = _core.verdict_with_a_gap(fields["fits"])
            if fields["fits"] is None:
                fields["margin_bytes"] = None
        if len(results) > 1:
            fields["notes"].append(f"{len(results)} processes used the GPU; this is the largest.")
        fields["notes"] += _notes_on_the_end(largest, child.was_stopped())
        return fields

    def _failure(self, child: ChildResult) -> Error:
        name = shlex.join(self._command)
        hint = child.last_output()
        if child.is_late:
            steps = self._request.steps
            return Error(
                f"`{name}` did not finish {steps} optimizer steps on the GPU within {self._limit}. "
                f"If it needs longer, raise --timeout.{hint}"
            )
        if child.status:
            return InvalidInput(f"`{name}` {child.ending()}.{hint}")
        if any(message.get("never_stepped") for message in child.messages):
            return InvalidInput(f"`{name}` made an optimizer, but ended without a step.{hint}")
        if child.messages:
            return InvalidInput(
                f"`{name}` ended without an optimizer step, or any memory, on the GPU. An estimate "
                f"shows it one device, cuda:0.{hint}"
            )
        return InvalidInput(
            f"`{name}` ended without importing torch, so it never stepped, or it ran Python with "
            f"-E, -I or -S, which keep vramgov out.{hint}"
        )


def _notes_on_the_end(message: dict[str, Any], was_stopped: bool) -> Iterator[str]:
    steps = message["fields"]["settings"]["steps"]
    if steps == 0 and was_stopped:
        passes = message["backward_passes"]
        yield f"The script made no optimizer, and was stopped after {passes} backward passes."
    elif steps == 0:
        yield "The script made no optimizer, and ran to its end."
    elif steps == 1:
        yield (
            "The script ended after one step. A second would take more, since the optimizer's "
            "state then exists during the forward pass."
        )
    if was_stopped:
        yield (
            "Later batches, evaluation, saving and any later commands of a shell line were not "
            "seen. If they are larger, raise --steps, or estimate each command."
        )


def _answer(fields: dict[str, Any]) -> _core.Answer:
    return _core.Answer(
        fields["fits"],
        fields["smallest_bytes"],
        fields["peak_allocated_bytes"],
        sum(fields["allowances"].values()),
        [*fields["at_most"].values()],
    )
