"""Speech recognition under the Trainer."""

from typing import Any

import torch
import transformers

from .run import Run
from .trainers import arguments, train


def wav2vec2(run: Run) -> list[torch.nn.Module]:
    """wav2vec2-base with a CTC loss and its feature encoder frozen, on 32 clips of up to 15 s."""
    small: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 256, "num_attention_heads": 2}
    small |= {"num_hidden_layers": 6, "conv_dim": [48] * 7, "num_conv_pos_embeddings": 8}
    small |= {f"{it}_dropout": 0.0 for it in ("hidden", "activation", "attention", "final")}
    config = transformers.Wav2Vec2Config(ctc_loss_reduction="mean", **run.size(small, {}))
    with torch.device(run.device):
        model = transformers.Wav2Vec2ForCTC(config)
    model.freeze_feature_encoder()
    samples, letters = run.size((8_000, 8), (240_000, 200))

    def collate(rows: list[int]) -> dict[str, Any]:
        shares = torch.rand(len(rows), 1) / 2 + 0.5
        sound = torch.randn(len(rows), samples)
        for clip, share in zip(sound, shares, strict=True):
            clip[int(share * samples) :] = 0
        labels = torch.randint(1, config.vocab_size, (len(rows), letters))
        labels[torch.arange(letters) >= shares * letters] = -100
        return {"input_values": sound, "labels": labels}

    sizes = {"per_device_train_batch_size": 32, "remove_unused_columns": False}
    options = transformers.TrainingArguments(**arguments(run, **sizes))
    return train(transformers.Trainer(model, options, collate, range(128)), run)


def whisper(run: Run) -> list[torch.nn.Module]:
    """Whisper small, which transcribes a batch when it has trained."""
    width, layers, heads = run.size((32, 3, 2), (768, 12, 12))
    halves = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    config = transformers.WhisperConfig(
        vocab_size=run.size(1024, 51865),
        d_model=width,
        num_mel_bins=run.size(8, 80),
        max_source_positions=run.size(150, 1500),
        pad_token_id=2,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{half}_{key}": halves[key] for half in ("encoder", "decoder") for key in halves},
    )
    with torch.device(run.device):
        model = transformers.WhisperForConditionalGeneration(config)
    sound = torch.randn(16, config.num_mel_bins, 2 * config.max_source_positions)
    labels = torch.randint(3, config.vocab_size, (16, run.size(16, 100)))
    rows = [{"input_features": x, "labels": y} for x, y in zip(sound, labels, strict=True)]

    def keep_transcripts(prediction: transformers.EvalPrediction) -> dict[str, float]:
        model.register_buffer("transcripts", torch.tensor(prediction.predictions))
        return {}

    options = transformers.Seq2SeqTrainingArguments(
        **arguments(run),
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        eval_strategy="steps",
        eval_steps=run.steps,
        predict_with_generate=True,
        generation_max_length=run.size(4, 16),
    )
    trainer = transformers.Seq2SeqTrainer(
        model, options, train_dataset=rows, eval_dataset=rows, compute_metrics=keep_transcripts
    )
    return train(trainer, run)
