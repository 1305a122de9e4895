"""What the children of the memory and sensor tests share."""

import contextlib
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator

MIB = 1 << 20

_HOST_NEIGHBOUR = """
import sys
for line in sys.stdin:
    held = None
    held = b"x" * int(line)
    print(flush=True)
"""
_CARD_NEIGHBOUR = """
import ctypes as c, sys
cuda, device, context, held = c.CDLL("libcuda.so.1"), c.c_int(), c.c_void_p(), c.c_uint64()
assert cuda.cuInit(0) == cuda.cuDeviceGet(c.byref(device), 0) == 0
assert cuda.cuDevicePrimaryCtxRetain(c.byref(context), device) == 0
assert cuda.cuCtxSetCurrent(context) == 0
for line in sys.stdin:
    if held.value:
        assert cuda.cuMemFree_v2(held) == 0
        held.value = 0
    if int(line):
        assert cuda.cuMemAlloc_v2(c.byref(held), c.c_size_t(int(line))) == 0
    print(flush=True)
"""


@contextlib.contextmanager
def neighbour(kind: str, env: dict[str, str] | None = None) -> Iterator[Callable[[int], None]]:
    """A second process on the "host" or the "card". Gives a function that sets what it holds."""
    code = {"host": _HOST_NEIGHBOUR, "card": _CARD_NEIGHBOUR}[kind]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=env, text=True, **pipes) as process:

        def hold(size_bytes: int) -> None:
            print(size_bytes, file=process.stdin, flush=True)
            assert process.stdout.readline(), "the neighbour died"

        hold(0)
        yield hold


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
