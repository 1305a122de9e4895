"""Answers Python's questions about tensors that have no values, each way in turn."""

from collections import defaultdict

from ..._trace.calls import Refusal

_MOST_PATHS = 32
_MOST_QUESTIONS = 64
_ENDLESS = "it has too many branches that depend on the values of its tensors"


class Branches:
    """A depth-first search for each parameter. They all advance together."""

    def __init__(self) -> None:
        self._planned: dict[int, list[bool]] = {}
        self._given: dict[int, list[bool]] = defaultdict(list)
        self._finished: set[int] = set()
        self._paths = 1

    @property
    def has_answered(self) -> bool:
        return bool(self._given)

    def answer(self, parameter: int) -> bool:
        planned, given = self._planned.get(parameter, []), self._given[parameter]
        if len(given) == _MOST_QUESTIONS:
            raise Refusal(_ENDLESS)
        given.append(len(given) < len(planned) and planned[len(given)])
        return given[-1]

    def rewind(self) -> None:
        """The next run gets the same answers."""
        self._given.clear()

    def advance(self) -> bool:
        """To paths that have not been taken. False if there are none."""
        self._planned = {}
        for parameter, given in self._given.items():
            if all(given):
                self._finished.add(parameter)
            elif parameter not in self._finished:
                last_no = len(given) - 1 - given[::-1].index(False)
                self._planned[parameter] = [*given[:last_no], True]
        self.rewind()
        self._paths += bool(self._planned)
        if self._paths > _MOST_PATHS:
            raise Refusal(_ENDLESS)
        return bool(self._planned)
