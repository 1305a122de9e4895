"""tools/gpu_smoke.py: its items on the dry-run GPU and the CPU, and how it survives them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from smoke import catalog, runner
from smoke.results import Results

from support.memory_helpers import eventually

SCRIPT = Path(__file__).parents[2] / "tools" / "gpu_smoke.py"
NAMES = [item.name for item in catalog.ITEMS]
NEED_A_REAL_GPU = {"triton", "inductor", "cuda_graphs", "nccl", "cudnn"}
ABOUT_VALUES = {"split_check", "fp16_offloading", "host_step"}


def command(path, *words):
    return [sys.executable, SCRIPT, "-o", path, "--jobs", "1", "--time-factor", "20", *words]


def run(tmp_path, device, names):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    path = tmp_path / "smoke.json"
    done = subprocess.run(command(path, "--device", device, *names), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(path.read_text())
    assert list(found["items"]) == names and f"Total {found['total_seconds']} s" in done.stdout
    for item in found["items"].values():
        assert item["measured_on"] == catalog.LABELS[device]
        assert item["figures"] if item["status"] == "passed" else item["reason"]
    return found


def skipped(found):
    return {name for name, item in found["items"].items() if item["status"] == "skipped"}


@pytest.mark.timeout(900)
def test_on_the_dry_run_gpu(tmp_path):
    found = run(tmp_path, "dry-run", NAMES)
    assert skipped(found) == NEED_A_REAL_GPU | {"split_check"}
    figures = {name: item["figures"] for name, item in found["items"].items()}
    assert found["machine"]["gpu_total_bytes"] == 8 << 30
    assert figures["context"]["after_cudnn"]["context_bytes"] == 300 << 20
    assert figures["neighbour"]["refused_by_driver"]["neighbour_bytes"] > 6 << 30
    assert figures["resume"]["weights_error"] == "not computed"


def test_the_items_that_are_about_values_on_the_cpu(tmp_path):
    found = run(tmp_path, "cpu", [name for name in NAMES if name in ABOUT_VALUES])
    assert not skipped(found) and "gpu" not in found["machine"]
    assert "skipped" in found["items"]["split_check"]["figures"]["tf32"]


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_the_other_items_on_the_cpu(tmp_path):
    found = run(tmp_path, "cpu", [it for it in NAMES if it not in {"neighbour", *ABOUT_VALUES}])
    only_on_gpus = {"attach_expandable", "reserve_spill_expandable", "context", "pinned"}
    assert skipped(found) == NEED_A_REAL_GPU | only_on_gpus


@pytest.mark.alone
def test_beside_a_neighbour_on_the_cpu(tmp_path):
    figures = run(tmp_path, "cpu", ["neighbour"])["items"]["neighbour"]["figures"]
    assert figures["weights_error"] < 1e-5 and "skipped" in figures["refused_by_driver"]


def test_the_time_limits_leave_a_minute_of_five_for_the_build():
    machine = {"cores": 16, "host_available_bytes": 120 << 30, "gpu_free_bytes": 78 << 30}
    total = 0
    for group in catalog.groups():
        ends = [0] * catalog.jobs_for(machine)
        for item in group:
            ends[ends.index(min(ends))] += item.limit_seconds
        total += max(ends)
    assert total <= 240
    assert catalog.jobs_for(machine | {"gpu_free_bytes": 7 << 30}) == 1


def run_faulty(tmp_path, name, limit_seconds=200):
    path = tmp_path / "smoke.json"
    results = Results(path, "CPU")
    with runner.Runner("cpu", 1, results) as processes:
        paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        processes.environment["PYTHONPATH"] = os.pathsep.join(paths)
        processes.run_group([catalog.Item(name, f"project.faulty_items:{name}", limit_seconds)], 1)
    assert results.finish() == 1
    return json.loads(path.read_text())["items"][name]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_crash_keeps_the_figures_before_it_and_leaves_no_process(tmp_path):
    item = run_faulty(tmp_path, "crashes")
    assert item["status"] == "failed" and "Segmentation fault" in item["output"]
    assert eventually(lambda: is_gone(item["figures"]["child"]))


def test_an_item_that_hangs_is_killed(tmp_path):
    assert run_faulty(tmp_path, "hangs", limit_seconds=1)["status"] == "timed out"
    assert not [child for child in psutil.Process().children() if "smoke.child" in child.cmdline()]


def test_a_failed_part_is_not_hidden_by_a_skip_and_stops_no_other(tmp_path):
    item = run_faulty(tmp_path, "fails_in_parts")
    assert item["status"] == "failed" and item["figures"] == {"error": "NaN"}
    assert "first: ZeroDivisionError" in item["reason"] and "second: values" in item["reason"]


def test_stopping_the_script_ends_its_item(tmp_path):
    path = tmp_path / "smoke.json"
    with subprocess.Popen(command(path, "--device", "cpu"), stdout=subprocess.PIPE) as script:
        next(line for line in script.stdout if b"attach: started" in line)
        assert json.loads(path.read_text())["machine"]["cores"]
        assert eventually(psutil.Process(script.pid).children)
        children = psutil.Process(script.pid).children()
        script.send_signal(signal.SIGTERM)
        script.communicate()
    assert script.returncode == 130 and all(is_gone(child.pid) for child in children)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["atach"], "no item is called atach"),
        (["--time-factor", "0"], "not a positive number"),
        (["-o", __file__ + "/smoke.json"], "Cannot write"),
        ([], "No GPU found"),
    ],
)
def test_bad_input_is_named(tmp_path, words, cause):
    done = subprocess.run(
        command(tmp_path / "smoke.json", *words),
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and cause in done.stdout + done.stderr
