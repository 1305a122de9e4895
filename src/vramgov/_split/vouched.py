"""Ways to add up the micro-batches of a function whose split the user vouches for."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from .._batch.batch import Batch
from .._memory.oom import is_out_of_memory, release_frames
from .._trace.calls import Refusal
from .analysis import Analysis, first_samples, trace_if_it_fits
from .method import Method, derive, mean_of_samples
from .spec import SplitSpec
from .tracer import Tracer

SpecFor = Callable[[Batch], SplitSpec]


def candidates(
    analysis: Analysis, tracer: Tracer, batch: Batch
) -> Iterator[tuple[SplitSpec, SpecFor]]:
    """The likeliest first, each with what gives its like for a few samples."""
    spec_for = partial(analysis.spec_for, tracer, True)
    try:
        spec = spec_for(batch)
    except Refusal:
        pass
    except Exception as error:
        if not is_out_of_memory(error, refused=False):
            raise
        release_frames(error)
    else:
        yield spec, spec_for
    for spec in _from_real_samples(tracer, batch):
        yield spec, partial(_same, spec)


def _same(spec: SplitSpec, _: Batch) -> SplitSpec:
    return spec


def _from_real_samples(tracer: Tracer, batch: Batch) -> list[SplitSpec]:
    for fewer in dict.fromkeys([min(2, batch.samples - 1) if batch.custom else 2, 1]):
        large = trace_if_it_fits(tracer.really, first_samples(batch, fewer + 1))
        if large is None:
            continue
        small, methods = tracer.really(first_samples(batch, fewer)), []
        with suppress(Refusal):
            methods.append(derive(large, small, tracer.function.trains, is_vouched=True))
        mean = mean_of_samples(large, small)
        methods += mean, dataclasses.replace(mean, adds_up=True)
        return [SplitSpec(method, large, is_of_batch=False) for method in methods]
    lone = tracer.really(first_samples(batch, 1))
    axes = tuple(0 if view.sizes else -1 for view in lone.outputs)
    return [SplitSpec(Method(output_axes=axes), lone, is_of_batch=False)]
