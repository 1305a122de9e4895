"""Models and batches for programs.

The sizes are about the least at which trimming pays with plenty of memory, and at which weights
are offloaded. Activations take ten times the memory of the weights.
"""

import torch
from torch import nn
from torch.nn import functional as F

STEPS = 4
LATE = 2  # the index of the step at which a late habit starts
SAMPLES, LENGTH, WIDTH, HIDDEN, CLASSES, VOCABULARY = 16, 36, 64, 128, 5, 23


class Block(nn.Module):
    def __init__(self, activation=F.gelu):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.activation = activation
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(self.activation(self.up(x)))


class Net(nn.Module):
    """Three blocks, a masked mean over positions, and a head.

    `activation` runs inside the middle block, which is what `wrap` may run again.
    """

    def __init__(self, activation=F.gelu, *, block=Block):
        super().__init__()
        self.blocks = nn.Sequential(block(F.gelu), block(activation), block(F.gelu))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, batch):
        return self.head(self.features(batch))

    def features(self, batch):
        return pool(self.blocks(batch["x"]), batch["mask"])


class Tagger(nn.Module):
    """Logits for each token. `mix` gets the embeddings, and may combine their positions."""

    def __init__(self, mix=None, **embedding):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, **embedding)
        self.mix = mix or nn.Identity()
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch):
        return self.head(self.blocks(self.mix(self.embedding(batch["tokens"]))))


class Through(nn.Module):
    """Applies `layer` to channels first, as convolutions and BatchNorm want them."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.transpose(1, 2)).transpose(1, 2)


def pool(hidden, mask):
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def classify(net, batch, **options):
    return F.cross_entropy(net(batch), batch["y"], **options)


def tag(logits, batch, **options):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), **options)


def classifier(net):
    """The model and the ordinary loss function, as the first two fields of a `Job`."""
    return net, lambda batch: classify(net, batch)


def right_mask(samples=SAMPLES, length=LENGTH):
    """About a third full: two samples have the whole length, and the rest under a quarter."""
    lengths = torch.randint(2, max(length // 4, 3), (samples,))
    lengths[torch.randperm(samples)[:2]] = length
    return (torch.arange(length) < lengths[:, None]).long()


def features(mask):
    return {
        "x": torch.randn(*mask.shape, WIDTH) * mask[..., None],
        "mask": mask,
        "y": torch.randint(CLASSES, (len(mask),)),
        "target": torch.randn(len(mask), CLASSES),
        "weight": torch.rand(len(mask)),
    }


def padded(sizes=(SAMPLES,) * STEPS, length=LENGTH):
    """Padding invites a split with plenty of memory too, so it is the default."""
    return [features(right_mask(samples, length)) for samples in sizes]


def dense(sizes=(SAMPLES,) * STEPS, length=LENGTH):
    return [features(torch.ones(samples, length, dtype=torch.long)) for samples in sizes]


def tokens(mask):
    return {
        "tokens": torch.randint(1, VOCABULARY, mask.shape) * mask,
        "mask": mask,
        "labels": torch.randint(VOCABULARY, mask.shape).masked_fill(mask == 0, -100),
        "y": torch.randint(CLASSES, (len(mask),)),
    }


def sentences(length=LENGTH):
    return [tokens(right_mask(length=length)) for _ in range(STEPS)]


def with_keys(batches, **makers):
    """Adds an entry to each batch; a maker gets the batch."""
    return [batch | {key: make(batch) for key, make in makers.items()} for batch in batches]


class Clock:
    """Lets a function know the step without changing anything: pass `tick` as `before`."""

    step = 0

    def tick(self, step):
        self.step = step

    @property
    def is_late(self):
        return self.step >= LATE
