"""Carries the core's meetings between ranks."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from .. import _core, _torch
from .._core import DoesNotFit, Error, Standing, Topic, Turn

_DOING = {Topic.set_up: "making its governor", Topic.save: "saving", Topic.resume: "resuming"}


class RankFailed(Error):
    """Another rank could not go on, so no rank has."""


class RankMismatch(RankFailed):
    """The ranks are doing different things."""

    is_within_step = False


class Restart(Exception):
    """Another rank has given up its try, so this one must too."""


class Channel:
    """It has a gloo group of its own, so it neither waits for a card nor crosses the user's
    collectives, and it takes no memory that a limit could refuse. Ranks that can link up by
    sockets use that only to find each other."""

    def __init__(self, ranks: Sequence[int], like: Any, name: str) -> None:
        """`name` is the same on all ranks, and has never been used."""
        self._ranks, self._like, self._name = sorted(ranks), like, name
        self.rank, self.size = self._ranks.index(dist.get_rank()), len(ranks)
        self._group = _torch.private_group(like, name, self.rank, self.size)
        self._meeting = _core.Consensus(self.size)
        self._said = torch.from_numpy(self._meeting.said())
        self._table = torch.from_numpy(self._meeting.table())
        #: Whether a meeting since `begin` has ended in an error for all.
        self.others_know = False
        #: Gives this rank's wishes for a verdict.
        self.wish: Callable[[], int] = int
        self.granted = 0  # the wishes of all ranks at the last verdict
        self.was_spoiled = False
        self._links: _core.RankLinks | None = None
        if dist.get_backend(like) != "fake":
            self._links = self._link()

    def _link(self) -> _core.RankLinks | None:
        """A job on one host opens no port."""
        patience_seconds = _torch.timeout_of(self._like).total_seconds()
        with self.sharing_failure():
            if (ranks := self._find_on_host()) is None:
                return self._link_on_network(patience_seconds)
        return ranks.answer(patience_seconds)

    def _find_on_host(self) -> _core.LocalRanks | None:
        self.meet(Topic.set_up, -1, [secrets.randbits(52)])
        ranks = _core.LocalRanks(f"ranks-{self.heard(1)[0][0]:.0f}", self.rank, self.size)
        self.meet(Topic.set_up, -2)
        return None if self.any_of(Topic.set_up, -3, [not ranks.call()])[0] else ranks

    def _link_on_network(self, patience_seconds: float) -> _core.RankLinks | None:
        ranks = _core.NetworkRanks(self.rank, self.size)
        self.meet(Topic.set_up, -4, ranks.contact)
        contacts = [[*map(int, row)] for row in self.heard(len(ranks.contact))]
        if self.any_of(Topic.set_up, -5, [not ranks.call(contacts)])[0]:
            return None
        links = ranks.answer(patience_seconds)
        return None if self.any_of(Topic.set_up, -6, [links is None])[0] else links

    def another(self) -> "Channel":
        """For another thread."""
        return Channel(self._ranks, self._like, f"{self._name}+")

    def close(self) -> None:
        """Ranks that still wait for this one get an error."""
        self._group = None
        if self._links:
            self._links.hang_up()

    def meet(
        self,
        topic: Topic,
        detail: int = 0,
        numbers: Sequence[float] = (),
        standing: Standing = Standing.fine,
    ) -> None:
        """Returns once all ranks have come with the same topic and detail."""
        word = self._word(topic, detail, standing)
        while True:
            self._meeting.say(word, numbers)
            if self._hear(topic):
                return

    def say_waiting(self, detail: int) -> None:
        """One round at the opening, where the others stay until this rank comes to go on."""
        self._meeting.say(self._word(Topic.opening, detail, Standing.waiting), ())
        self._hear(Topic.opening)

    @property
    def is_linked(self) -> bool:
        return self._links is not None

    def trade(self, given: torch.Tensor, target: int, taken: torch.Tensor, source: int) -> None:
        """If linked, between meetings. The tensors are in RAM, and the ranks global."""
        assert self._links and given.is_contiguous() and taken.is_contiguous()
        assert given.is_cpu and taken.is_cpu and given.nbytes == taken.nbytes
        places = map(self._ranks.index, (target, source))
        try:
            self._links.trade(given.data_ptr(), taken.data_ptr(), given.nbytes, *places)
        except Error as error:
            raise _silence(error) from None

    def heard(self, count: int = _core.MOST_NUMBERS) -> list[list[float]]:
        """Each rank's numbers."""
        return self._meeting.numbers(count)

    def any_of(
        self, topic: Topic, detail: int, flags: list[bool], standing: Standing = Standing.fine
    ) -> list[bool]:
        union: list[bool] = []
        for begin in range(0, len(flags) or 1, _core.MOST_FLAGS):
            part = flags[begin : begin + _core.MOST_FLAGS]
            self._meeting.say_flags(self._word(topic, detail, standing), part)
            self._hear(topic)
            union += self._meeting.flags(len(part))
        return union

    @contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """For code that is followed by a meeting, or ends with one: if it raises, so does that."""
        self.begin()
        try:
            yield
        except BaseException as error:
            self.give_up(error)
            raise

    def begin(self) -> None:
        self.others_know = False

    def give_up(self, error: BaseException) -> None:
        if not self.others_know:
            standing = Standing.does_not_fit if isinstance(error, DoesNotFit) else Standing.failed
            with suppress(Error):  # this rank has an error of its own
                self.meet(Topic.verdict, standing=standing)

    def _word(self, topic: Topic, detail: int, standing: Standing) -> _core.RankMessage:
        return _core.RankMessage(
            topic, detail, standing, self.wish() if topic is Topic.verdict else 0
        )

    def _hear(self, topic: Topic) -> bool:
        self.others_know = True
        if self._group is None:
            raise Error("This governor is closed.")
        try:
            if self._links:
                self._links.exchange(self._meeting)
            else:
                with _torch.unobserved():  # one round of messages, where a sum takes two a rank
                    self._group.alltoall_base(self._table, self._said, [], []).wait()
        except (RuntimeError, Error) as error:
            raise _silence(error) from None
        ruling = self._meeting.rule()
        other = f"rank {self._ranks[ruling.rank]}"
        if ruling.turn is Turn.does_not_fit:
            raise DoesNotFit(f"This does not fit on {other}, whose error says why.")
        if ruling.turn is Turn.failed:
            raise RankFailed(f"This has failed on {other}, whose error says why.")
        if ruling.turn is Turn.astray:
            raise _astray(topic, ruling.topic, other)
        self.others_know = False
        if ruling.turn is Turn.restart:
            raise Restart
        self.was_spoiled = ruling.is_spoiled
        if topic is Topic.verdict:
            self.granted = ruling.wishes
        return ruling.turn is Turn.go


def _silence(error: Exception) -> RankFailed:
    return RankFailed(f"Another rank has ended, or does not answer: {error}")


def _astray(own: Topic, theirs: Topic, other: str) -> RankMismatch:
    if {own, theirs}.isdisjoint([*_DOING, Topic.opening]):
        error = RankMismatch(
            f"This rank and {other} run different sharded modules, so their collectives do not "
            "match. Apply fully_shard only to modules that every sample goes through."
        )
        error.is_within_step = True
        return error
    here, there = (_DOING.get(one, "in step() or map()") for one in (own, theirs))
    return RankMismatch(
        f"This rank is {here}, and {other} is {there}{' of another kind' * (here == there)}. All "
        "ranks must call step(), save() and resume() together, and under FSDP map() too."
    )
