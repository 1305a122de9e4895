"""python plain_loop.py [STEPS [TOKENS]]: kill it at any moment, and run it again."""

import text
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import vramgov

rows, collate = text.load(4 * text.STEPS)
loader = DataLoader(rows, batch_size=4, shuffle=True, collate_fn=collate)
model = AutoModelForCausalLM.from_pretrained(text.MODEL).train()
model.to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

with vramgov.Governor(model, optimizer, run_dir="runs/plain", checkpoint_every="1min") as gov:
    gov.resume()
    for batch in gov.batches(loader, epochs=1):
        result = gov.step(batch, lambda b: model(**b, use_cache=False).loss)
        print(f"step {gov.steps}: loss {float(result.loss):.3f} in pieces of {result.pieces}")
