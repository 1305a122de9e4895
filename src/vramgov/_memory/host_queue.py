"""Work on tensors in host memory, done in order by one thread while the GPU computes.

Whatever reads or writes such a tensor must `wait_for` it first.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from torch import Tensor

from .. import _torch, dryrun
from .._dryrun import clock


@dataclass(eq=False)
class _Job:
    future: Future[float | None]
    work: Callable[[], object]  # holds its tensors, so that they are freed by whoever waits
    storages: list[int]
    spent_bytes: Callable[[], int]


_THREAD_NAME = "vramgov-host"
_thread = ThreadPoolExecutor(1, _THREAD_NAME)
_jobs: dict[_Job, None] = {}
_last_job_on: dict[int, _Job] = {}
_waiting = threading.RLock()


def submit(
    work: Callable[[], object], tensors: Iterable[Tensor], spent_bytes: Callable[[], int] = int
) -> None:
    """`spent_bytes` gives those of tensors that only the work keeps alive."""
    job = _Job(Future(), work, [*map(_torch.storage_address, tensors)], spent_bytes)
    with _waiting:
        job.future = _thread.submit(_run, job, clock.now() if dryrun.active() else None)
        _jobs[job] = None
        _last_job_on.update(dict.fromkeys(job.storages, job))
    if dryrun.active():  # only its simulated time runs beside ours, so that the clock repeats
        job.future.exception()


def _run(job: _Job, simulated_start: float | None) -> float | None:
    """Returns when it ends on the dry-run GPU's clock."""
    if simulated_start is None:
        job.work()
        return None
    with clock.beside(simulated_start):
        job.work()
        return clock.now()


def wait_for(tensor: Tensor) -> None:
    if _jobs and (job := _last_job_on.get(_torch.memory_id(tensor))):
        _finish_up_to(job)


def finish() -> bool:
    """Says whether there was any work."""
    last = [*_jobs][-1:]
    for job in last:
        _finish_up_to(job)
    return bool(last)


def spent_bytes() -> int:
    """That `finish` may free."""
    return sum(job.spent_bytes() for job in [*_jobs])


def _finish_up_to(last: _Job) -> None:
    """A finalizer may call it again at any point, or from the queue's own thread."""
    if threading.current_thread().name.startswith(_THREAD_NAME):
        return
    with _waiting:
        for job in [*_jobs] if last in _jobs else ():
            if job.future.exception():  # this waits, and an interrupt leaves the job queued
                _forget(job)
            simulated_end = job.future.result()
            if simulated_end is not None:
                clock.wait_until(simulated_end)
            _forget(job)
            if job is last:
                return


def _forget(job: _Job) -> None:
    for storage in job.storages:
        if _last_job_on.get(storage) is job:
            _last_job_on.pop(storage, None)
    job.storages, job.work, job.spent_bytes = [], int, int
    _jobs.pop(job, None)
