"""What the memory and sensor tests share."""

import contextlib
import time
from collections.abc import Callable, Iterator

from vramgov.chaos import Neighbour

MIB = 1 << 20


@contextlib.contextmanager
def neighbour(kind: str, env: dict[str, str] | None = None) -> Iterator[Callable[[int], None]]:
    """A second process on the "host" or the "card". Gives a function that sets what it holds."""
    with Neighbour({"host": None, "card": 0}[kind], env) as process:
        yield process.hold


def eventually(condition: Callable[[], bool]) -> bool:
    """Whether `condition` holds at some try. The deadline only ends a test that has failed."""
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
