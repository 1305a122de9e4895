"""Memory against step time under `wrap`, beside its peers, and how well peaks are foreseen.

It writes an SVG too. Without a GPU, what needs one runs on the dry-run GPU, for memory alone.
"""

import gc
import importlib.util
import json
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from subprocess import PIPE
from typing import Any, NamedTuple

import torch
from common import dense_tokens, gpt2, plain_step, seconds

import vramgov
from vramgov import _core, _memory, dryrun
from vramgov._savings.executor import executor_of

MIB = 2**20
ROUNDS = 7
SIDE_BY_SIDE = 3
PLOT = Path("build/savings.svg")
ACTIVATION_BUDGETS = (1.0, 0.5, 0.25)


class Point(NamedTuple):
    peak_bytes: int
    seconds: float
    cpu_seconds: float  # which other processes do not lengthen
    predicted_bytes: int | None


class Way:
    """`options` may have `checkpoints`, `offloads`, an `activation_budget` or a `budget`."""

    def __init__(self, device: str, **options: Any) -> None:
        self._device, on_gpu = device, device == "cuda"
        self._memory = _memory.attach(torch.device(device))
        sizes = {} if on_gpu else {"n_layer": 8, "n_embd": 256, "n_head": 4, "vocab_size": 16384}
        self._model = model = gpt2(device, use_cache=False, **sizes)
        self._batch = dense_tokens(8, 512 if on_gpu else 192, model.config.vocab_size)
        self._optimizer = torch.optim.AdamW(model.parameters())
        if options.get("checkpoints"):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if options.get("offloads"):
            from torchao.optim import CPUOffloadOptimizer

            settings = {"offload_gradients": True, "fused": True}
            self._optimizer = CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, **settings)
        if "activation_budget" in options:
            torch._functorch.config.activation_memory_budget = options["activation_budget"]
            model.compile()
        if "budget" in options:
            budget = options["budget"]
            if isinstance(budget, int):
                budget += self._memory.supply().overhead_bytes
            vramgov.wrap(model, self._optimizer, budget)
        self.step()

    def step(self) -> Point:
        self._optimizer.zero_grad()
        self._memory.restart_peak()
        began = time.process_time()
        step = seconds(partial(plain_step, self._model, self._optimizer, self._batch), self._device)
        cpu, plan = time.process_time() - began, vramgov.plan_of(self._model)
        return Point(self._memory.usage().peak_bytes, step, cpu, plan and plan.peak_bytes)

    def close(self) -> None:
        vramgov.unwrap(self._model)
        # Hooks on the parameters make a cycle that the collector cannot see.
        for parameter in self._model.parameters():
            parameter.data, parameter.grad = parameter.new_empty(0), None


class Child:
    """A `Way` in a process of its own, since a budget covers the process."""

    def __init__(self, device: str, **options: Any) -> None:
        command = [sys.executable, __file__, device, json.dumps(options)]
        self._process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        self.peak_bytes = self.step().peak_bytes

    def step(self) -> Point:
        print(file=self._process.stdin, flush=True)
        return Point(*json.loads(self._process.stdout.readline()))

    def close(self) -> None:
        self._process.communicate()


def serve(device: str, options: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    _memory.attach(torch.device(device)).open(None)  # so that every side has the CPU's arena
    way = Way(device, **json.loads(options))
    for _ in sys.stdin:
        print(json.dumps(way.step()), file=answers, flush=True)


def other_ways(device: str, checkpointing_bytes: int) -> dict[str, dict[str, Any]]:
    ways: dict[str, dict[str, Any]] = {
        "wrap at checkpointing's peak": {"budget": checkpointing_bytes},
        "wrap at half of that": {"budget": checkpointing_bytes // 2},
        "wrap with no budget": {"budget": None},
        'wrap with "min"': {"budget": "min"},
    }
    for share in () if dryrun.active() else ACTIVATION_BUDGETS:
        ways[f"torch.compile, budget {share}"] = {"activation_budget": share}
    if device == "cuda" and importlib.util.find_spec("torchao"):
        ways["torchao's offload"] = {"offloads": True}
        ways["torchao's offload, checkpointing"] = {"offloads": True, "checkpoints": True}
    return ways


def take_turns(plain: Child, others: dict[str, Child]) -> dict[str, Point]:
    """A machine's speed drifts, so the times are in plain steps of the same round."""
    rounds = [[child.step() for child in (plain, *others.values())] for _ in range(ROUNDS)]
    for other in others.values():
        other.close()
    return {
        name: rounds[-1][place]._replace(
            seconds=median(points[place].seconds / points[0].seconds for points in rounds),
            cpu_seconds=median(
                points[place].cpu_seconds / points[0].cpu_seconds for points in rounds
            ),
        )
        for place, name in enumerate(others, 1)
    }


def timed_points(device: str) -> dict[str, Point]:
    plain, others = Child(device), {"checkpointing": Child(device, checkpoints=True)}
    points = {"plain": plain.step()._replace(seconds=1.0, cpu_seconds=1.0)}
    for name, options in other_ways(device, others["checkpointing"].peak_bytes).items():
        if len(others) == SIDE_BY_SIDE:
            points, others = points | take_turns(plain, others), {}
        others[name] = Child(device, **options)
    points |= take_turns(plain, others)
    plain.close()
    return points


def untimed_points() -> dict[str, Point]:
    def measure(**options: Any) -> Point:
        gc.collect()
        with closing(Way("cuda", **options)) as way:
            return way.step()

    points = {"plain": measure(), "checkpointing": measure(checkpoints=True)}
    ways = other_ways("cuda", points["checkpointing"].peak_bytes)
    return points | {name: measure(**options) for name, options in ways.items()}


def planning_seconds() -> float:
    """The slowest of five budgets, for 200 blocks whose batch may be split."""
    blocks = (torch.nn.TransformerEncoderLayer(128, 2, 256) for _ in range(200))
    model = torch.nn.Sequential(*blocks)
    vramgov.wrap(model, torch.optim.AdamW(model.parameters()))
    model(torch.rand(16, 16, 128)).sum().backward()
    executor = executor_of(model)
    situation = executor.situation(_core.UNLIMITED)
    situation.samples, situation.fewest_samples, situation.other_bytes = 16, 1, 0
    plain_bytes, times = executor.planner.plan(situation, _core.Aim.fit).peak_bytes, []
    for percent in (90, 60, 30, 10, 3):
        situation.room_bytes = plain_bytes * percent // 100
        plan = partial(executor.planner.plan, situation, _core.Aim.fit)
        times.append(min(seconds(plan, "cpu") for _ in range(ROUNDS)))
    vramgov.unwrap(model)
    return max(times)


def show(points: dict[str, Point], has_times: bool) -> None:
    columns = ["Way", "Peak", "Predicted", "Added time", "Added CPU time"][: 5 if has_times else 3]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name, (peak_bytes, step, cpu, predicted_bytes) in points.items():
        error = f"{predicted_bytes / peak_bytes - 1:+.1%}" if predicted_bytes else ""
        cells = [name, f"{peak_bytes / MIB:,.0f} MiB", error, f"{step - 1:+.0%}", f"{cpu - 1:+.0%}"]
        print("|", " | ".join(cells[: len(columns)]), "|", flush=True)


def plot(device: str, timed: dict[str, Point], untimed: dict[str, Point]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(10 if untimed else 6, 3.2), layout="tight")
    axes, *others = figure.subplots(1, 1 + bool(untimed), squeeze=False)[0]
    colours = {
        "wrap": "C0",
        "plain": "k",
        "checkpointing": "C3",
        "torch.compile": "C2",
        "torchao": "C1",
    }
    for (family, colour), marker in zip(colours.items(), "os^Dv", strict=True):
        if found := sorted(point for name, point in timed.items() if name.startswith(family)):
            peaks = [point.peak_bytes / MIB for point in found]
            steps = [point.cpu_seconds if device == "cpu" else point.seconds for point in found]
            axes.plot(peaks, steps, marker=marker, color=colour, label=family)
    axes.set(
        title=device.upper(), xlabel="peak, MiB", ylabel="time, in plain steps", xlim=0, ylim=0
    )
    axes.legend()
    for axes in others:
        for name, point in reversed(untimed.items()):
            colour = next(shade for family, shade in colours.items() if name.startswith(family))
            axes.barh(name, point.peak_bytes / MIB, color=colour)
        axes.set(title="dry-run GPU", xlabel="peak, MiB")
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, metadata={"Date": None})


def main(device: str) -> None:
    timed, untimed = timed_points(device), {}
    show(timed, has_times=True)
    print(f"\nPlanning 200 blocks takes {planning_seconds() * 1e3:.1f} ms at most.")
    print("memscale is not run: its licence forbids using it to develop a competing product.")
    sweep = [sys.executable, str(Path(__file__).with_name("savings_sweep.py"))]
    if device == "cuda":
        plot(device, timed, untimed)
        torch.cuda.empty_cache()
        subprocess.run(sweep, check=True)
        return
    print(flush=True)
    subprocess.run([sys.executable, Path(__file__).with_name("savings_overhead.py")], check=True)
    print("\ntorchao's offload needs CUDA, and torch.compile needs Triton there.")
    print("\nOn the dry-run GPU:\n", flush=True)
    with dryrun.Card("80GiB") as card:
        done = card.run([sys.executable, __file__], check=True, stdout=PIPE, text=True)
        untimed = {
            name: Point(*fields)
            for name, fields in json.loads(done.stdout.splitlines()[-1]).items()
        }
        show(untimed, has_times=False)
        plot(device, timed, untimed)
        print(flush=True)
        card.run(sweep, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(*sys.argv[1:])
    else:
        print(json.dumps(untimed_points()))
