"""Paragraphs of Python's own help as training text, so that the examples need no data set."""

from pydoc_data.topics import topics

from transformers import AutoTokenizer, DataCollatorForLanguageModeling

MODEL = "distilbert/distilgpt2"


def load(count: int) -> tuple[list[dict[str, list[int]]], DataCollatorForLanguageModeling]:
    """Tokenized paragraphs, and the function that pads them into a batch."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [one for one in "\n".join(topics.values()).split("\n\n") if len(one.split()) > 8]
    rows = [dict(tokenizer(one, truncation=True, max_length=96)) for one in paragraphs[:count]]
    return rows, DataCollatorForLanguageModeling(tokenizer, mlm=False)
