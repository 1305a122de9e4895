"""sentence-transformers' trainer with in-batch negatives, which no split leaves as they are."""

import tempfile

import torch
import transformers
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses

from .run import Run
from .trainers import arguments, text, tokenizer, train


def in_batch_negatives(run: Run) -> list[torch.nn.Module]:
    """A BERT of all-MiniLM-L6-v2's size, on 512 pairs of up to 128 tokens."""
    dropout = run.size(0.0, 0.1)
    config = transformers.BertConfig(
        vocab_size=run.size(256, 30522),
        hidden_size=run.size(32, 384),
        intermediate_size=run.size(256, 1536),
        num_hidden_layers=run.size(3, 6),
        num_attention_heads=run.size(2, 12),
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.BertModel(config).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        model = SentenceTransformer(folder, device=run.device)
    pairs, tokens = run.size((64, 48), (512, 128))
    model.max_seq_length = tokens
    columns = "anchor", "positive"
    data = Dataset.from_dict({it: [text(4, tokens) for _ in range(pairs)] for it in columns})
    loss = losses.MultipleNegativesRankingLoss(model)
    if run.uses_own_options:
        loss = losses.CachedMultipleNegativesRankingLoss(model)
    sizes = {"per_device_train_batch_size": pairs, "gradient_checkpointing": False}
    options = SentenceTransformerTrainingArguments(**arguments(run, **sizes))
    return train(SentenceTransformerTrainer(model, options, data, loss=loss), run)
