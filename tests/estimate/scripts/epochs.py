"""Epochs over loaders, with accumulation, an evaluation, an unfreezing and a checkpoint."""

import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

SAMPLES, LONGEST = 20_000, 10_000


class Sequences(torch.utils.data.Dataset):
    def __init__(self, count, longest):
        self.count, self.longest = count, longest

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.ones(self.longest if index == self.count - 7 else 8 + index % 16, dtype=int)


def loader(count, longest, **options):
    collate = lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True)  # noqa: E731
    return DataLoader(Sequences(count, longest), 4, collate_fn=collate, **options)


@torch.no_grad()
def evaluate():
    kept = [model(tokens.cuda()).mean(1).repeat(1, 4) for tokens in loader(SAMPLES, 8)]
    assert len(torch.cat(kept)) == SAMPLES


model = nn.Sequential(nn.Embedding(1 << 20, 20), nn.Linear(20, 1024)).cuda()
model[0].requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters())
steps, shapes = 0, set()
for epoch in range(100):
    if epoch == 50:
        model.requires_grad_(True)
    for index, tokens in enumerate(loader(SAMPLES + 1, LONGEST, shuffle=True)):
        shapes.add(tuple(tokens.shape))
        model(tokens.cuda()).sum().backward()
        if (index + 1) % 4096 == 0:
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
            if steps % 20 == 0:
                evaluate()
            if steps % 10**9 == 0:
                sys.exit("the real script never gets here")
    torch.save(model.state_dict(), "model.pt")

model.load_state_dict(torch.load("model.pt", mmap=True))
if (4, LONGEST) not in shapes or os.stat("model.pt").st_blocks > 4096:
    sys.exit("the longest batch did not run, or the checkpoint was written in full")
