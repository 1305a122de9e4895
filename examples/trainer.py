"""python trainer.py [STEPS] [lora]: fine-tunes distilgpt2 with Hugging Face's Trainer."""

import sys

import text
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from vramgov import hf

steps = int(sys.argv[1]) if sys.argv[1:] else 50
rows, collate = text.load(4 * steps)
model = AutoModelForCausalLM.from_pretrained(text.MODEL, use_cache=False)
if "lora" in sys.argv:
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
arguments = TrainingArguments(
    "runs/trainer",
    per_device_train_batch_size=4,
    max_steps=steps,
    logging_steps=1,
    save_strategy="no",
)
hf.govern(Trainer(model, arguments, collate, rows), budget="3GiB").train()
