"""What each process of a job under `vramgov run` does once it has imported torch."""

import json
import os
import sys
from contextlib import suppress
from types import TracebackType

from .. import _core, _memory, _torch


def join() -> None:
    process = _core.JobProcess.join(os.environ["VRAMGOV_RUN"])
    memories: list[_memory.Memory] = []
    _report_at_death(process, memories)

    def apply_limits() -> None:
        try:
            if process.is_on_cpu:
                memories.append(_memory.attach_new_cpu())
            else:
                memories.extend(_memory.attach_chosen("cuda", every_card=True))
            for memory in memories:
                process.apply_limits(memory.native)
        except Exception as error:
            # A program may catch anything, and would go on without its limit.
            process.note_failure()
            print(f"vramgov: {error}", file=sys.stderr, flush=True)
            os._exit(2)

    if process.is_on_cpu:
        apply_limits()
    else:
        # Starting CUDA now would break programs that fork, or that choose their cards later.
        _torch.when_cuda_starts(apply_limits)
    if arguments := os.environ.get("VRAMGOV_FIT"):
        from ..fitting import fit

        fit(**json.loads(arguments), device="cpu" if process.is_on_cpu else "cuda")


def _report_at_death(process: _core.JobProcess, memories: list[_memory.Memory]) -> None:
    """Sends `vramgov run` the out-of-memory report, if the program does not catch that error."""
    earlier_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        with suppress(Exception):  # the program's own error matters more
            from .._telemetry.oom_report.uncaught import report_on
            from .._telemetry.oom_report.wording import format_report

            if report := report_on(error, memories):
                process.post_oom_report(format_report(report), json.dumps(report))
        earlier_hook(kind, error, trace)

    sys.excepthook = hook
