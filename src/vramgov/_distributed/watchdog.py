"""Ends collectives that cannot complete, with an error on all ranks.

NCCL's errors are fatal for the communicator, and the other ranks' kernels wait until their own
communicator is aborted. So nothing is retried: the cause goes into the store, and all ranks abort.
The same frees a rank that is in a collective of the user's, which a failed rank will never join.
"""

import json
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
from .channel import Channel, RankDoesNotFit

_POLL_SECONDS = 1.0
_CONSEQUENCE = "No weights were updated, and save() still works, but the process group is aborted."


class Watchdog:
    def __init__(self, groups: Sequence[Any], device: torch.device) -> None:
        self._groups, self._device = groups, device
        self._name = ""  # of its keys in the store, once the ranks have agreed on one
        self._failure = ""  # the name of an error's type, a colon, and its message
        self._own_error: BaseException | None = None  # that this rank has announced
        self._is_in_step = False
        self._counts_before: dict[Any, int] = {}
        self._own_collectives = 0
        self._aborting = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="vramgov-watchdog", daemon=True)
        #: In any step so far.
        self.function_has_communicated = False

    def start(self, name: str, channel: Channel) -> None:
        """A thread reads the store, since a rank that is stuck reaches no exchange."""
        self._name, self._channel = name, channel
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def check(self) -> None:
        if self._failure:
            raise self._error()

    def restart_count(self) -> None:
        self._counts_before, self._own_collectives = _torch.collective_counts(), 0

    def count_user_collectives(self) -> int:
        """Since `restart_count`: those that no `guard` stood around."""
        count = sum(self._launched().values()) - self._own_collectives
        self.function_has_communicated |= count > 0
        return count

    @contextmanager
    def guard(self, collective: str) -> Iterator[None]:
        """For code that other ranks cannot go on without, whatever error ends it."""
        self.check()
        of_user = sum(self._launched().values()) - self._own_collectives
        try:
            yield
        except CollectiveFailed:
            raise
        except BaseException as error:
            self.report_collective(collective, error)
            if isinstance(error, Exception):
                raise self._error() from error
            raise
        self._own_collectives = sum(self._launched().values()) - of_user

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a step. An error that follows from a failed collective is raised as that."""
        self.restart_count()
        self._is_in_step = True
        try:
            yield
        except Exception as error:
            self._look()
            says_why = error is self._own_error or isinstance(error, CollectiveFailed)
            if self._failure and not says_why:
                raise self._error() from error
            raise
        finally:
            self._is_in_step, self._own_error = False, None

    @contextmanager
    def announcing_failure(self) -> Iterator[None]:
        """Within `watching`, for code after whose failure this rank waits at an exchange."""
        try:
            yield
        except BaseException as error:
            if is_collective_failure(error):
                self.report_collective("A collective", error)
            elif not (self._failure or self._channel.others_know):
                self._own_error = error
                self.announce_departure(error)
            raise

    def announce_departure(self, cause: BaseException) -> None:
        """This rank makes no more collectives before its next exchange. A rank that has launched
        more would wait for ever, so it aborts the groups."""
        kind = DoesNotFit if isinstance(cause, DoesNotFit) else CollectiveFailed
        failure = (
            f"{kind.__name__}:The step failed on rank {dist.get_rank()}, while other ranks waited "
            f"for it in a collective of the function. {_CONSEQUENCE} The cause was "
            f"{type(cause).__name__}: {cause}"
        )
        counts = {group.group_name: count for group, count in self._launched().items()}
        with suppress(RuntimeError):  # the store's host may be gone
            departure = json.dumps([self._channel.exchanges, counts, failure])
            _torch.default_store().set(f"{self._name}-departure", departure)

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
        self._report(f"{type(error).__name__}:{error}")

    def report_collective(self, collective: str, error: BaseException) -> None:
        remedy = "Start the job again"
        if reports_out_of_memory(error, refused=False):
            remedy += ", and leave NCCL more memory with Policy(keep_free=...) or a lower budget"
        text = (
            f"{collective} failed on rank {dist.get_rank()}. {_CONSEQUENCE} {remedy}. The cause "
            f"was {type(error).__name__}: {error}"
        )
        self.report(CollectiveFailed(text))

    def _report(self, failure: str) -> None:
        """The first rank's report counts, since the others' errors follow from it."""
        if self._name and not self._failure:
            with suppress(RuntimeError):  # the store's host may be gone
                store = _torch.default_store()
                failure = store.compare_set(f"{self._name}-failure", "", failure).decode()
        self._abort(failure)

    def _launched(self) -> dict[Any, int]:
        """Each group's collectives since `restart_count`."""
        counts = _torch.collective_counts().items()
        return {group: count - self._counts_before.get(group, 0) for group, count in counts}

    def _error(self) -> Exception:
        kind, _, text = self._failure.partition(":")
        return RankDoesNotFit(text) if kind == DoesNotFit.__name__ else CollectiveFailed(text)

    def _poll(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            if self._is_in_step:
                self._look()
                self._look_for_departure()

    def _read(self, key: str) -> str:
        with suppress(RuntimeError):
            if not self._failure and (store := _torch.default_store()).check([key]):
                return str(store.get(key).decode())
        return ""

    def _look(self) -> None:
        if failure := self._read(f"{self._name}-failure"):
            self._abort(failure)

    def _look_for_departure(self) -> None:
        if not (departure := self._read(f"{self._name}-departure")):
            return
        exchanges, counts, failure = json.loads(departure)
        launched = self._launched().items()  # before the exchanges are read, which only rise
        is_ahead = any(count > counts.get(group.group_name, count) for group, count in launched)
        if is_ahead and self._channel.exchanges == exchanges:
            self._report(failure)

    def _abort(self, failure: str) -> None:
        with self._aborting:
            if not self._failure:
                self._failure = failure
                used = [group for group, count in self._launched().items() if count and self._name]
                _torch.abort_groups(dict.fromkeys([*self._groups, *used]), self._device)
