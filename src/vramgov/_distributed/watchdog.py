"""Turns a collective that fails on one rank into an error on all.

NCCL's errors are fatal for the communicator, and the other ranks' kernels wait until their own
communicator is aborted. So nothing is retried: the cause goes into the store, and all ranks abort.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch
from .._core import DoesNotFit, Error
from .._memory.oom import CollectiveFailed, is_collective_failure, reports_out_of_memory

_POLL_SECONDS = 1.0


class Watchdog:
    def __init__(self, groups: Sequence[Any], device: torch.device) -> None:
        self._groups, self._device = groups, device
        #: In the store, once the ranks have agreed on one.
        self.key = ""
        self._failure = ""  # the name of an error's type, a colon, and its message
        self._is_in_step = False
        self._aborting = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="vramgov-watchdog", daemon=True)

    def start_polling(self) -> None:
        """For a rank that may be stuck in a wait for its GPU, and so reaches no meeting."""
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def check(self) -> None:
        if self._failure:
            raise self._error()

    @contextmanager
    def guard(self, collective: str) -> Iterator[None]:
        """For code that other ranks cannot go on without, whatever error ends it."""
        self.check()
        try:
            yield
        except CollectiveFailed:
            raise
        except BaseException as error:
            self._report_collective(collective, error)
            if isinstance(error, Exception):
                raise self._error() from error
            raise

    @contextmanager
    def watching(self) -> Iterator[None]:
        """An error that follows from a failed collective, on any rank, is raised as that."""
        was_in_step, self._is_in_step = self._is_in_step, True
        try:
            yield
        except Exception as error:
            if is_collective_failure(error):
                self._report_collective("A collective", error)
            self._look()
            if self._failure and not isinstance(error, CollectiveFailed):
                raise self._error() from error
            raise
        finally:
            self._is_in_step = was_in_step

    def wait_for_gloo(self, work: Any) -> None:
        """gloo overlooks a connection that closes in the middle of a message."""
        while not work.is_completed():
            with suppress(RuntimeError):  # its own error comes again below
                work.wait(timedelta(seconds=_POLL_SECONDS))
                return
            self._look()
            self.check()
        work.wait()

    def report(self, error: Error) -> None:
        """The first rank's report counts, since the others' errors follow from it."""
        failure = f"{type(error).__name__}:{error}"
        if self.key and not self._failure:
            with suppress(RuntimeError):  # the store's host may be gone
                failure = _torch.default_store().compare_set(self.key, "", failure).decode()
        self._abort(failure)

    def _report_collective(self, collective: str, error: BaseException) -> None:
        remedy = "Start the job again"
        if reports_out_of_memory(error, refused=False):
            remedy += ", and leave NCCL more memory with Policy(keep_free=...) or a lower budget"
        text = (
            f"{collective} failed on rank {dist.get_rank()}. No weights were updated, and save() "
            f"still works, but the process group is aborted. {remedy}. The cause was "
            f"{type(error).__name__}: {error}"
        )
        self.report(CollectiveFailed(text))

    def _error(self) -> Exception:
        kind, _, text = self._failure.partition(":")
        return DoesNotFit(text) if kind == DoesNotFit.__name__ else CollectiveFailed(text)

    def _poll(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            if self._is_in_step:
                self._look()

    def _look(self) -> None:
        with suppress(RuntimeError):
            if not self._failure and (store := _torch.default_store()).check([self.key]):
                self._abort(store.get(self.key).decode())

    def _abort(self, failure: str) -> None:
        with self._aborting:
            if not self._failure:
                self._failure = failure
                _torch.abort_groups(self._groups, self._device)
