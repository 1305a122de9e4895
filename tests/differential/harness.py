"""Runs a program twice through an interface, and judges the run under vramgov."""

import dataclasses
import functools
import importlib
import itertools
import math

import vramgov
from differential import conditions, loops
from differential.conditions import BUDGET, CAPPED, LATE, OFFLOAD, PLENTY, RECOMPUTE, TIGHT
from differential.recording import record
from differential.values import differences

_GOVERNED = PLENTY, CAPPED, BUDGET, TIGHT, LATE
FRAMEWORKS = "trainer", "lightning", "accelerate"
#: "x2" accumulates the gradients of two batches.
INTERFACES = {
    "step": _GOVERNED,
    "wrap": (PLENTY, OFFLOAD, RECOMPUTE, BUDGET, LATE),
    "map": _GOVERNED,
    **{f"{name}{suffix}": _GOVERNED for name in FRAMEWORKS for suffix in ("", "_x2")},
}
# What does not depend on the numbers that were drawn for each sample.
_UNDRAWN = "observed", "printed", "files", "batch"

# Of plain PyTorch's peak. Two halves take more, and the batches are a third full.
_TRIMMED_SHARE = 0.5


def can_run(program, interface):
    family = interface.removesuffix("_x2")
    if family in program.without or (family == "map" and (program.needs_grad or program.raises)):
        return False
    return not program.only or family in program.only


def _driver(program, interface):
    if interface in ("step", "wrap", "map"):
        return {"step": loops.step, "wrap": loops.wrap, "map": loops.evaluate}[interface]
    frameworks = importlib.import_module("differential.frameworks")  # it takes seconds
    family = interface.removesuffix("_x2")
    drive = {
        "trainer": frameworks.trainer,
        "lightning": functools.partial(frameworks.fit, validates=not program.needs_grad),
        "accelerate": frameworks.accelerated,
    }[family]
    return functools.partial(drive, accumulation=1 if family == interface else 2)


def run_plain(program, interface, seed):
    return record(program, seed, _driver(program, interface), is_plain=True)


_cached_plain = functools.lru_cache(maxsize=2)(run_plain)


def reference(program, interface, seed):
    return _cached_plain(program, "step" if interface == "wrap" else interface, seed)


def check(program, interface, condition, seed):
    """Returns the faults, as sentences, and the run under vramgov."""
    if interface.endswith("_x2") and condition.first_step:
        condition = dataclasses.replace(condition, first_step=1)  # within the first update
    plain, drive = reference(program, interface, seed), _driver(program, interface)
    assert bool(plain.error) == program.raises, plain.traceback or "plain PyTorch did not raise"

    def governed(recorder):
        drive(recorder, conditions.Memory(condition, plain, recorder.held_bytes))

    ours = record(program, seed, governed, is_plain=False)
    return judge(program, interface, condition, ours, plain), ours


def judge(program, interface, condition, ours, plain):
    faults = [*_value_faults(program, interface, condition, ours, plain)]
    if ours.error or plain.error:
        faults += _error_faults(program, interface, condition, ours, plain)
    elif interface not in ("wrap", "map"):  # a map that is not split does not fit
        faults += _split_faults(program, interface, condition, ours, plain)
    return faults


def _value_faults(program, interface, condition, ours, plain):
    """Those of the first step that differs, since the later ones follow from them."""
    is_whole = ours.splits and all(split.micro_batches == 1 for split in ours.splits)
    # A run that ends early, or validates, may have split batches that it has not reported.
    is_whole = condition is PLENTY or (is_whole and interface in ("step", "wrap"))
    pairs = [
        (f"step {index}", *pair)
        for index, pair in enumerate(zip(ours.steps, plain.steps, strict=False))
    ]
    if not ours.error and not plain.error:
        pairs.append(("afterwards", ours.afterwards, plain.afterwards))
        if len(ours.steps) != len(plain.steps):
            return [f"it took {len(ours.steps)} steps, and plain PyTorch {len(plain.steps)}"]
    for name, actual, expected in pairs:
        if (program.draws and not is_whole) or (ours.has_tiled_dropout and condition.share):
            found = _drawn_differences(actual, expected, program.tolerance, name)
        else:
            found = differences(actual, expected, program.tolerance, name)
        if found := [*itertools.islice(found, 8)]:
            return found
    return []


def _drawn_differences(actual, expected, tolerance, name):
    for key in expected.keys() - {"generators"}:
        limit = tolerance if key in _UNDRAWN else math.inf
        yield from differences(actual.get(key), expected[key], limit, f"{name}/{key}")


def _error_faults(program, interface, condition, ours, plain):
    step = len(ours.steps)
    if plain.error and (not ours.error or step > len(plain.steps)):
        return [f"plain PyTorch raises at step {len(plain.steps)}, and vramgov went on"]
    if plain.error and step == len(plain.steps) and issubclass(ours.error, plain.error):
        return []
    if not issubclass(ours.error, vramgov.Error):
        return [f"step {step} crashed:\n{ours.traceback}"]
    if not condition.is_pressure:
        return [f"step {step} was refused with plenty of memory:\n{ours.traceback}"]
    must_finish = program.splits or program.trims or (program.finishes and interface != "map")
    if must_finish and interface != "wrap":
        return [f"step {step} was refused, and this program must finish:\n{ours.message}"]
    if len(ours.message.split()) < 5:
        return [f"the refusal of step {step} names no cause: {ours.message!r}"]
    if program.writes_weights:
        return []
    before, after = ours.weights_before_error, ours.weights_after_error
    return [*differences(after, before, 0.0, f"after the refusal of step {step}, weights")][:3]


def _split_faults(program, interface, condition, ours, plain):
    """The first step of a condition may be the one that shows that the function can be split."""
    must_split = program.splits and condition.name in (CAPPED.name, BUDGET.name, LATE.name)
    if not (must_split or program.trims):
        return []
    settled = [split for split in ours.splits if split.first_step > condition.first_step]
    faults = [] if settled else [f"{interface} reported nothing about its micro-batches"]
    for split in settled:
        where = f"step {split.first_step}"
        if split.micro_batches < 2:
            faults.append(f"{where} was not {'split' if must_split else 'trimmed'}: {split.note}")
        elif split.has_savings:
            faults.append(f"{where} used savings, though splitting is enough: {split.note}")
        elif condition.is_capped and split.largest > conditions.MAX_MICRO_BATCH:
            faults.append(f"{where} had a micro-batch of {split.largest}: {split.note}")
        elif program.trims and (split.peak_bytes or 0) > _TRIMMED_SHARE * plain.peak_bytes:
            faults.append(f"{where} took the memory of untrimmed micro-batches: {split.note}")
    return faults
