"""The pytest plugin of `make gpu-check`. It selects one part of the tests, chooses how many run at
a time, and prints each failure when it happens."""

import functools
import os
import re
from pathlib import Path

import pytest

CUDA, LIMITS_ALONE, OTHERS_ALONE, TRAINING, REST = PARTS = range(1, 6)
# What `alone` means for RAM: these fill the GPU, or watch what is free on it or who uses it.
ALONE_ON_THE_GPU = {
    LIMITS_ALONE: (
        "memory/test_memory_cuda.py::test_beneath_the_caching_allocator",
        "memory/test_memory_cuda.py::test_falling_back_on_torchs_own_cap",
        "memory/test_limits.py::test_on_the_card",
        "launch/test_hold.py::test_it_holds_without_torch_and_leaves_nothing_behind",
        "launch/test_hold.py::test_it_waits_for_a_neighbour_and_lets_go_when_its_time_is_over",
        "launch/test_hold.py::test_a_job_takes_over_within_its_budget_and_one_that_fails_early_does_not",
        "launch/test_hold.py::test_a_greedy_neighbour_gets_nothing_in_100_hand_overs",
        "launch/test_run.py::test_a_job_of_12_gib_runs_under_8_and_4_5_and_fails_under_8_and_3",
        "launch/test_run.py::test_another_allocator_ends_the_job_even_if_it_catches_everything",
        "launch/test_restart.py::test_the_reservation_is_kept_between_lives",
        "cli/test_doctor.py::test_the_features_of_a_card_work",
        "cli/test_doctor.py::test_it_leaves_a_hold_alone",
        "launch/test_run_journal.py::test_a_plain_program_is_recorded_and_its_death_explained",
        "launch/test_run_journal.py::test_a_governor_under_run_journals_there_and_survives_a_kill",
        "launch/test_run_journal.py::test_top_shows_cards_processes_and_holds",
    ),
    OTHERS_ALONE: (
        "engine/test_cuda_governor.py::test_the_training_tests_pass_on_the_card",
        "cli/test_demo.py::test_the_demo_on_a_card",
        "estimate/test_estimate.py::test_an_estimate_against_the_card",
        "telemetry/test_autopsy.py::test_does_not_fit_says_where_what_who_and_what_would",
        "savings/test_governor_savings.py::test_the_run_leaves_the_card_to_a_neighbour_and_comes_back",
        "telemetry/test_journal.py::test_a_step_that_waits_is_sampled_and_can_be_changed",
        "launch/test_restart.py::test_chaos_is_seeded_and_its_neighbour_is_real",
    ),
}
_GPU_BYTES_A_WORKER = 8 << 30
_HOST_BYTES_A_WORKER = 8 << 30


@functools.cache
def _trains_on_the_gpu(path: Path) -> bool:
    return bool(re.search(r"^from support\.training\b", path.read_text(), re.MULTILINE))


def part_of(item: pytest.Function) -> int:
    for part, names in ALONE_ON_THE_GPU.items():
        if f"{item.path.parent.name}/{item.path.name}::{item.originalname}" in names:
            return part
    if item.get_closest_marker("alone"):
        return OTHERS_ALONE
    if "make_gpu" in item.fixturenames:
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
    if part in ALONE_ON_THE_GPU:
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
