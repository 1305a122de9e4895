import gc
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pytest

from vramgov.dryrun import Card

pytest.register_assert_rewrite("support")

# Child processes import from tests/ too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)

# A shell starts background jobs with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

REAL_GPU = os.environ.get("VRAMGOV_TEST_GPU") == "real"
# Torch aborts if Python ends while a real card's autograd thread is letting go of a backward pass.
_LINGER = "\n__import__('time').sleep(0.05)" if REAL_GPU else ""


class Gpu:
    """Where CUDA tests start their children: a dry-run card, or with VRAMGOV_TEST_GPU=real the
    machine's own. Options go to `Card`; they imitate something, so a real GPU skips the test."""

    def __init__(self, **card_options: object) -> None:
        self.real = REAL_GPU
        if self.real and card_options:
            pytest.skip(f"needs a dry-run card with {card_options}")
        self._card = None if self.real else Card(**card_options)

    def environ(self, env: Mapping[str, str] | None = None) -> dict[str, str]:
        """A child's whole environment: ours, the card's, then `env`. It can import from tests/."""
        whole = dict(os.environ) if self._card is None else self._card.environ()
        paths = [str(Path(__file__).parent), whole.get("PYTHONPATH", "")]
        return {**whole, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **(env or {})}

    def run_python(
        self,
        code_or_path: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        *,
        args: Sequence[str] = (),
        check: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a `str` as code or a `Path` as a script. With `check`, it must exit with 0."""
        is_code = isinstance(code_or_path, str)
        program = ["-c", code_or_path + _LINGER] if is_code else [code_or_path]
        done = subprocess.run(
            [sys.executable, *program, *args], env=self.environ(env), capture_output=True, text=True
        )
        if check and done.returncode != 0:
            pytest.fail(f"exit {done.returncode}\n{done.stdout}\n{done.stderr}", pytrace=False)
        return done

    def close(self) -> None:
        if self._card is not None:
            self._card.close()


@pytest.fixture
def make_gpu() -> Iterator[type[Gpu]]:
    """`Gpu(...)`, for a test that needs a particular card. It is closed afterwards."""
    made: list[Gpu] = []

    class Tracked(Gpu):
        def __init__(self, **card_options: object) -> None:
            super().__init__(**card_options)
            made.append(self)

    yield Tracked
    for each in made:
        each.close()


@pytest.fixture
def gpu(make_gpu: type[Gpu]) -> Gpu:
    """A card of at least 8 GiB."""
    return make_gpu()


_LIVE_BYTES: dict[object, int] = {}


@pytest.fixture(autouse=True)
def _no_garbage() -> None:
    """Tensors that an earlier test has left in cycles would be freed at any moment of this one."""
    memories = getattr(sys.modules.get("vramgov._memory.device"), "_attached", {}).values()
    if any(one.usage().allocated_bytes > _LIVE_BYTES.get(one, 0) + (1 << 20) for one in memories):
        gc.collect()
        if sys.modules["torch"].cuda.is_initialized():
            time.sleep(0.05)  # until its autograd thread has let go of the last backward pass
            gc.collect()
    _LIVE_BYTES.update({one: one.usage().allocated_bytes for one in memories})


@pytest.fixture(autouse=True)
def _seeded() -> None:
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
