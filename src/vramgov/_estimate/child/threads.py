"""Extends the watch on a script to the threads that it starts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..._dryrun.values.threads import around_threads
from ..values import EstimatedValues


def watch_threads(values: EstimatedValues, on_failure: Callable[[str], None]) -> None:
    """Reports exceptions in threads, which would leave the exit status at 0."""

    @contextmanager
    def watched() -> Iterator[None]:
        try:
            with values:
                yield
        except Exception as error:
            name = threading.current_thread().name
            cause = str(error).strip().partition("\n")[0][:200]
            on_failure(f"The thread {name} failed: {type(error).__name__}: {cause}")
            raise

    around_threads(watched)
