"""Finds the token that transformers' `generate` fills finished rows with. Each micro-batch ends
with its own longest row, and the whole batch would have gone on filling them."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .. import _torch

_METHOD = "_prepare_special_tokens"  # by then the call's arguments are in its configuration


class PaddingToken:
    def __init__(self) -> None:
        self._seen: set[int | None] = set()

    @property
    def value(self) -> int | None:
        """If all calls so far agree on it."""
        return next(iter(self._seen)) if len(self._seen) == 1 else None

    def watching(self) -> AbstractContextManager[None]:
        mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
        if not hasattr(mixin, _METHOD):
            return nullcontext()
        return _torch.Patch(mixin, _METHOD, self._noting).applied()

    def _noting(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        def note_and_prepare(model: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
            self._seen.add(_token_of(generation_config))
            return prepare(model, generation_config, *args, **kwargs)

        return note_and_prepare


def _token_of(config: Any) -> int | None:
    token = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    token = token[0] if isinstance(token, list | tuple) and token else token
    is_unclear = token == 0 and (config.num_beams or 1) > 1  # beam search takes 0 for no token
    return token if isinstance(token, int) and not is_unclear else None
