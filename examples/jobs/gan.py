"""The DCGAN of PyTorch's tutorial, at 128 x 128 and batch 512: two models and two optimizers."""

import itertools

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy

import vramgov

from .run import Run

NOISE = 100


def _generator(widths: list[int]) -> nn.Module:
    layers: list[nn.Module] = [nn.ConvTranspose2d(NOISE, widths[-1], 4, 1, 0, bias=False)]
    for wide, narrow in itertools.pairwise([*reversed(widths), 3]):
        layers += [nn.BatchNorm2d(wide), nn.ReLU(True)]
        layers += [nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)]
    return nn.Sequential(*layers, nn.Tanh())


def _discriminator(widths: list[int]) -> nn.Module:
    layers = [nn.Conv2d(3, widths[0], 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True)]
    for narrow, wide in itertools.pairwise(widths):
        layers += [nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), nn.BatchNorm2d(wide)]
        layers += [nn.LeakyReLU(0.2, True)]
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 4, 1, 0, bias=False), nn.Sigmoid())


def dcgan(run: Run) -> list[nn.Module]:
    widths, samples = run.size(([32, 64, 32, 32], 32), ([64, 128, 256, 512, 1024], 512))
    side = 4 * 2 ** len(widths)
    with torch.device(run.device):
        generator, discriminator = _generator(widths), _discriminator(widths)
    for_generator = torch.optim.Adam(generator.parameters(), 2e-4, (0.5, 0.999))
    for_discriminator = torch.optim.Adam(discriminator.parameters(), 2e-4, (0.5, 0.999))
    if run.budget:
        vramgov.wrap(generator, for_generator, run.budget)
        vramgov.wrap(discriminator, for_discriminator, run.budget)

    def loss(images: torch.Tensor, label: float) -> torch.Tensor:
        scores = discriminator(images).view(-1)
        return binary_cross_entropy(scores, torch.full_like(scores, label))

    for _ in run.each_step():
        discriminator.zero_grad()
        loss(torch.rand(samples, 3, side, side, device=run.device), 1).backward()
        fake = generator(torch.randn(samples, NOISE, 1, 1, device=run.device))
        loss(fake.detach(), 0).backward()
        for_discriminator.step()

        generator.zero_grad()
        loss(fake, 1).backward()
        for_generator.step()
    return [generator, discriminator]
