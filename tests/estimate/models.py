"""Factories for the tests of `estimate`."""

import torch
from torch import nn
from torch.nn import functional as F


def mlp(width=1024, depth=4):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)]
    return nn.Sequential(*blocks, nn.Linear(width, 10))


def cnn():
    widths = [(3, 64), (64, 128), (128, 256)]
    blocks = [nn.Sequential(nn.Conv2d(a, b, 3, 2), nn.BatchNorm2d(b), nn.ReLU()) for a, b in widths]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


class Routed(nn.Module):
    """Experts that each pick their tokens, as most hand-written mixtures do."""

    def __init__(self, experts=8):
        super().__init__()
        self.router = nn.Linear(256, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256))
            for _ in range(experts)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for expert, mask in zip(self.experts, F.one_hot(chosen).permute(2, 1, 0), strict=True):
            if mask.any():
                rank, token = torch.where(mask)
                out.index_add_(0, token, expert(x[token]) * weights[token, rank, None])
        return out


class Thresholded(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.wide = nn.Linear(64, 1), nn.Linear(64, 8192)

    def forward(self, x):
        return self.wide(x[self.gate(x)[:, 0] > 0])


class Remembering(nn.Module):
    """Carries a large tensor from each step to the next."""

    def __init__(self):
        super().__init__()
        self.layer, self.last = nn.Linear(1024, 1024), None

    def forward(self, x):
        out = self.layer(x)
        self.last = out.detach().repeat(8, 1)
        return out


class Sized(nn.Module):
    """Runs an input through its first layers to size the last, as many image models do."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 64, 3), nn.Conv2d(64, 64, 3), nn.Flatten())
        self.head = nn.Linear(self.features(torch.zeros(1, 1, 28, 28)).shape[1], 10)
        nn.init.orthogonal_(self.head.weight)

    def forward(self, x):
        return self.head(self.features(x))


class Halting(nn.Linear):
    def forward(self, x):
        for _ in range(50):
            x, before = super().forward(x), x
            if ((x - before).norm(dim=1) < 1e-6).all():
                break
        return x


class Stretching(nn.Linear):
    """Predicts a length, as speech synthesis does."""

    def forward(self, x):
        x = super().forward(x)
        return x.repeat(1 + int(x.exp().max()), 1)


class Choosy(nn.Linear):
    def forward(self, x):
        assert len(x) < 64, "too many for me"
        return super().forward(x)


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.patches = nn.Embedding(4, 8), nn.Conv2d(3, 8, 16, 16)

    def forward(self, x):
        return self.patches(x).flatten(2).mT + self.places.weight


def normed():
    return nn.Sequential(nn.Linear(1024, 2**17), nn.BatchNorm1d(2**17))


def lazy():
    return nn.Sequential(nn.LazyLinear(512), nn.LazyLinear(10))


def not_a_model():
    return [1, 2]
