"""U-Nets with BatchNorm and a Dice loss over the whole batch. Both couple the samples."""

import itertools

import torch
from torch import Tensor, nn

import vramgov

from .run import Run


class DoubleConv(nn.Sequential):
    def __init__(self, dims: int, inputs: int, outputs: int) -> None:
        conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
        super().__init__()
        for width in (inputs, outputs):
            self.extend([conv(width, outputs, 3, padding=1), norm(outputs), nn.ReLU(inplace=True)])


class UNet(nn.Module):
    def __init__(self, dims: int, widths: list[int]) -> None:
        super().__init__()
        up = nn.ConvTranspose2d if dims == 2 else nn.ConvTranspose3d
        downward = itertools.pairwise([1, *widths])
        upward = [*itertools.pairwise(reversed(widths))]
        self.pool = (nn.MaxPool2d if dims == 2 else nn.MaxPool3d)(2)
        self.encoders = nn.ModuleList(DoubleConv(dims, *pair) for pair in downward)
        self.ups = nn.ModuleList(up(*pair, 2, stride=2) for pair in upward)
        self.decoders = nn.ModuleList(DoubleConv(dims, *pair) for pair in upward)
        self.head = (nn.Conv2d if dims == 2 else nn.Conv3d)(widths[0], 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for encoder in self.encoders[:-1]:
            skips.append(encoder(x))
            x = self.pool(skips[-1])
        x = self.encoders[-1](x)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


def batch_dice(logits: Tensor, labels: Tensor) -> Tensor:
    guesses = logits.sigmoid()
    return 1 - (2 * (guesses * labels).sum() + 1) / (guesses.sum() + labels.sum() + 1)


def unet(run: Run) -> list[nn.Module]:
    """The classic one, on 8 images of 512 x 512."""
    widths, side = run.size(([16, 32, 64], 64), ([64, 128, 256, 512, 1024], 512))
    return _train(run, widths, (8, 1, side, side))


def unet_3d(run: Run) -> list[nn.Module]:
    """On 2 volumes of 128 voxels a side."""
    widths, side = run.size(([16, 32, 64], 16), ([32, 64, 128, 256, 512], 128))
    return _train(run, widths, (run.size(8, 2), 1, side, side, side))


def _train(run: Run, widths: list[int], shape: tuple[int, ...]) -> list[nn.Module]:
    with torch.device(run.device):
        model = UNet(len(shape) - 2, widths)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.99, nesterov=True)
    if run.budget:
        vramgov.wrap(model, optimizer, run.budget)
    for _ in run.each_step():
        images = torch.randn(shape, device=run.device)
        optimizer.zero_grad()
        batch_dice(model(images), images > 1).backward()
        optimizer.step()
    return [model]
