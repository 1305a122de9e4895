"""The demo's language model."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .text import VOCABULARY, WINDOW

BATCH = 48
_WIDTH = 48


class LanguageModel(nn.Module):
    """Two transformer layers. Every instance starts from the same weights."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(VOCABULARY, _WIDTH)
        self.positions = nn.Parameter(torch.zeros(WINDOW, _WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 2, 4 * _WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, VOCABULARY))

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.words(windows[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(WINDOW, device=windows.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())


def start(device: torch.device) -> tuple[LanguageModel, torch.optim.Optimizer]:
    model = LanguageModel().to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def batches(words: list[int]) -> Iterator[Tensor]:
    """The same endless sequence at every call."""
    windows = torch.tensor(words).unfold(0, WINDOW + 1, 1)
    generator = torch.Generator().manual_seed(0)
    while True:
        yield windows[torch.randint(len(windows), (BATCH,), generator=generator)]
