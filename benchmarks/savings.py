"""Memory against step time under `wrap`, beside its peers, and how well peaks are foreseen.

It writes an SVG too. Without a GPU, what needs one runs on the dry-run GPU, for memory alone.
"""

import gc
import importlib.util
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import dense_tokens, gpt2, plain_step, seconds

import vramgov
from vramgov import _core, _memory, dryrun
from vramgov._savings.saver import saver_of

MIB = 2**20
ROUNDS = 3
PLOT = Path("build/savings.svg")
ACTIVATION_BUDGETS = (1.0, 0.5, 0.25)


class Point(NamedTuple):
    peak_bytes: int
    seconds: float
    predicted_bytes: int | None


def measure(device: str, **way: Any) -> Point:
    """`way` may have `checkpoints`, `offloads`, an `activation_budget` or a `budget`."""
    torch.compiler.reset()
    gc.collect()
    on_gpu = device == "cuda"
    sizes = {} if on_gpu else {"n_layer": 8, "n_embd": 256, "n_head": 4, "vocab_size": 16384}
    model = gpt2(device, use_cache=False, **sizes)
    batch = dense_tokens(8, 512 if on_gpu else 192, model.config.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters())
    if way.get("checkpoints"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if way.get("offloads"):
        from torchao.optim import CPUOffloadOptimizer

        options = {"offload_gradients": True, "fused": True}
        optimizer = CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, **options)
    if "activation_budget" in way:
        torch._functorch.config.activation_memory_budget = way["activation_budget"]
        model.compile()
    if "budget" in way:
        vramgov.wrap(model, optimizer, way["budget"])
    memory, times = _memory.attach(torch.device(device)), []
    for _ in range(2 + ROUNDS):
        optimizer.zero_grad()
        memory.restart_peak()
        times.append(seconds(lambda: plain_step(model, optimizer, batch), device))
    peak_bytes, plan = memory.usage().peak_bytes, vramgov.plan_of(model)
    vramgov.unwrap(model)
    # Hooks on the parameters make a cycle that the collector cannot see.
    for one in model.parameters():
        one.data, one.grad = one.new_empty(0), None
    return Point(peak_bytes, min(times[2:]), plan and plan.peak_bytes)


def compare(device: str) -> dict[str, Point]:
    memory = _memory.attach(torch.device(device))
    memory.open(None)  # so that every side has the CPU's arena
    points = {"plain": measure(device), "checkpointing": measure(device, checkpoints=True)}
    for share in () if dryrun.active() else ACTIVATION_BUDGETS:
        points[f"torch.compile, budget {share}"] = measure(device, activation_budget=share)
    if device == "cuda" and importlib.util.find_spec("torchao"):
        points["torchao's offload"] = measure(device, offloads=True)
        points["torchao's offload, checkpointing"] = measure(
            device, offloads=True, checkpoints=True
        )
    overhead_bytes = memory.supply().overhead_bytes
    theirs = points["checkpointing"].peak_bytes
    budgets = {
        "at checkpointing's peak": theirs + overhead_bytes,
        "at half of that": theirs // 2 + overhead_bytes,
        "with no budget": None,
        'with "min"': "min",
    }
    points |= {f"wrap {name}": measure(device, budget=one) for name, one in budgets.items()}
    memory.close()
    return points


def planning_seconds() -> float:
    """The slowest of five budgets, for 200 blocks whose batch may be split."""
    blocks = (torch.nn.TransformerEncoderLayer(128, 2, 256) for _ in range(200))
    model = torch.nn.Sequential(*blocks)
    vramgov.wrap(model, torch.optim.AdamW(model.parameters()))
    model(torch.rand(16, 16, 128)).sum().backward()
    saver = saver_of(model)
    situation = saver.situation(_core.UNLIMITED)
    situation.samples, situation.fewest_samples, situation.other_bytes = 16, 1, 0
    plain_bytes, times = saver.planner.plan(situation, _core.Aim.fit).peak_bytes, []
    for percent in (90, 60, 30, 10, 3):
        situation.room_bytes = plain_bytes * percent // 100
        plan = partial(saver.planner.plan, situation, _core.Aim.fit)
        times.append(min(seconds(plan, "cpu") for _ in range(ROUNDS)))
    vramgov.unwrap(model)
    return max(times)


def show(points: dict[str, Point], has_times: bool) -> None:
    columns = ["Way", "Peak", "Predicted", "Step", "Added"][: 5 if has_times else 3]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name, (peak_bytes, step, predicted_bytes) in points.items():
        error = f"{predicted_bytes / peak_bytes - 1:+.1%}" if predicted_bytes else ""
        added = step / points["plain"].seconds - 1
        cells = [name, f"{peak_bytes / MIB:,.0f} MiB", error, f"{step:.2f} s", f"{added:+.0%}"]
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
        if found := sorted(one for name, one in timed.items() if name.startswith(family)):
            peaks, steps = [one.peak_bytes / MIB for one in found], [one.seconds for one in found]
            axes.plot(peaks, steps, marker=marker, color=colour, label=family)
    axes.set(title=device.upper(), xlabel="peak, MiB", ylabel="step, s", xlim=0, ylim=0)
    axes.legend()
    for axes in others:
        for name, one in reversed(untimed.items()):
            colour = next(it for family, it in colours.items() if name.startswith(family))
            axes.barh(name, one.peak_bytes / MIB, color=colour)
        axes.set(title="dry-run GPU", xlabel="peak, MiB")
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, metadata={"Date": None})


def main(device: str) -> None:
    # The sides cannot take turns, since a budget covers the process, and a machine's speed drifts.
    first, second, untimed = compare(device), compare(device), {}
    timed = {name: min(one, second[name], key=lambda it: it.seconds) for name, one in first.items()}
    show(timed, has_times=True)
    print(f"\nPlanning 200 blocks takes {planning_seconds() * 1e3:.1f} ms at most.")
    print("memscale is not run: its licence forbids using it to develop a competing product.")
    sweep = [sys.executable, str(Path(__file__).with_name("savings_sweep.py"))]
    if device == "cuda":
        plot(device, timed, untimed)
        torch.cuda.empty_cache()
        subprocess.run(sweep, check=True)
        return
    print("torchao's offload needs CUDA, and torch.compile needs Triton there.")
    print("\nOn the dry-run GPU:\n", flush=True)
    with dryrun.Card("80GiB") as card:
        done = card.run([sys.executable, __file__], check=True, stdout=subprocess.PIPE, text=True)
        untimed = {
            name: Point(*one) for name, one in json.loads(done.stdout.splitlines()[-1]).items()
        }
        show(untimed, has_times=False)
        plot(device, timed, untimed)
        print(flush=True)
        card.run(sweep, check=True)


if __name__ == "__main__":
    print(json.dumps(compare("cuda")))
