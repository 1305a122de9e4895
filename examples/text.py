"""Paragraphs of Python's own help as training text, so that the examples need no data set."""

import sys
from pydoc_data.topics import topics

from transformers import AutoTokenizer, DataCollatorForLanguageModeling

MODEL = "distilbert/distilgpt2"
STEPS = int(sys.argv[1]) if sys.argv[1:] else 50
TOKENS = int(sys.argv[2]) if sys.argv[2:] else 96  # of a paragraph, at most


def paragraphs(count: int) -> list[str]:
    everything = "\n".join(topics.values()).split("\n\n")
    return [paragraph for paragraph in everything if len(paragraph.split()) > 8][:count]


def load(count: int) -> tuple[list[dict[str, list[int]]], DataCollatorForLanguageModeling]:
    """Tokenized paragraphs, and the function that pads them into a batch."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [
        dict(tokenizer(paragraph, truncation=True, max_length=TOKENS))
        for paragraph in paragraphs(count)
    ]
    return rows, DataCollatorForLanguageModeling(tokenizer, mlm=False)
