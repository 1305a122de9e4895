"""Runs each item as a process group of its own, and kills that at the item's time limit."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .catalog import Item, SetupError
from .results import Results

_TOOLS = Path(__file__).resolve().parents[1]
_MACHINE = Item("machine", ".machine:describe", 60)
_WARM_UP = Item("warm_up", "", 120)
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


@dataclass(frozen=True)
class _ItemResult:
    status: str
    reason: str
    output: str


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _lacks_bytecode() -> bool:
    """uv installs none, and in a read-only folder every process would compile torch anew."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None or os.path.exists(spec.cached or ""):
        return False
    return sys.dont_write_bytecode or not os.access(Path(spec.origin).parent, os.W_OK)


class Runner:
    def __init__(self, device: str, time_factor: float, results: Results) -> None:
        self._device, self._time_factor, self._results = device, time_factor, results
        self._folder = Path(tempfile.mkdtemp(prefix="vramgov-smoke-"))
        self._lock = threading.Lock()
        self._leaders: set[int] = set()
        self._is_stopped = False
        self.environment = {"OMP_NUM_THREADS": "2", **os.environ, **_ENVIRONMENT}
        self.environment.pop("PYTORCH_ALLOC_CONF", None)  # the items choose
        self.environment.pop("PYTORCH_CUDA_ALLOC_CONF", None)
        if device == "cpu":
            self.environment["CUDA_VISIBLE_DEVICES"] = ""
        if _lacks_bytecode():
            self.environment.pop("PYTHONDONTWRITEBYTECODE", None)
            self.environment["PYTHONPYCACHEPREFIX"] = str(self._folder / "bytecode")

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def warm_up(self) -> None:
        if self._device == "cuda":
            self._launch(_WARM_UP, "smoke.warm_up", lambda _: None)

    def describe_machine(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        outcome = self._launch(_MACHINE, "smoke.child", facts.update)
        if outcome.status != "passed":
            output = outcome.output * (outcome.status != "skipped")
            raise SetupError(f"{outcome.reason}\n{output[-2000:]}".strip())
        return facts

    def run_group(self, items: Sequence[Item], jobs: int) -> None:
        with ThreadPoolExecutor(jobs) as threads:
            try:
                list(threads.map(self._run_item, items))
            except BaseException:
                self._stop()
                raise

    def _stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for leader in self._leaders:
                _kill_group(leader)

    def _run_item(self, item: Item) -> None:
        results, began = self._results, time.monotonic()
        results.begin(item.name, item.limit_seconds * self._time_factor)
        missing = [name for name in item.libraries if importlib.util.find_spec(name) is None]
        if reason := item.skips.get(self._device) or (missing and f"it needs {missing[0]}"):
            outcome = _ItemResult("skipped", reason, "")
        else:
            outcome = self._launch(item, "smoke.child", lambda new: results.record(item.name, new))
        seconds = time.monotonic() - began
        results.end(item.name, outcome.status, outcome.reason, seconds, outcome.output)

    def _launch(self, item: Item, module: str, record: Callable[[Any], None]) -> _ItemResult:
        limit_seconds = item.limit_seconds * self._time_factor
        folder = self._folder / item.name
        folder.mkdir()
        messages, output = folder / "messages", folder / "output"
        messages.touch()
        arguments = item.function, self._device, folder, str(limit_seconds)
        with self._lock, output.open("wb") as log:
            if self._is_stopped:
                return _ItemResult("interrupted", "", "")
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", module, *arguments],
                env=self._environment_of(item, folder),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._leaders.add(process.pid)
        try:
            verdict = _follow(process, messages, time.monotonic() + limit_seconds, record)
            code = process.returncode
        finally:
            with self._lock:
                _kill_group(process.pid)
                self._leaders.remove(process.pid)
            # A process that is stuck in the driver does not die.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        text = output.read_text(errors="replace")
        if code is None:
            return _ItemResult("timed out", f"it was killed after {limit_seconds:g} s", text)
        if code or not verdict:
            status = "interrupted" if self._is_stopped else "failed"
            reasons = verdict.get("reason"), f"its process ended with status {code}"
            return _ItemResult(status, "; ".join(filter(None, reasons)), text)
        return _ItemResult(verdict["status"], verdict["reason"], text)

    def _environment_of(self, item: Item, folder: Path) -> Mapping[str, str]:
        paths = _TOOLS, _TOOLS.parent / "benchmarks", self.environment.get("PYTHONPATH")
        return {
            **self.environment,
            **item.environment,
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            # What a killed item leaves goes with the folder, and the user's caches do not grow.
            "TMPDIR": str(folder),
            "TRITON_CACHE_DIR": str(folder / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        }


def _follow(
    process: "subprocess.Popen[bytes]", path: Path, deadline: float, record: Callable[[Any], None]
) -> dict[str, str]:
    """Passes figures on until the process ends or its time is over. Returns its verdict, if any.
    They come through a file, since a pipe would stay open in the item's own children."""
    verdict: dict[str, str] = {}
    unread = ""
    with path.open() as messages:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            *lines, unread = (unread + messages.read()).split("\n")
            # NaN is not JSON, so it stays text.
            for message in (json.loads(line, parse_constant=str) for line in lines):
                if "figures" in message:
                    record(message["figures"])
                else:
                    verdict = message
            if process.returncode is not None or time.monotonic() > deadline:
                return verdict
