"""A student of DistilGPT2's size learns GPT-2's distribution, on 16 rows of 512 tokens."""

import torch
from torch.nn.functional import kl_div, log_softmax, softmax
from transformers import GPT2Config, GPT2LMHeadModel

import vramgov

from .run import Run

TEMPERATURE = 2.0


def _gpt2(run: Run, layers: int) -> GPT2LMHeadModel:
    small = {"vocab_size": 1024, "n_embd": 32, "n_head": 2, "n_positions": 128}
    small |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    with torch.device(run.device):
        return GPT2LMHeadModel(GPT2Config(n_layer=layers, use_cache=False, **run.size(small, {})))


def distil(run: Run) -> list[torch.nn.Module]:
    student, teacher = _gpt2(run, run.size(3, 6)), _gpt2(run, run.size(4, 12)).eval()
    if run.uses_own_options:
        student.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(student.parameters(), lr=5e-4)
    if run.budget:
        vramgov.wrap(student, optimizer, run.budget)
        vramgov.wrap(teacher, budget=run.budget)
    for _ in run.each_step():
        shape = run.size((8, 128), (16, 512))
        ids = torch.randint(student.config.vocab_size, shape).to(run.device)
        with run.autocast():
            with torch.no_grad():
                targets = softmax(teacher(ids).logits / TEMPERATURE, dim=-1)
            outputs = student(ids, labels=ids)
            guesses = log_softmax(outputs.logits / TEMPERATURE, dim=-1)
            soft_loss = kl_div(guesses, targets, reduction="batchmean") * TEMPERATURE**2
        (outputs.loss + soft_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [student]
