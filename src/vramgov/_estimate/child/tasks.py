"""Makes up a batch for a transformers model, from its config and the arguments that it takes."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..._core import InvalidInput
from ..request import EstimateRequest
from .batches import ModelInputs, integers, reals
from .sizing import LENGTH, ShapeOptions

_TRANSCRIPT_LENGTH = 128
_OTHER_MEDIA = ("pixel_values", "input_features")
_AUDIO_SAMPLES = 160_000  # ten seconds
_PER_SAMPLE = ("SequenceClassification", "ImageClassification", "ImageClassificationWithTeacher",
               "AudioClassification", "VideoClassification", "NextSentencePrediction",
               "MultipleChoice", "XVector")  # fmt: skip


def is_transformers(model: Any) -> bool:
    return hasattr(model, "main_input_name") and hasattr(model, "config")


def batch_for(model: Any, request: EstimateRequest, size: int, trains: bool) -> ModelInputs:
    config, name = model.config, type(model).__name__
    takes = inspect.signature(model.forward).parameters
    main = model.main_input_name
    if main not in takes:
        main = next(iter(takes))
    inputs: dict[str, Any] = {}
    sizing = ShapeOptions(request)
    if main == "input_ids":
        choices = [2] if name.endswith("MultipleChoice") else []
        shape = sizing.shape or (*choices, sizing.length(_default_length(config)))
        inputs[main] = _tokens(config, size, *shape)
        if sizing.is_padded():
            inputs["attention_mask"] = torch.ones_like(inputs[main])
            inputs["attention_mask"][0, ..., -1] = 0
        if "return_loss" in takes and "pixel_values" in takes:  # it pairs texts with images
            inputs["pixel_values"] = reals(model, size, *_image_shape(config, sizing))
        elif "pixel_values" in takes and (count := _tokens_of_an_image(config)) < shape[-1]:
            inputs["pixel_values"] = reals(model, size, *_image_shape(config, sizing))
            inputs[main][:, :count] = config.image_token_id
    else:
        inputs[main] = reals(model, size, *(sizing.shape or _shape(config, main, sizing)))
        if "return_loss" in takes and "input_ids" in takes:
            inputs["input_ids"] = _tokens(config, size, sizing.length(_default_length(config)))

    text = inputs.get("input_ids")
    has_decoder = "decoder_input_ids" in takes and not name.endswith(_PER_SAMPLE)
    if text is None and (has_decoder or name.endswith("ForCTC")):
        length = sizing.length(_TRANSCRIPT_LENGTH) if has_decoder else _TRANSCRIPT_LENGTH
        text = _tokens(config, size, length)
    if trains:
        inputs |= _labels(model, takes, inputs[main], text)
    if has_decoder and "labels" not in inputs:
        inputs["decoder_input_ids"] = text
    sizing.refuse_unused(model)
    return ModelInputs(
        (), inputs, sizing.notes + _notes_on(takes, inputs), length=sizing.used_length
    )


def _labels(model: Any, takes: Any, main: Tensor, text: Tensor | None) -> dict[str, Any]:
    name, size = type(model).__name__, len(main)
    if "return_loss" in takes:
        return {"return_loss": True}
    if "start_positions" in takes:
        return {"start_positions": integers(0, size), "end_positions": integers(0, size)}
    if "labels" not in takes:
        return {}
    if name.endswith(_PER_SAMPLE):
        is_regression = model.config.num_labels == 1 and not name.endswith("MultipleChoice")
        return {"labels": reals(model, size) if is_regression else integers(0, size)}
    if name.endswith("SemanticSegmentation"):
        return {"labels": integers(0, size, *main.shape[-2:])}
    if text is None:
        return {}
    order = {key: integers(0, size) for key in ("next_sentence_label",) if key in takes}
    return {"labels": integers(0, *text.shape) if "TokenClass" in name else text, **order}


def _tokens(config: Any, *shape: int) -> Tensor:
    """Ordinary words, and an end mark for the heads that look for one."""
    text = config.get_text_config()
    tokens = integers(min(7, getattr(text, "vocab_size", 8) - 1), *shape)
    end = getattr(text, "eos_token_id", None)
    if isinstance(end, int) and end < getattr(text, "vocab_size", 0):
        tokens[..., -1] = end
    return tokens


def _tokens_of_an_image(config: Any) -> int:
    """How many tokens an image takes. Without a fixed number, more than any text has."""
    count = getattr(config, "image_seq_length", getattr(config, "mm_tokens_per_image", None))
    has_tiles = hasattr(config, "image_grid_pinpoints")
    return count if count and hasattr(config, "image_token_id") and not has_tiles else 1 << 62


def _notes_on(takes: Any, inputs: dict[str, Any]) -> list[str]:
    unused = [key for key in _OTHER_MEDIA if key in takes and key not in inputs]
    if "input_ids" not in inputs or not unused:
        return []
    return [
        f"The batch has no {' or '.join(unused)}. A job that passes them takes more: estimate its "
        "script, or give vramgov.estimate() its inputs."
    ]


def most_positions(config: Any) -> int | None:
    text = config.get_text_config()
    names = ("max_position_embeddings", "max_target_positions")
    positions = next(filter(None, (getattr(text, name, None) for name in names)), 0)
    if text.model_type.endswith(("roberta", "camembert", "longformer", "mpnet")):
        positions -= 2  # they count from beyond the padding's index
    return positions if positions > 0 else None


def _default_length(config: Any) -> int:
    return min(LENGTH, most_positions(config) or LENGTH)


def _image_shape(config: Any, sizing: ShapeOptions) -> tuple[int, ...]:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    side = getattr(config, "image_size", None) or sizing.guess_image_side()
    sides = (side, side) if isinstance(side, int) else tuple(side)
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return (*frames, getattr(config, "num_channels", 3), *sides)


def _shape(config: Any, main: str, sizing: ShapeOptions) -> tuple[int, ...]:
    if main.startswith("pixel_values"):
        return _image_shape(config, sizing)
    if main == "input_values" and hasattr(config, "num_mel_bins"):
        return (config.max_length, config.num_mel_bins)
    if main == "input_values":
        return (sizing.length(_AUDIO_SAMPLES),)
    if main == "input_features" and hasattr(config, "max_source_positions"):
        if hasattr(config, "num_mel_bins"):
            return (config.num_mel_bins, 2 * config.max_source_positions)
        return (_AUDIO_SAMPLES // 160, config.input_feat_per_channel)
    raise InvalidInput(f"cannot tell the shape of {main}. Give one sample's as --input-shape.")
