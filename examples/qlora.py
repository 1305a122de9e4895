"""python qlora.py [STEPS [TOKENS [MODEL [BUDGET]]]]: QLoRA under TRL, on a model of any size.

The model is loaded into host memory, and only as much of it goes to the GPU as fits there.
"""

import sys

import text
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

import vramgov
from vramgov import hf

name = sys.argv[3] if sys.argv[3:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
budget = sys.argv[4] if sys.argv[4:] else None  # all that is free

four_bits = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=torch.bfloat16,
)
model = AutoModelForCausalLM.from_pretrained(
    name, quantization_config=four_bits, dtype=torch.bfloat16, device_map="cpu"
)
vramgov.keep_on_host(model)  # or the trainer would move all of it to the GPU

arguments = SFTConfig(
    "runs/qlora",
    per_device_train_batch_size=1,
    max_length=text.TOKENS,
    max_steps=text.STEPS,
    learning_rate=2e-4,
    logging_steps=1,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
)
trainer = SFTTrainer(
    model,
    arguments,
    train_dataset=Dataset.from_dict({"text": text.paragraphs(text.STEPS)}),
    peft_config=LoraConfig(r=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
hf.govern(trainer, budget=budget).train()
trainer.save_model()
