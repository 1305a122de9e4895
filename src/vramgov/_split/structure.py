"""Makes a recipe from the operators that a function runs."""

from .. import _core
from .._batch.batch import Batch
from .._core import SiteKind
from .._engine.job import Job
from . import replay
from .recipe import Method, Recipe, Refusal
from .trace import Trace, require_same_constants


class OtherSamplesMayDo(Refusal):
    """The samples that were tried show nothing either way."""

    def __init__(self, reason: str, progress: int) -> None:
        super().__init__(reason)
        self.progress = progress  # the operators that passed


def derive(
    job: Job, small: Batch, large: Batch, level: float, shapes_only: bool, trusting: bool = False
) -> Recipe:
    first, trace = (Trace(job, one, level, shapes_only=shapes_only) for one in (small, large))
    has_memory = False
    if not trusting:
        _require_plain_python(first, trace)
        if trace.stored_in_attributes:  # for the user to look at, or for the next call?
            has_memory = (
                shapes_only or Trace(job, small, level, second_call=True).reads_its_attributes
            )
    verdict = _core.separate(
        trace.for_core(has_memory),
        first.for_core(has_memory),
        _core.Question(job.training, trusting),
    )
    if verdict.obstacle:
        reason = verdict.obstacle
        if verdict.culprit >= 0:
            origin = trace.origins[verdict.culprit]
            reason = f"`{trace.calls[origin.call].schema.name}`{origin.source} {reason}"
        if verdict.other_samples_may_do:
            raise OtherSamplesMayDo(reason, verdict.culprit)
        raise Refusal(reason)
    require_same_constants(first.constants, trace.constants)
    job.rig.state.include(trace.written)

    sites = verdict.sites
    start, marker = 0, None
    for after, module, nth in trace.returns:
        if sites and after <= sites[0].op:
            start, marker = after, (module, nth)
    locations = [origin.location for origin in trace.origins]
    programs = _count_programs(trace, first, sites)
    method = Method(
        sites=tuple(
            ((locations[site.op], locations[start : site.op].count(locations[site.op])), site.kind)
            for site in sites
        ),
        marker=marker,
        count_depth=verdict.count_depth,
        output_axes=tuple(verdict.output_axes),
        output_dtypes=trace.output_dtypes,
        one_mean_of_targets=verdict.one_mean_of_targets,
        has_compiled_code=trace.has_compiled_code,
        has_compiled_sites=any(trace.origins[site.op].compiled for site in sites),
        reads_numbers=not trusting
        and (verdict.python_reads_numbers or trace.exits.values_left_torch),
    )
    signatures = {one.signature.value(ordered=not trusting) for one in (first, trace)}
    return Recipe(
        method,
        programs,
        trusting,
        epsilon=trace.epsilon,
        signatures=signatures,
    )


def _require_plain_python(first: Trace, trace: Trace) -> None:
    """What couples the samples without any operator showing it."""
    if (stop := trace.exits.fixed_bound(first.exits)) is not None:
        raise Refusal(f"the function treats the first {stop} samples differently from the rest")
    if trace.reseeds:
        raise Refusal("the function seeds its generator, so every piece would get the same draws")
    for (module, name), value in trace.stored_numbers.items():
        values = first.stored_numbers.get((module, name)), value
        if values[0] != value and values != (first.samples, trace.samples):
            raise Refusal(f"{type(module).__name__}.{name} is set from the batch")


def _count_programs(
    trace: Trace, other: Trace, sites: list[_core.Site]
) -> dict[int, replay.Program] | None:
    programs = {}
    for i, site in enumerate(sites):
        if site.kind in (SiteKind.GROWS, SiteKind.SHRINKS):
            continue
        program, twin = (
            replay.extract(one.calls, one.origins[site.op].call, site.kind, one.leaves)
            for one in (trace, other)
        )
        if program and trace.origins[site.op].compiled and program.constants:
            return None  # no guard could see them replaced
        if program is None or twin is None or program.guards != twin.guards:
            return None  # or else it would hold only for this number of samples
        programs[i] = program
    return programs


def derive_plain(job: Job, small: Batch, large: Batch, level: float, shapes_only: bool) -> Recipe:
    """A recipe that takes every reduction for a mean over the samples."""
    first, trace = (Trace(job, one, level, shapes_only=shapes_only) for one in (small, large))
    if len(first.output_shapes) != len(trace.output_shapes):
        raise Refusal("what the function returns depends on the number of samples")
    axes = tuple(
        next((axis for axis, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b), -1)
        for shapes in zip(first.output_shapes, trace.output_shapes, strict=True)
    )
    method = Method(
        output_axes=axes,
        output_dtypes=trace.output_dtypes,
        has_compiled_code=trace.has_compiled_code,
    )
    signatures = {one.signature.value(ordered=False) for one in (first, trace)}
    return Recipe(method, {}, trusting=True, epsilon=trace.epsilon, signatures=signatures)
