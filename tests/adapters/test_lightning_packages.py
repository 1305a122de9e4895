"""Lightning is published under two names."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import vramgov


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_the_callback_works_with_either(name):
    package = pytest.importorskip(name)
    sizes = []

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Linear(4, 1)

        def training_step(self, batch, index):
            return self.net(batch).square().mean()

        def on_train_batch_end(self, *_):
            if callback.governor:
                sizes.append(callback.governor.figures()["vramgov/micro_batch"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback = vramgov.lightning.GovernorCallback(policy=vramgov.Policy(max_micro_batch=2))
    batches, modules = DataLoader(torch.randn(24, 4), 8), [Module(), Module()]
    for module, callbacks in zip(modules, (None, callback), strict=True):
        options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        package.Trainer(max_epochs=1, callbacks=callbacks, **options).fit(module, batches)
    assert sizes == [2, 2, 2]
    torch.testing.assert_close(modules[0].net.weight, modules[1].net.weight)
