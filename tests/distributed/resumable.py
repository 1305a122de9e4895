"""A run that can be saved on any number of ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import vramgov
from distributed.models import Model, by_token, spread, whole
from support.training import padded_tokens

BATCH, STEPS_IN_EPOCH = 8, 5


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Tallying(torch.optim.AdamW):
    """It also has state of another shape than its parameter's."""

    def step(self):
        super().step()
        for parameter, state in self.state.items():
            state["tally"] = state.get("tally", parameter.detach().new_zeros(3)) + 1


class Run:
    """With `noisy`, each rank has its own dropout and BatchNorm, so its size matters."""

    def __init__(self, engine, run_dir, seed=0, noisy=False, **options):
        rank, size = place() if engine else (0, 1)
        torch.manual_seed(0)
        data = padded_tokens([12] * (BATCH * STEPS_IN_EPOCH), 12)
        rows = [{key: rows[i] for key, rows in data.items()} for i in range(len(data["labels"]))]
        self.loader = DataLoader(rows, BATCH // size, sampler=DistributedSampler(rows, size, rank))
        torch.manual_seed(seed)
        middle = (lambda: nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(12))) if noisy else nn.Tanh
        self.model = Model(middle).double()
        self.model.tied = nn.Linear(2, 2).double()
        self.model.tied.weight = self.model.unused.weight
        self.outer = spread(self.model, engine)
        torch.manual_seed(seed + rank)
        self.optimizer = Tallying(self.model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)
        self.gov = vramgov.Governor(
            self.outer, self.optimizer, scheduler=scheduler, run_dir=run_dir, **options
        )
        self.notes = {"rank": rank - seed, "seen": []}
        self.second = torch.optim.SGD([self.model.layers[1].bias], 0, momentum=0.5)
        self.gov.register(notes=self.notes, second=self.second)

    def train(self, until=None, after_step=lambda: None):
        outer = self.outer
        for batch in self.gov.batches(self.loader, epochs=2):
            self.gov.step(batch, lambda b: by_token(outer, b))
            self.notes["seen"].append(int(batch["input_ids"].sum()))
            self.second.step()
            after_step()
            if self.gov.steps == until:
                break
        return self

    def weights(self):
        return whole(weight.detach() for weight in self.model.parameters())

    def bits(self):
        state = [value for entry in self.optimizer.state.values() for value in entry.values()]
        tensors = whole([*self.model.state_dict().values(), *state])
        return self.gov.steps, self.notes, [tensor.numpy().tobytes() for tensor in tensors]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.gov.close()


def unbroken_weights():
    with Run(None, None) as run:
        return run.train().weights()
