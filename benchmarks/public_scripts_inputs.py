"""Makes the data and the models that the jobs of public_scripts.py read."""

import json
import pickle
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from configs import QWEN
from PIL import Image

WORDS = " ".join(topics.values()).split()
VOCABULARY = 2048
#: `evaluate.load("accuracy")` takes a local folder of that name before the hub's.
METRIC = """import datasets
import evaluate
class Accuracy(evaluate.Metric):
    def _info(self):
        features = datasets.Features(dict.fromkeys(["predictions", "references"], datasets.Value("int32")))
        return evaluate.MetricInfo("", "", features)
    def _compute(self, predictions, references):
        return {"accuracy": sum(map(int.__eq__, predictions, references)) / len(references)}
"""  # noqa: E501


def make(folder: Path, is_real: bool, steps: int) -> None:
    """Small models have random weights and no dropout. Those of real size are files with holes."""
    random.seed(0)
    torch.manual_seed(0)
    _texts(folder, is_real, steps)
    _images(folder, is_real, steps)
    _language_models(folder, is_real)
    _stable_diffusion(folder / "sd", is_real)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    _write(path, "".join(json.dumps(row) + "\n" for row in rows))


def _text(least_words: int, most_words: int) -> str:
    begin = random.randrange(len(WORDS) - most_words)
    return " ".join(WORDS[begin : begin + random.randint(least_words, most_words)])


def _texts(folder: Path, is_real: bool, steps: int) -> None:
    _write(folder / "accuracy/accuracy.py", METRIC)
    _write(folder / "text.txt", "\n".join(_text(200, 200) for _ in range(160)))
    _write(folder / "sentences.txt", "\n".join(_text(8, 40) for _ in range(128 * steps)))
    rows = [{"sentence": _text(20, 120), "label": row % 2} for row in range(256)]
    _write_rows(folder / "labelled.json", rows)
    words = 600 if is_real else 150
    _write_rows(
        folder / "sft/train.jsonl", [{"text": _text(words // 2, words)} for _ in range(128)]
    )
    keys, sizes = ("prompt", "chosen", "rejected"), (words // 8, words // 3)
    pairs = [{key: " " + _text(*sizes) for key in keys} for _ in range(128)]
    _write_rows(folder / "dpo/train.jsonl", pairs)

    tokens = folder / "tokens"
    tokens.mkdir(exist_ok=True)
    for split in "train", "val":
        torch.randint(VOCABULARY, (2**16,)).numpy().astype(np.uint16).tofile(
            tokens / f"{split}.bin"
        )
    meta = {"vocab_size": 50304 if is_real else VOCABULARY}
    (tokens / "meta.pkl").write_bytes(pickle.dumps(meta))


def _picture(path: Path, width: int, height: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = torch.randint(256, (12, 12, 3), dtype=torch.uint8).numpy()
    Image.fromarray(pixels).resize((width, height)).save(path)


def _images(folder: Path, is_real: bool, steps: int) -> None:
    batch = 128 if is_real else 32
    for split, count in ("train", batch * steps), ("validation", batch):
        for index in range(count):
            _picture(folder / f"classes/{split}/{index % 4}/{index}.jpg", 64, 64)

    rows = [{"file_name": f"{index}.jpg", "text": _text(4, 12)} for index in range(32)]
    _write_rows(folder / "captioned/metadata.jsonl", rows)
    for row in rows:
        _picture(folder / "captioned" / row["file_name"], 64, 64)

    for split, count in ("train", 4 * steps), ("val", 2):
        images, boxes = [], []
        for index in range(count):
            width, height, name = random.randrange(560, 641, 16), 480, f"{index}.jpg"
            _picture(folder / f"coco/{split}2017" / name, width, height)
            images.append({"id": index, "file_name": name, "width": width, "height": height})
            for _ in range(random.randint(1, 5)):
                x, y, side = (random.randint(40, 200) for _ in range(3))
                outline = [x, y, x + side, y, x + side, y + side, x, y + side]
                box = {"bbox": [x, y, side, side], "area": side**2, "segmentation": [outline]}
                ids = {"id": len(boxes) + 1, "image_id": index, "category_id": 1, "iscrowd": 0}
                boxes.append(box | ids)
        coco = {"info": {}, "images": images, "annotations": boxes, "categories": [{"id": 1}]}
        _write(folder / f"coco/annotations/instances_{split}2017.json", json.dumps(coco))


def _save(build: Any, folder: Path, is_real: bool, name: str = "model") -> None:
    if not is_real:
        build().save_pretrained(folder)
        return
    with torch.device("meta"):
        model = build()
    (model.save_config if hasattr(model, "save_config") else model.config.save_pretrained)(folder)
    header, end = {}, 0
    for key, weight in model.named_parameters():
        begin, end = end, end + weight.nbytes
        kind = {torch.float32: "F32", torch.bfloat16: "BF16"}[weight.dtype]
        header[key] = {"dtype": kind, "shape": weight.shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / f"{name}.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _language_models(folder: Path, is_real: bool) -> None:
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(WORDS, VOCABULARY - 8, 1, False, ["<eos>", "<pad>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained, eos_token="<eos>", pad_token="<pad>", model_max_length=1024
    )
    small = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_attention_heads": 2}
    small |= {"num_hidden_layers": 6, "bos_token_id": 0, "eos_token_id": 0}
    wide = small | {"intermediate_size": 256}
    bert = wide | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    gpt2 = small | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    # TRL's own loss takes about 190 KiB a token in any model, and the activations must outweigh it.
    qwen = small | {"hidden_size": 32, "intermediate_size": 3072, "num_hidden_layers": 20}
    qwen["num_key_value_heads"] = 2
    distilroberta = {"num_hidden_layers": 6, "max_position_embeddings": 514}
    for name, class_name, real_sizes, small_sizes in [
        ("gpt2", "GPT2LMHeadModel", {}, gpt2),
        ("bert", "BertModel", {}, bert),
        ("qwen", "Qwen2ForCausalLM", QWEN["1.5B"], qwen),
        ("distilbert/distilroberta-base", "RobertaModel", distilroberta, bert),
    ]:
        kind = getattr(transformers, class_name)
        config = kind.config_class(**real_sizes if is_real else small_sizes)
        config.architectures = [class_name]
        dtype = torch.bfloat16 if is_real and name == "qwen" else torch.float32
        _save(lambda: kind(config).to(dtype), folder / name, is_real)  # noqa: B023
        tokenizer.save_pretrained(folder / name)


def _stable_diffusion(folder: Path, is_real: bool) -> None:
    """Of real size, it is version 1.5."""
    import diffusers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{it}</w>" for it in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    tokenizer.save_pretrained(folder / "tokenizer")
    diffusers.DDPMScheduler().save_pretrained(folder / "scheduler")

    width, layers = (768, 12) if is_real else (32, 2)
    text = transformers.CLIPTextConfig(
        vocab_size=49408,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=layers,
    )
    channels = (128, 256, 512, 512) if is_real else (32, 32)
    vae = {
        "block_out_channels": channels,
        "down_block_types": ["DownEncoderBlock2D"] * len(channels),
        "up_block_types": ["UpDecoderBlock2D"] * len(channels),
        "layers_per_block": 2 if is_real else 1,
    }
    unet: dict[str, Any] = {"cross_attention_dim": width}
    if not is_real:
        unet |= {
            "block_out_channels": (32, 64),
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "attention_head_dim": 2,
        }
    name = "diffusion_pytorch_model"
    _save(lambda: transformers.CLIPTextModel(text), folder / "text_encoder", is_real)
    _save(lambda: diffusers.AutoencoderKL(**vae), folder / "vae", is_real, name)
    _save(lambda: diffusers.UNet2DConditionModel(**unet), folder / "unet", is_real, name)
