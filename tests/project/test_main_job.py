"""benchmarks/main_job.py on a pretrained SmolLM2-135M. It skips where that cannot be downloaded."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.timeout(900)

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "main_job.py"


@pytest.fixture(scope="module")
def arguments():
    from huggingface_hub import snapshot_download

    try:
        files = ["*.json", "model.safetensors"]
        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    except Exception as error:
        pytest.skip(f"no pretrained weights: {error}")
    return ["--model", folder, "--budgets", "ample,split,offload"]


def exhaustive(precision):
    return pytest.param(precision, marks=pytest.mark.exhaustive)


def report_of(done, precision):
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    (report,) = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    assert report["precision"] == precision
    ample, split, offloaded = report["steps"]
    assert split["pieces"] > ample["pieces"] and not split["savings"]
    assert {"stream weights", "offload gradients and state"} & set(offloaded["savings"])
    return report


@pytest.mark.parametrize("precision", ["bf16", exhaustive("fp16")])
def test_its_values_match_on_the_cpu(arguments, precision):
    # With fewer tokens the gradients set the peak, and splitting cannot lower it.
    options = "--samples", "8", "--width", "72", "--precisions", precision
    done = subprocess.run(
        [sys.executable, SCRIPT, *arguments, *options], capture_output=True, text=True
    )
    report = report_of(done, precision)
    assert report["steps"][0]["loss"] < 5  # random weights give 10.8
    ours, plain = (report["distance_from_float64"][key] for key in ("vramgov", "plain"))
    assert all(ours[name] <= 2 * plain[name] for name in plain)
    assert plain["gradients 1"] < 0.2  # so the float64 run is the same job


@pytest.mark.parametrize("precision", [exhaustive("bf16"), "fp16"])
def test_it_runs_on_the_dry_run_gpu_without_a_race(make_gpu, arguments, precision):
    card = make_gpu(memory="8GiB", host_memory="16GiB")
    options = "--device", "cuda", "--precisions", precision
    done = card.run_python(SCRIPT, *arguments, *options, check=False)
    assert report_of(done, precision)["races"] == 0
