import contextlib
import gc
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from support.gpu import Gpu

pytest.register_assert_rewrite("support.training", "support.savings_models")
pytest_plugins = ["support.processes"]

# Child processes import from tests/ too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)

# A shell starts background jobs with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def make_gpu():
    """`Gpu(...)`, for a test that starts a program on a particular card."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Gpu(**options)))


@pytest.fixture
def gpu(make_gpu):
    """A card of at least 8 GiB."""
    return make_gpu()


_LIVE_BYTES: dict[object, int] = {}


@pytest.fixture(autouse=True)
def _no_garbage() -> None:
    """Tensors that an earlier test has left in cycles would be freed at any moment of this one."""
    memories = getattr(sys.modules.get("vramgov._memory.device"), "_attached", {}).values()
    if any(
        memory.usage().allocated_bytes > _LIVE_BYTES.get(memory, 0) + (1 << 20)
        for memory in memories
    ):
        gc.collect()
        if sys.modules["torch"].cuda.is_initialized():
            time.sleep(0.05)  # until its autograd thread has let go of the last backward pass
            gc.collect()
    _LIVE_BYTES.update({memory: memory.usage().allocated_bytes for memory in memories})


@pytest.fixture(autouse=True)
def _seeded() -> None:
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
