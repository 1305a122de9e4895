"""python lora.py [STEPS [TOKENS]]: trains LoRA adapters on distilgpt2, in pieces of two samples."""

import text
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import vramgov
from vramgov import hf

rows, collate = text.load(4 * text.STEPS)
model = AutoModelForCausalLM.from_pretrained(text.MODEL, use_cache=False)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
arguments = TrainingArguments(
    "runs/lora",
    per_device_train_batch_size=4,
    max_steps=text.STEPS,
    learning_rate=1e-3,
    logging_steps=1,
    save_strategy="no",
)
trainer = Trainer(model, arguments, collate, rows)
hf.govern(trainer, policy=vramgov.Policy(max_micro_batch=2)).train()
model.save_pretrained("runs/lora")
