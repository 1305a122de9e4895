"""A bidirectional LSTM that tags packed sequences: 256 of up to 512 tokens."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import vramgov

from .run import Run

TAGS = 17


class Tagger(nn.Module):
    def __init__(self, words: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(2 * width, TAGS)

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(self.embedding(words), lengths, True, enforce_sorted=False)
        states, _ = self.lstm(packed)
        return self.tags(pad_packed_sequence(states, batch_first=True)[0])


def tagger(run: Run) -> list[nn.Module]:
    vocabulary, samples, longest = run.size((256, 128, 48), (30000, 256, 512))
    with torch.device(run.device):
        model = Tagger(vocabulary, run.size(32, 512), layers=3)
    optimizer = torch.optim.Adam(model.parameters())
    if run.budget:
        vramgov.wrap(model, optimizer, run.budget)
    for _ in run.each_step():
        lengths = torch.randint(longest // 2, longest + 1, (samples,))
        words = torch.randint(vocabulary, (samples, int(lengths.max())))
        tags = (words % TAGS).masked_fill(torch.arange(words.shape[1]) >= lengths[:, None], -100)
        optimizer.zero_grad()
        scores = model(words.to(run.device), lengths)
        nn.functional.cross_entropy(scores.flatten(0, 1), tags.to(run.device).flatten()).backward()
        optimizer.step()
    return [model]
