"""python lightning_resnet.py [STEPS]: fine-tunes ResNet-18 on random pictures.

BatchNorm rules out splitting, so the governor meets the budget with savings.
"""

import sys

import lightning
import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import FakeData
from torchvision.transforms import ToTensor

from vramgov.lightning import GovernorCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


steps = int(sys.argv[1]) if sys.argv[1:] else 50
loader = DataLoader(FakeData(8 * steps, (3, 128, 128), transform=ToTensor()), batch_size=8)
trainer = lightning.Trainer(
    max_epochs=1,
    devices=1,
    default_root_dir="runs/lightning",
    callbacks=[GovernorCallback(budget="min")],
)
trainer.fit(Classifier(), loader)
