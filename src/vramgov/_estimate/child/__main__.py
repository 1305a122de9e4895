"""Estimates the model of the request in a folder, and writes its answers there."""

import gc
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import warnings
from functools import partial
from pathlib import Path

from ..request import EstimateRequest
from ..result import with_our_remedy
from .config import read_config
from .failures import message_for, send


def main(folder: Path) -> None:
    request: EstimateRequest = pickle.loads((folder / "request").read_bytes())
    config = read_config(request.name) if request.source == "transformers" else {}

    import torch

    from . import answers, kernels, setup
    from .estimator import ModelEstimator
    from .recorder import AllocationRecorder
    from .step_benchmark import StepBenchmark

    answers.require_cuda_build()
    if request.on_real_gpu:
        gc.enable()
        send(folder, {"fields": next(StepBenchmark(request, config).answers())})
        return
    kernels.prepare()
    recorder = AllocationRecorder()
    benchmark = partial(StepBenchmark, request, config, recorder.values)
    trial = benchmark() if request.budget else None
    estimator = trial if trial and request.is_bench else ModelEstimator(recorder, request, config)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of torch
    if request.job().lora_rank:
        setup.import_lora()
    gc.freeze()  # or each run's collection would go through all that the imports made
    gc.enable()
    began = time.perf_counter()
    seconds: list[float] = []
    for fields in estimator.answers():
        seconds.append(time.perf_counter() - began)
        searched = seconds[-2] if "longest_sequence" in fields else seconds[-1]
        timings = {
            "run": seconds[0],
            "searches": searched - seconds[0],
            "longest_sequence": seconds[-1] - searched,
        }
        send(folder, {"fields": fields | {"seconds": timings}})
    if not isinstance(estimator, ModelEstimator):
        return
    estimator.release()
    job, gpu = request.job(), request.card()
    if trial:
        wrapped = trial.run("wrap", request.budget)
    elif gpu and fields.get("remedies") is not None and not job.parallel:
        try:
            wrapped = benchmark().within(gpu.usable_bytes)
        except Exception as error:  # which must not cost the answer
            wrapped = {"fits": None, "way": "wrap", "cause": message_for(error)["error"]}
    else:
        return
    timings["governed"] = time.perf_counter() - began - seconds[-1]
    send(folder, {"fields": with_our_remedy(fields, wrapped, request) | {"seconds": timings}})


def _end_with_parent(folder: Path) -> None:
    sys.stdin.buffer.read()
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    gc.disable()
    warnings.simplefilter("ignore")
    place = Path(os.environ["VRAMGOV_ESTIMATE"])
    if "--watch-stdin" in sys.argv:
        threading.Thread(target=_end_with_parent, args=[place], daemon=True).start()
    try:
        main(place)
    except (Exception, SystemExit) as failure:
        send(place, message_for(failure))
    os._exit(0)
