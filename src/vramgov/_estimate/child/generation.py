"""The forward passes that decide the memory of `generate`, without a pass for each token."""

import inspect
import sys
from typing import Any

import torch

from ..._core import InvalidInput
from .batches import ModelInputs, integers

NOTE = (
    "Reserved and total memory are not predicted for generation: growing token by token, it fills "
    "torch's cache with blocks that it has outgrown. The smallest memory is what counts."
)
CACHES = ("cache", "past_key_values")  # its names among a model's inputs and outputs
_SINGLE_TOKENS = 2
_PARTS = 2
_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}


def generate(model: Any, batch: ModelInputs, new_tokens: int) -> Any:
    """The prompt; then the cache grows to nearly its last length; then the last tokens."""
    if not getattr(model, "can_generate", lambda: False)():
        raise InvalidInput(f"{type(model).__name__} is no transformers model that generates.")
    inputs = {key: value for key, value in batch.kwargs.items() if key != "decoder_input_ids"}
    size = len(next(iter(inputs.values())))
    fixed: dict[str, Any] = {"use_cache": True}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        fixed["logits_to_keep"] = 1
    key = "input_ids"
    if model.config.is_encoder_decoder:
        key, fixed["encoder_outputs"] = "decoder_input_ids", model.get_encoder()(**inputs)
        inputs = {key: integers(0, size, 1)}
    outputs = model(**inputs, **fixed)
    scores = [_scores(outputs)]
    cache = next((name for name in CACHES if name in outputs), None)
    if cache is None:  # a recurrent state, which does not grow
        return outputs
    for tokens in stretches(outputs[cache], new_tokens - 1):
        singly = min(tokens, _SINGLE_TOKENS)
        parts = []
        if not extend_cache(outputs[cache], tokens - singly):
            parts = [(tokens - singly + at) // _PARTS for at in range(_PARTS)]
        for length in filter(None, [*parts, *[1] * singly]):
            inputs = {key: integers(0, size, length), cache: outputs[cache]}
            del outputs
            outputs = model(**inputs, **fixed)
            scores[0] = _scores(outputs)
    return outputs


def _scores(outputs: Any) -> Any:
    """`generate` keeps this copy until it has made the next one."""
    return outputs.logits[:, -1].to(torch.float32, copy=True)


def _layers(cache: Any) -> list[Any]:
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", [])


def stretches(cache: Any, tokens: int) -> list[int]:
    """The lengths to measure. The token that fills a sliding window can be the peak."""
    for layer in _layers(cache):
        if type(layer).__name__ == "DynamicSlidingWindowLayer":
            until_full = layer.sliding_window - layer.get_seq_length()
            if 0 < until_full < tokens:
                return [until_full, tokens - until_full]
    return [tokens]


def extend_cache(cache: Any, tokens: int) -> bool:
    """False for a cache with more than keys and values, which only the model can fill."""
    layers = _layers(cache)
    if not layers or not {type(layer).__name__ for layer in layers} <= _PLAIN_LAYERS:
        return False
    for layer in (layer for layer in layers if layer.get_seq_length()):
        room = getattr(layer, "sliding_window", sys.maxsize) - layer.keys.shape[-2]
        if count := min(tokens, room):
            layer.update(*[_filler(cached, count) for cached in (layer.keys, layer.values)])
    return True


def _filler(states: Any, tokens: int) -> Any:
    return states.new_empty(()).expand(*states.shape[:-2], tokens, states.shape[-1])
