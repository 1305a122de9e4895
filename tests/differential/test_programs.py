"""Every program does under vramgov what it does in plain PyTorch.

VRAMGOV_DIFFERENTIAL=full crosses every program with every interface and condition. Otherwise a
sample of the cross runs. VRAMGOV_DIFFERENTIAL_SEED gives other data, weights and samples.
"""

import os
import random

import numpy as np
import pytest

from differential import harness
from differential.conditions import BUDGET, CAPPED, LATE, OFFLOAD, PLENTY, RECOMPUTE, TIGHT
from differential.programs import PROGRAMS
from differential.values import differences

SEED = int(os.environ.get("VRAMGOV_DIFFERENTIAL_SEED", "0"))
IS_FULL = os.environ.get("VRAMGOV_DIFFERENTIAL") == "full"

pytestmark = pytest.mark.filterwarnings("ignore")


def _cases(program):
    cross = [
        (interface, condition)
        for interface, conditions in harness.INTERFACES.items()
        for condition in conditions
        if harness.can_run(program, interface)
    ]
    if IS_FULL:
        return cross
    chance = random.Random(f"{program.name} {SEED}")
    must_split = program.splits or program.trims
    pressures = BUDGET, chance.choice([CAPPED, TIGHT, LATE])
    chosen = {("step", condition) for condition in (PLENTY, *pressures)}
    chosen.add(("wrap", RECOMPUTE if chance.random() < 0.5 else OFFLOAD))
    if program.kind in ("savings", "late_habits"):
        chosen |= {("wrap", RECOMPUTE), ("wrap", BUDGET)}
    elif chance.random() < 0.3:
        chosen.add(("wrap", chance.choice([PLENTY, BUDGET, LATE])))
    if program.kind == "backward":
        chosen.add((f"{chance.choice(harness.FRAMEWORKS)}_x2", chance.choice([PLENTY, CAPPED])))
    if program.trims:
        chosen.add((chance.choice(harness.FRAMEWORKS), PLENTY))
    others = [case for case in cross if case[0] not in ("step", "wrap")]
    if must_split or program.only or chance.random() < 0.4:
        chosen.add(chance.choice(others))
    if not must_split:
        chosen.remove(("step", chance.choice(pressures)))
    return [case for case in cross if case in chosen]


CASES = [
    pytest.param(program, interface, condition, id=f"{program.name}-{interface}-{condition.name}")
    for program in PROGRAMS.values()
    for interface, condition in _cases(program)
]

REFERENCES = [*PROGRAMS.values()][slice(None) if IS_FULL else slice(SEED % 8, None, 8)]


@pytest.mark.parametrize(("program", "interface", "condition"), CASES)
def test_matches_plain_pytorch(program, interface, condition, record_property):
    faults, run = harness.check(program, interface, condition, SEED)
    if run.error and not program.raises:
        record_property("refused", run.message)
    if faults:
        pytest.fail("\n".join([f"{program.kind}.py, seed {SEED}:", *faults]), pytrace=False)


@pytest.mark.parametrize("program", REFERENCES, ids=lambda program: program.name)
def test_is_a_fair_reference(program):
    """It repeats exactly, it learns, and it has activations for a budget to cut."""
    interface = next(name for name in harness.INTERFACES if harness.can_run(program, name))
    interface = "step" if interface == "wrap" else interface
    first, second = (harness.run_plain(program, interface, SEED) for _ in range(2))
    assert bool(first.error) == program.raises, first.traceback
    assert not [*differences(first.steps, second.steps, 0.0)]
    assert first.peak_bytes - first.resting_bytes > 256 << 10
    if interface != "map" and not program.raises:
        weights = [step["weights"] for step in first.steps]
        assert [*differences(weights[0], weights[-1], 1e-6)]
        assert all(np.isfinite(weight.data).all() for weight in weights[-1].values())
