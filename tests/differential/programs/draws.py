"""Random draws that the whole batch shares. They and their generators must match exactly."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from differential.parts import (
    CLASSES,
    HIDDEN,
    SAMPLES,
    VOCABULARY,
    Clock,
    Net,
    Tagger,
    Through,
    classifier,
    classify,
    dense,
    pool,
    sentences,
)
from differential.program import Job, program


def _scaled(draw, **fields):
    net = Net()
    return Job(net, lambda batch: F.cross_entropy(net(batch) * draw(), batch["y"]), **fields)


@program
def one_number_from_torch():
    return _scaled(lambda: 0.5 + torch.rand(()))


@program
def one_number_from_random():
    return _scaled(lambda: random.uniform(0.5, 1.5))


@program
def one_number_from_numpy():
    return _scaled(lambda: np.random.beta(2, 2))


@program
def gaussian_with_a_cached_twin():
    """`gauss` makes two numbers at a time, and keeps one outside the generator's words."""
    return _scaled(lambda: random.gauss(1, 0.2))


@program
def own_torch_generator():
    generator = torch.Generator().manual_seed(3)
    return _scaled(lambda: torch.rand(CLASSES, generator=generator), observe=generator.get_state)


@program
def own_python_generator():
    generator = random.Random(3)
    return _scaled(generator.random, observe=lambda: hash(generator.getstate()[1]))


@program
def own_numpy_generator():
    generator = np.random.default_rng(3)
    return _scaled(lambda: generator.uniform(0.5, 2), observe=lambda: generator.bit_generator.state)


@program
def sample_of_a_distribution():
    return _scaled(torch.distributions.Gamma(torch.full((CLASSES,), 4.0), 4.0).sample)


@program
def draw_that_is_not_used():
    return _scaled(lambda: (torch.rand(3), random.random(), 1.0)[2])


@program
def dropout_on_weights():
    net = Net()

    def loss(batch):
        weight = F.dropout(net.head.weight, 0.3)
        return F.cross_entropy(F.linear(net.features(batch), weight), batch["y"])

    return Job(net, loss)


@program
def one_dropout_mask_for_all_samples():
    return Job(*classifier(Net(lambda x: F.gelu(x) * x.new_empty(1, 1, HIDDEN).bernoulli_(0.7))))


@program
def shared_draw_as_long_as_the_batch():
    """Its entries belong to features, though there are as many as samples."""
    return Job(*classifier(Net(lambda x: F.gelu(x) * torch.rand(SAMPLES).repeat(8))))


@program
def one_draw_expanded_to_each_sample():
    net = Net()

    def loss(batch):
        time = torch.rand(1).expand(len(batch["y"]))
        return F.mse_loss(net(batch), time[:, None] * batch["target"])

    return Job(net, loss)


@program
def layers_dropped_at_random():
    net = Net()

    def loss(batch):
        hidden = net.blocks[0](batch["x"])
        for block in net.blocks[1:]:
            hidden = block(hidden) if torch.rand(()) > 0.4 else hidden
        return F.cross_entropy(net.head(pool(hidden, batch["mask"])), batch["y"])

    return Job(net, loss)


@program
def activation_chosen_at_random():
    return Job(*classifier(Net(lambda x: random.choice([F.gelu, F.silu, torch.tanh])(x))))


@program
def random_crop():
    net = Net()

    def loss(batch):
        start = np.random.randint(6)
        return classify(net, batch | {key: batch[key][:, start:] for key in ("x", "mask")})

    return Job(net, loss, dense())


@program
def mixup():
    net = Net()

    def loss(batch):
        share, order = np.random.beta(2, 2), torch.randperm(len(batch["y"]))
        logits = net(batch | {"x": batch["x"].lerp(batch["x"][order], share)})
        return F.mse_loss(logits, batch["target"].lerp(batch["target"][order], share))

    return Job(net, loss, dense())


@program
def sampled_negative_classes():
    net = Tagger()

    def loss(batch):
        logits = net(batch)[:, 0]
        negatives = logits[:, torch.randint(VOCABULARY, (6,))]
        return (negatives.logsumexp(1) - logits[:, 0]).mean()

    return Job(net, loss, sentences())


@program
def seeds_its_generator():
    net, clock = Net(nn.Dropout(0.3)), Clock()

    def loss(batch):
        torch.manual_seed(clock.step)
        return classify(net, batch)

    return Job(net, loss, before=clock.tick)


@program
def forks_its_generator():
    net = Net(nn.Dropout(0.3))

    def loss(batch):
        with torch.random.fork_rng(devices=[]):
            return classify(net, batch)

    return Job(net, loss)


@program
def dropout_beside_batch_norm():
    """It is never split, so retries and recomputation must draw the very same masks."""
    activation = nn.Sequential(Through(nn.BatchNorm1d(HIDDEN)), nn.Dropout(0.3))
    return Job(*classifier(Net(activation)))


@program(draws=True)
def shared_draw_after_draws_for_each_sample():
    net, generator = Net(nn.Dropout(0.2)), torch.Generator().manual_seed(1)
    return Job(
        net,
        lambda batch: classify(net, batch) * torch.rand((), generator=generator),
        dense(),
        observe=generator.get_state,
    )
