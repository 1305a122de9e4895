"""What the children of the memory and sensor tests share."""

import contextlib
import sys
import time
import traceback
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


def run_checks(namespace: dict[str, object], *arguments: object) -> None:
    """Runs every `check_*` in one process, as importing torch takes seconds, and reports all."""
    checks = [check for name, check in namespace.items() if name.startswith("check_")]
    assert checks
    failures = 0
    for check in checks:
        try:
            check(*arguments)
        except BaseException:  # pytest's own failures are not Exceptions
            traceback.print_exc()
            failures += 1
    if failures:
        sys.exit(f"{failures} of {len(checks)} checks failed")
