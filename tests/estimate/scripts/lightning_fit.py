"""Lightning, whose validation takes more than its training, and more again from a late epoch on."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1 << 16)

    def training_step(self, batch, index):
        return self.layer(batch[0]).sum()

    def validation_step(self, batch, index):
        self.log(
            "loss", self.layer(batch[0].repeat(512 if self.current_epoch > 40 else 64, 1)).sum()
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


data = DataLoader(TensorDataset(torch.ones(40_000, 8)), 8)
lightning.Trainer(
    max_epochs=100,
    check_val_every_n_epoch=5,
    accumulate_grad_batches=1000,
    num_sanity_val_steps=0,
    logger=False,
).fit(Model(), data, data)
