"""The pytest plugin of `make gpu-check`. It selects one part of the tests, chooses how many run at
a time, and prints each failure when it happens."""

import functools
import os
import re
from pathlib import Path

import pytest

from support.processes import worker_of

CUDA, LIMITS_ALONE, OTHERS_ALONE, TRAINING, REST = PARTS = range(1, 6)
_GPU_BYTES_A_WORKER = 8 << 30
_HOST_BYTES_A_WORKER = 8 << 30


@functools.cache
def _trains_on_the_gpu(path: Path) -> bool:
    return bool(re.search(r"^from support\.training\b", path.read_text(), re.MULTILINE))


def part_of(item: pytest.Function) -> int:
    if item.get_closest_marker("whole_gpu"):
        return LIMITS_ALONE if item.path.parent.name in ("memory", "launch") else OTHERS_ALONE
    if item.get_closest_marker("alone"):
        return OTHERS_ALONE
    if "make_gpu" in item.fixturenames or (worker_of(item) and worker_of(item).card is not None):
        return CUDA
    return TRAINING if _trains_on_the_gpu(item.path) else REST


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu-part", type=int, choices=PARTS, default=CUDA)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    part = config.getoption("gpu_part")
    config.hook.pytest_deselected(items=[item for item in items if part_of(item) != part])
    items[:] = [item for item in items if part_of(item) == part]


def pytest_xdist_auto_num_workers(config: pytest.Config) -> int:
    part = config.getoption("gpu_part")
    if part in (LIMITS_ALONE, OTHERS_ALONE):
        return 0
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    workers = min(len(os.sched_getaffinity(0)) * 3 // 4, host_bytes // _HOST_BYTES_A_WORKER)
    if part != REST:
        import torch

        gpu_bytes = torch.cuda.get_device_properties().total_memory
        workers = min(workers, round(gpu_bytes / _GPU_BYTES_A_WORKER))
    return max(workers, 1)


class _FailurePrinter:
    """pytest keeps failures for the end, which a run that is cut short never reaches."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_FailurePrinter(config))
