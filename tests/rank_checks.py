"""What each rank does for test_ranks.py. Each also trains a twin on the batch of all ranks."""

import copy
import os
import random
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from training import assert_match, at_most, held_bytes, padded_tokens

import vramgov
from vramgov._ranks import reducer

FAILURES = int(os.environ.get("VRAMGOV_FAILURES", "30"))


class Model(nn.Module):
    def __init__(self, middle=nn.Tanh):
        super().__init__()
        layers = [nn.Embedding(50, 48), nn.Linear(48, 48), middle(), nn.Linear(48, 50)]
        self.layers, self.unused = nn.Sequential(*layers), nn.Linear(2, 2)
        self.rare = nn.Parameter(torch.zeros(50))

    def forward(self, tokens):
        return self.layers(tokens)


def by_token(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())


def two_terms(model, batch):
    logits, mask = model(batch["input_ids"]), batch["attention_mask"]
    each = F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
    return each.sum() / mask.sum() + logits[:, 0].square().mean(), mask.sum()


def picked(model, batch):
    logits = model(batch["input_ids"])
    return logits[batch["attention_mask"].bool()].square().mean()


def batches(chance):
    """This rank's and that of all. Samples and tokens are uneven, and a rank may have no target."""
    sizes = [chance.randint(1, 7) for _ in range(SIZE)]
    lengths = [chance.choice([1, 1, 3, 12]) for _ in range(sum(sizes))]
    whole = padded_tokens(lengths, 12)
    if chance.random() < 0.3:
        whole["labels"][: sizes[0]] = -100
    begin = sum(sizes[:RANK])
    return {key: one[begin : begin + sizes[RANK]] for key, one in whole.items()}, whole


class Pair:
    def __init__(self, model=None, **options):
        torch.manual_seed(0)
        self.model = (model or Model()).double()
        self.ddp = DistributedDataParallel(self.model)
        self.twin = copy.deepcopy(self.model)
        self.optimizers = [torch.optim.AdamW(one.parameters()) for one in (self.model, self.twin)]
        self.gov = vramgov.Governor(self.ddp, self.optimizers[0], max_grad_norm=0.5, **options)
        self.chance = random.Random(0)

    def step(self, loss_of):
        own, whole = batches(self.chance)
        result = self.gov.step(own, lambda piece: loss_of(self.ddp, piece))
        budget, self.gov.budget = self.gov.budget, None
        self.optimizers[1].zero_grad()
        output = loss_of(self.twin, whole)
        loss, extra = output if isinstance(output, tuple) else (output, None)
        loss.backward()
        nn.utils.clip_grad_norm_(self.twin.parameters(), 0.5)
        self.optimizers[1].step()
        assert_match([result.loss], [loss])
        assert_match(self.model.parameters(), self.twin.parameters())
        assert result.extras == extra and self.model.unused.weight.grad is None
        self.gov.budget = budget
        return result


def check_pressure_on_one_rank_and_uneven_counts():
    for loss_of in by_token, two_terms, picked:
        pair = Pair(policy=at_most(2) if RANK == 1 else None)
        with pair.gov:
            pieces = [len(pair.step(loss_of).pieces) for _ in range(6)]
        assert RANK != 1 or max(pieces) > 1


def check_savings_on_one_rank():
    model = Model(
        lambda: nn.Sequential(
            *(nn.Linear(*one) for one in [(48, 256), *[(256, 256)] * 6, (256, 48)])
        )
    )
    pair = Pair(model)
    with pair.gov:
        pair.step(by_token)
        pair.gov.budget = held_bytes() - (6 << 20) if RANK == 0 else None
        for _ in range(3):
            pair.step(by_token)
        assert (pair.gov.plan is not None) == (RANK == 0)


def check_failures_at_random_ranks_and_places():
    chance, pending, struck = random.Random(1), [], 0

    def strike(place, *_):
        if pending == [place]:
            pending.clear()
            raise torch.OutOfMemoryError

    for failure in range(FAILURES):
        if failure % 5 == 0:  # so that some come in a first step
            pair = Pair()
            for index, layer in enumerate(pair.model.layers):

                def after(_, __, output, index=index):
                    strike(("forward", index))
                    if output.requires_grad:
                        output.register_hook(lambda _: strike(("backward", index)))

                layer.register_forward_hook(after)
        place = chance.choice(["forward", "backward"]), chance.randrange(4)
        is_mine = chance.randrange(SIZE) == RANK
        pending[:] = [place] * is_mine
        pair.step(by_token if failure % 10 < 5 else two_terms)
        struck += is_mine and not pending
        if failure % 5 == 4:
            pair.gov.close()
    dist.all_reduce(struck := torch.tensor(struck))
    assert struck == FAILURES


def check_that_all_raise_if_one_cannot_go_on():
    pair = Pair()
    with pair.gov:
        for when in "first", "later":
            before = copy.deepcopy(pair.model.state_dict())
            pair.gov.budget = "1KiB" if RANK == 1 else None
            with pytest.raises(vramgov.DoesNotFit):
                pair.step(by_token)
            pair.gov.budget = None
            fails = lambda model, piece: by_token(model, piece) * (1 / (RANK != 0))  # noqa: E731
            with pytest.raises(ZeroDivisionError if RANK == 0 else vramgov.Error):
                pair.step(fails)
            assert_match(pair.model.state_dict().values(), before.values()), when
            pair.step(by_token)


def check_that_no_rank_splits_if_one_cannot():
    pair = Pair(policy=at_most(2))
    own = padded_tokens([12] * 4, 12)

    def loss_of(piece):
        return by_token(pair.ddp, piece) + (RANK == 0 and pair.ddp(piece["input_ids"]).std())

    with pair.gov:
        result = pair.gov.step(own, loss_of)
        assert result.pieces == [4] and (RANK == 0 or "rank 0" in result.note)
        with pytest.raises(vramgov.InvalidInput, match="collective"):
            pair.gov.step(own, lambda piece: (dist.barrier(), by_token(pair.ddp, piece))[1])


def check_frameworks():
    from framework_runs import fit_module, fit_trainer

    with tempfile.TemporaryDirectory() as folder:
        for kind in "plain", "sft":
            plain = fit_trainer(folder, kind)
            ours = fit_trainer(folder, kind, policy=at_most(3) if RANK else None)
            assert_match(ours.model.parameters(), plain.model.parameters(), 1e-5)
            for actual, expected in zip(
                ours.state.log_history, plain.state.log_history, strict=True
            ):
                for key in expected.keys() & {"loss", "eval_loss", "num_tokens", "entropy"}:
                    assert actual[key] == pytest.approx(expected[key], rel=1e-4), key
    for accumulation in 1, 2:
        settings = {"devices": SIZE, "strategy": "ddp", "accumulate_grad_batches": accumulation}
        plain = fit_module(True, trainer_options=settings)[0]
        ours = fit_module(True, trainer_options=settings, split="auto")[0]
        assert_match(ours.parameters(), plain.parameters())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK, SIZE = dist.get_rank(), dist.get_world_size()
    reducer._BUCKET_BYTES = 8 << 10  # so that some are under way when a failure comes
    for name, check in [*globals().items()]:
        if name.startswith("check_") and any(word in name for word in sys.argv[1:] or [""]):
            check()
            print("passed:", name, flush=True)
    dist.destroy_process_group()
