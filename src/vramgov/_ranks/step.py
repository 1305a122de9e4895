"""Makes the gradients of all ranks' batches."""

from collections.abc import Callable
from typing import Any

from .._batch import Batch
from .._engine import Engine
from .._step import Outcome
from .._update import Update
from .team import Team


class _Guarded:
    def __init__(self, team: Team, function: Callable[[Any], Any]) -> None:
        self._team, self._function = team, function
        self.func = getattr(function, "func", function)  # which the engine knows a function by

    def __call__(self, piece: Any) -> Any:
        return self._team.guard(self._function, piece)


def run_together(
    team: Team, engine: Engine, update: Update, batch: Batch, function: Callable[[Any], Any]
) -> Outcome:
    def finish(limit_bytes: int) -> None:
        update.secure(limit_bytes)
        team.conclude()

    def attempt() -> Outcome:
        with team.apart():
            return engine.run(batch, _Guarded(team, function), finish)

    outcome = team.run(attempt)
    if team.weighing is not None:
        team.weighing.join(outcome.output)
    # Outside the try, which one rank alone must not repeat any more.
    return outcome._replace(finished=update.clip())
