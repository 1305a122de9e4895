"""Takes transformers' `generate` to its greatest length, without a pass for each token.

A dry run cannot know when a text ends, so none ends early.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._torch import Patch
from ..child.generation import CACHES, extend_cache, stretches
from .startup import when_imported

_FIRST_TOKENS = 3
_LEAST_SKIPPED = 8
_LISTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


class _Generation:
    def __init__(self, model: Any, keeps_lists: bool) -> None:
        self._model, self._keeps_lists = model, keeps_lists
        self._tokens = 0
        self._inputs: dict[str, Any] = {}
        self.length = 0  # that the result would have, once tokens were skipped

    def remember(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._inputs = kwargs

    def is_done(self, length: int, most: int) -> bool:
        self._tokens += 1
        inputs, self._inputs = self._inputs, {}
        may_skip = self._tokens == _FIRST_TOKENS and most - length >= _LEAST_SKIPPED
        if may_skip and inputs and not self._keeps_lists and self._run_last(inputs, most - length):
            self.length = most
        return length >= most or self.length > 0

    def _run_last(self, inputs: dict[str, Any], skipped: int) -> bool:
        """The pass for the last token. False for a cache that only the model can fill."""
        cache = next((inputs[key] for key in CACHES if inputs.get(key) is not None), None)
        prefix = "decoder_" * self._model.config.is_encoder_decoder
        mask, tokens = f"{prefix}attention_mask", f"{prefix}input_ids"
        if getattr(cache, "is_compileable", False):  # it has its full size from the start
            return True
        if inputs.get(mask) is not None and getattr(inputs[mask], "ndim", 0) != 2:
            return False
        if cache is None and inputs.get(tokens) is not None:
            inputs = {key: value for key, value in inputs.items() if "position" not in key}
            self._model(**_longer(inputs, [mask, tokens], skipped))
        elif cache is not None and extend_cache(cache, 0):
            for count in stretches(cache, skipped):
                extend_cache(cache, count - 1)
                self._model(**(inputs := _longer(inputs, [mask], count)))
        else:
            return False
        self._inputs = {}
        return True

    def lengthened(self, result: Any) -> Any:
        tokens = getattr(result, "sequences", result)
        if not isinstance(tokens, Tensor) or tokens.shape[-1] >= self.length:
            return result
        filler = tokens[..., -1:].expand(*tokens.shape[:-1], self.length - tokens.shape[-1])
        if tokens is result:
            return torch.cat([tokens, filler], -1)
        result.sequences = torch.cat([tokens, filler], -1)
        return result


def _longer(inputs: dict[str, Any], keys: list[str], count: int) -> dict[str, Any]:
    given = (key for key in keys if inputs.get(key) is not None)
    return inputs | {key: F.pad(inputs[key], (0, count), value=1) for key in given}


def install(has_begun: Callable[[bool], None]) -> None:
    """`has_begun` gets True as a generation begins, and False as it ends."""
    when_imported("transformers.generation.utils", functools.partial(_adapt, has_begun))


def _adapt(has_begun: Callable[[bool], None], module: Any) -> None:
    running: list[_Generation] = []

    def replace_generate(generate: Any) -> Any:
        @functools.wraps(generate)
        def generate_shortened(model: Any, *args: Any, **kwargs: Any) -> Any:
            settings = vars(kwargs.get("generation_config") or model.generation_config) | kwargs
            running.append(_Generation(model, any(map(settings.get, _LISTS))))
            has_begun(True)
            try:
                with model.register_forward_pre_hook(running[-1].remember, with_kwargs=True):
                    return running[-1].lengthened(generate(model, *args, **kwargs))
            finally:
                running.pop()
                has_begun(bool(running))

        return generate_shortened

    def replace_criteria(check: Any) -> Any:
        def check_length(criteria: Any, tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not running or criteria.max_length is None:
                return check(criteria, tokens, *args, **kwargs)
            is_done = running[-1].is_done(tokens.shape[-1], criteria.max_length)
            return tokens.new_full(tokens.shape[:1], is_done, dtype=torch.bool)

        return check_length

    Patch(module.GenerationMixin, "generate", replace_generate).install()
    Patch(module.StoppingCriteriaList, "__call__", replace_criteria).install()
