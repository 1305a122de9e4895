"""python trainer.py [STEPS [TOKENS]]: fine-tunes distilgpt2 with the Trainer, in 3 GiB."""

import text
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from vramgov import hf

rows, collate = text.load(4 * text.STEPS)
model = AutoModelForCausalLM.from_pretrained(text.MODEL, use_cache=False)
arguments = TrainingArguments(
    "runs/trainer",
    per_device_train_batch_size=4,
    max_steps=text.STEPS,
    logging_steps=1,
    save_strategy="no",
)
trainer = hf.govern(Trainer(model, arguments, collate, rows), budget="3GiB")
trainer.train()
