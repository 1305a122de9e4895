"""What is done to the micro-batches of batches that have one set of shapes."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._core import SiteKind
from .._memory.transfers import to_device
from .._trace.abstract import repeat_read
from .._trace.calls import OperatorCall, Refusal, View, as_view
from .._trace.replay import Program, Tap
from .._trace.trace import Trace
from .method import Method, anchors

# Python sees each operator at about the cost of a small one, so a micro-batch is watched only near
# its stops. Turning the watch off and on again pays from this many operators.
_SHORTEST_GAP = 24

# The operator and its place in the source, and how often the watch has met those before.
StopKey = tuple[tuple[int, Hashable], int]


class Role(Enum):
    SITE = auto()  # a reduction over the samples, which is corrected
    DRAW = auto()  # it gives the micro-batch's part of the whole batch's draw
    READ = auto()  # it gives the whole batch's value
    VOTE = auto()  # it must give the value that was assumed


class Stop(NamedTuple):
    role: Role
    nth: int  # among the method's sites or draws, or the trace's reads


class Switch(NamedTuple):
    """At a module's nth return, the watch is turned on or off."""

    module: nn.Module
    nth: int
    is_on: bool


@dataclass
class WholeValues:
    """What the whole batch gives, worked out before its first micro-batch."""

    draws: dict[int, Tensor] = field(default_factory=dict)
    # By site. For a mean over targets, what each of them adds. None if counting takes a pass.
    counts: dict[int, Tensor] | None = None


class SplitSpec:
    def __init__(self, method: Method, trace: Trace, is_of_batch: bool) -> None:
        """Unless the trace `is_of_batch`, it had a few samples, and gives nothing of the whole."""
        self.method, self.is_of_batch = method, is_of_batch
        self.samples, self.epsilon = trace.samples, trace.epsilon
        self.outline, self.changes = trace.outline, trace.changes
        self.api_hash = hash(tuple(trace.api_calls))
        self.template, self.outputs = trace.template, trace.outputs
        self.written_leaves = trace.written_leaves
        self.reads = trace.reads
        self.answers = tuple(read.value for read in trace.reads if read.is_forced)
        self.may_be_trimmed = is_of_batch and not (
            trace.kept or trace.written_leaves or any(read.vote for read in trace.reads)
        )
        #: The names of the operators of each shape of micro-batch, as a hash.
        self.admitted: dict[Hashable, int | None] = {}
        self.tensor_digest: int | None = None  # of the state, if the program uses its tensors

        places = {anchor: index for index, anchor in enumerate(anchors(trace))}
        try:
            sites = [places[anchor] for anchor, _ in method.sites]
            draws = [places[anchor] for anchor, _ in method.draws] if is_of_batch else []
        except KeyError:
            raise Refusal("the function reduces a single sample in another way") from None
        self._plan_program(trace, sites, draws)

        stops = {(index, 0): Stop(Role.DRAW, nth) for nth, index in enumerate(draws)}
        if not self.weighs_by_targets:
            stops |= {(index, 0): Stop(Role.SITE, nth) for nth, index in enumerate(sites)}
        for nth, read in enumerate(trace.reads):
            if read.vote or (read.is_forced and is_of_batch):
                stops[read.after, nth - len(trace.reads)] = Stop(
                    Role.VOTE if read.vote else Role.READ, nth
                )
        self._plan_watch(trace, stops)

    def _plan_program(self, trace: Trace, sites: list[int], draws: list[int]) -> None:
        uses: list[tuple[Tap, Stop]] = []
        counts = {
            nth: _count_taps(trace, index, kind)
            for nth, (index, (_, kind)) in enumerate(zip(sites, self.method.sites, strict=True))
            if kind not in (SiteKind.GROWS, SiteKind.SHRINKS)
        }
        self._counts_beforehand = not counts or (self.is_of_batch and all(counts.values()))
        self._ignored_targets = {
            nth: trace.calls[sites[nth]].arguments.get("ignore_index") for nth in counts
        }
        if self.is_of_batch:
            for nth, index in enumerate(draws):
                uses.append((Tap(index + 1, trace.calls[index].outputs[0]), Stop(Role.DRAW, nth)))
            for nth, read in enumerate(trace.reads):
                sources = () if read.vote else read.call.sources()
                uses += [(Tap(read.after, item), Stop(Role.READ, nth)) for item in sources]
            for nth, taps in counts.items() if self._counts_beforehand else ():
                uses += [(tap, Stop(Role.SITE, nth)) for tap in taps]
        uses.sort(key=lambda use: use[0].after)
        self._uses = [stop for _, stop in uses]
        self.program = Program(trace.calls, trace.leaves, [tap for tap, _ in uses])
        #: Whether a micro-batch's weight is its share of the targets, and its site is left alone.
        self.weighs_by_targets = (
            self.method.one_mean_of_targets and self._counts_beforehand and len(counts[0]) == 1
        )

    def _plan_watch(self, trace: Trace, stops: dict[tuple[int, int], Stop]) -> None:
        """A call's order is (its index, 0). A read's is (the next call's index, below 0)."""
        calls = {(index, 0): call for index, call in enumerate(trace.calls)}
        reads = enumerate(trace.reads, -len(trace.reads))
        calls |= {(read.after, nth): read.call for nth, read in reads}
        for order in stops:
            if calls[order].caller.is_in_checkpoint:
                call = calls[order]
                raise Refusal(
                    f"`{call.schema.name}`{call.caller} depends on the whole batch, and is "
                    "recomputed by a checkpoint"
                )
        self.runs_uncompiled = any(calls[order].caller.is_compiled for order in stops)
        #: The modules whose forward passes have stops, and so may not be recomputed.
        self.watched_modules = {
            entry.module
            for entry in trace.module_calls
            for index, place in stops
            if entry.start <= index < entry.end + (place < 0)
            and (place == 0 or entry.start < index)
        }

        self.switches: list[Switch] = []
        self.starts_on = bool(stops)
        gaps: list[range] = []
        bounds = [-1, *sorted(index for index, _ in stops), len(trace.calls) + 1]
        for before, after in itertools.pairwise(bounds if stops else ()):
            # A read at a module's very end cannot be told from one after it.
            returns = [entry for entry in trace.module_calls if before < entry.end < after]
            is_first, is_last = before < 0, after > len(trace.calls)
            if not returns:
                continue
            gap = range(0 if is_first else returns[0].end, after if is_last else returns[-1].end)
            if len(gap) < _SHORTEST_GAP:
                continue
            gaps.append(gap)
            self.starts_on &= not is_first
            self.switches += [Switch(*returns[0][:2], is_on=False)] * (not is_first)
            self.switches += [Switch(*returns[-1][:2], is_on=True)] * (not is_last)

        self.stop_operators = {id(calls[order].schema.op) for order in stops}
        self.stops: dict[StopKey, Stop] = {}
        met: Counter[tuple[int, Hashable]] = Counter()
        for order in sorted(calls):
            call = calls[order]
            if id(call.schema.op) in self.stop_operators and not any(
                order[0] in gap for gap in gaps
            ):
                place = id(call.schema.op), call.caller.place
                if order in stops:
                    self.stops[place, met[place]] = stops[order]
                met[place] += 1

    def evaluate(self, leaves: Sequence[Any]) -> WholeValues | None:
        """None if Python would read other values from this batch. It makes the batch's draws."""
        values = WholeValues(counts={} if self._counts_beforehand else None)
        if not self._uses:
            return values
        with torch.no_grad(), _torch.without_autocast():
            for stop, tensors in self._grouped(self.program.run(leaves)):
                if stop.role is Role.READ:
                    read = self.reads[stop.nth]
                    if repeat_read(read.call, tensors) != read.value:
                        return None
                elif stop.role is Role.DRAW:
                    values.draws[stop.nth] = tensors[0]
                elif values.counts is not None:
                    ignored = self._ignored_targets[stop.nth]
                    values.counts[stop.nth] = (
                        tensors[0] if ignored is None else _count_targets(ignored, *tensors)
                    )
        return values

    def _grouped(self, results: Iterator[Tensor]) -> Iterator[tuple[Stop, list[Tensor]]]:
        for stop, group in itertools.groupby(self._uses):
            yield stop, [next(results) for _ in group]


def _count_taps(trace: Trace, index: int, kind: SiteKind) -> list[Tap]:
    """What a site's count follows from. Nothing if that takes the model."""
    call: OperatorCall = trace.calls[index]
    if kind is SiteKind.MEAN_OF_ROWS:
        return []
    if kind is not SiteKind.MEAN_OF_TARGETS:
        return [Tap(index + 1, call.outputs[0])] if call.is_replayable else []
    items: list[View | Tensor] = [call.arguments["target"]]
    items += [] if call.arguments["weight"] is None else [call.arguments["weight"]]
    is_known = all(as_view(item).storage not in trace.unknown for item in items)
    return [Tap(index, item) for item in items] if is_known else []


def _count_targets(ignored: int, target: Tensor, weight: Tensor | None = None) -> Tensor:
    counted = target != ignored
    if weight is None:
        return counted
    target, counted = (to_device(tensor, weight.device) for tensor in (target, counted))
    return weight[target.long() * counted] * counted
