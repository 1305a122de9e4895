"""What each rank does for test_ranks.py."""

import copy
import itertools
import os
import random
import signal
import tempfile
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch import nn

import vramgov
from distributed import rank_checkpoints
from distributed.rank_runs import (
    Model,
    Pair,
    batches,
    by_token,
    main,
    picked,
    spread,
    two_terms,
    whole,
)
from support.training import assert_match, at_most, gradients, held_bytes, padded_tokens, sgd
from vramgov._distributed import reducer

FAILURES = int(os.environ.get("VRAMGOV_FAILURES", "30"))
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def check_any_pressure_on_one_rank_and_uneven_counts(engine):
    for loss_of in by_token, two_terms, picked:
        pair = Pair(engine, policy=at_most(2) if RANK == 1 else None)
        with pair.gov:
            pieces = [len(pair.step(loss_of).pieces) for _ in range(6)]
        assert RANK != 1 or max(pieces) > 1


def check_any_loss_that_changes_during_the_run(engine):
    for policy in None, at_most(2) if RANK == 1 else None:
        for first, second in itertools.pairwise([by_token, two_terms, picked, by_token]):
            pair = Pair(engine, policy=policy)
            with pair.gov:
                for loss_of in *[first] * 3, second, second, first, second:
                    pair.step(loss_of)


def check_any_operators_that_fail_the_check_leave_whole_batches_their_weight(engine):
    def odd(model, batch):
        if "writes" in oddity:
            batch["input_ids"].clamp_(max=40)
        logits = model(batch["input_ids"])
        if "couples" in oddity:
            logits = logits + 0 * logits.mean(0)
        if "cond" in oddity:
            logits = torch.cond(torch.tensor(True), torch.sin, torch.cos, (logits,))
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    pair = Pair(engine)
    with pair.gov:
        for oddity in "", "", "", "couples", "", "writes", "writes", "cond", *[""] * 4:  # noqa: B007
            pair.step(odd)
        pair.step(two_terms)


def check_any_that_ranks_agree_again_after_their_losses_have_differed(engine):
    pair = Pair(engine)
    with pair.gov:
        notes = []
        for is_odd in False, False, False, True, True, False:
            own, of_all = batches(pair.chance)
            loss_of = picked if is_odd and RANK == 1 else by_token
            expected = by_token(pair.twin, of_all)
            result = pair.gov.step(own, lambda piece, f=loss_of: f(pair.outer, piece))
            notes.append("cannot be split" in result.note)
            if not is_odd:
                assert_match([result.loss], [expected])
            for one, weight in zip(
                pair.twin.parameters(), whole(pair.model.parameters()), strict=True
            ):
                one.data.copy_(weight)
    assert notes == [False, False, False, True, True, False]


def check_any_ranks_that_cannot_reach_each_other_on_the_host(engine):
    local, network, opened = vramgov._core.LocalRanks, vramgov._core.NetworkRanks, []

    def on_network(*args):
        opened.append(way)
        with pytest.MonkeyPatch.context() as patch:
            if way == "gloo" and RANK == 0:
                patch.setenv("GLOO_DEVICE_TRANSPORT", "TCP_TLS")
            return network(*args)

    for way in "host", "network", "gloo":
        with pytest.MonkeyPatch.context() as patch:
            prefix = "elsewhere" * (way != "host" and RANK == SIZE - 1)
            patch.setattr(
                vramgov._core, "LocalRanks", lambda name, *rest, p=prefix: local(p + name, *rest)
            )
            patch.setattr(vramgov._core, "NetworkRanks", on_network)
            pair = Pair(engine, policy=at_most(2) if RANK == 1 else None)
            with pair.gov:
                assert pair.gov._parallel.channel.is_linked == (way != "gloo")
                for _ in range(3):
                    pair.step(two_terms)
            if way != "host":
                check_any_that_all_raise_if_one_cannot_go_on(engine)
    assert set(opened) == {"network", "gloo"}


def check_ddp_lone_bucket(engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reducer, "_BUCKET_BYTES", 16 << 20)
        with Pair(engine).gov as gov:
            assert gov._parallel._reducer._trade
        check_any_pressure_on_one_rank_and_uneven_counts(engine)
        check_any_failures_at_random_ranks_and_places(engine)
        check_any_that_all_raise_if_one_cannot_go_on(engine)


def check_ddp_savings_on_one_rank(engine):
    model = lambda: Model(  # noqa: E731
        lambda: nn.Sequential(
            *(nn.Linear(*one) for one in [(48, 256), *[(256, 256)] * 6, (256, 48)])
        )
    )
    pair = Pair(engine, model)
    with pair.gov:
        pair.step(by_token)
        pair.gov.budget = held_bytes() - (6 << 20) if RANK == 0 else None
        for _ in range(3):
            pair.step(by_token)
        assert (pair.gov.plan is not None) == (RANK == 0)


def check_any_failures_at_random_ranks_and_places(engine):
    chance, pending, struck = random.Random(1), [], 0

    def strike(place, *_):
        if pending == [place]:
            pending.clear()
            raise torch.OutOfMemoryError

    for failure in range(FAILURES):
        if failure % 5 == 0:  # so that some come in a first step
            pair = Pair(engine)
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


def check_any_that_all_raise_if_one_cannot_go_on(engine):
    pair = Pair(engine)
    with pair.gov:
        for when in "first", "later":
            before = whole(pair.model.state_dict().values())
            pair.gov.budget = "1KiB" if RANK == 1 else None
            with pytest.raises(vramgov.DoesNotFit):
                pair.step(by_token)
            pair.gov.budget = None
            fails = lambda model, piece: by_token(model, piece) * (1 / (RANK != 0))  # noqa: E731
            with pytest.raises(ZeroDivisionError if RANK == 0 else vramgov.Error):
                pair.step(fails)
            with pytest.raises(KeyboardInterrupt if RANK == 0 else vramgov.Error):
                pair.step(by_token if RANK else lambda *_: signal.raise_signal(signal.SIGINT))
            with pytest.raises(vramgov.InvalidInput if RANK == 0 else vramgov.Error):
                pair.gov.step(
                    padded_tokens([12] * 4, 12)["labels"][: RANK * 4].abs() % 50,
                    lambda b: pair.outer(b).mean(),
                )
            assert_match(whole(pair.model.state_dict().values()), before), when
            pair.step(by_token)


def check_any_that_no_rank_splits_if_one_cannot(engine):
    pair = Pair(engine, policy=at_most(2))
    own = padded_tokens([12] * 4, 12)

    def loss_of(piece):
        logits = pair.outer(piece["input_ids"])
        return logits.mean() + (RANK == 0 and logits.std())

    with pair.gov:
        result = pair.gov.step(own, loss_of)
        assert result.pieces == [4] and (RANK == 0 or "rank 0" in result.note)
        with pytest.raises(vramgov.InvalidInput, match="collective"):
            pair.gov.step(own, lambda piece: (dist.barrier(), by_token(pair.outer, piece))[1])


def check_ddp_frameworks(engine):
    from adapters.framework_runs import fit_module, fit_trainer

    with tempfile.TemporaryDirectory() as folder:
        for kind in ("plain", "sft") if find_spec("trl") else ("plain",):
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


def check_any_hook_sees_the_gradient_of_all_ranks(engine):
    pair = Pair(engine, policy=at_most(2))

    def clamp(parameter):
        parameter.grad.clamp_(-1e-3, 1e-3)

    for model in pair.model, pair.twin:
        model.layers[1].weight.register_post_accumulate_grad_hook(clamp)
    with pair.gov:
        pair.step(by_token)


def check_ddp_other_models_and_parameters(engine):
    pair, critic = Pair(engine, policy=at_most(1 + RANK)), Pair(engine)
    scales = [nn.Parameter(torch.ones((), dtype=torch.float64)) for _ in pair.optimizers]
    for optimizer, scale in zip(pair.optimizers, scales, strict=True):
        optimizer.add_param_group({"params": [scale]})

    def loss_of(model, batch):
        other, scale = (critic.twin, scales[1]) if model is pair.twin else (critic.outer, scales[0])
        return by_token(lambda tokens: model(tokens) * scale + other(tokens), batch)

    with pair.gov:
        with critic.gov:
            for _ in range(3):
                pair.step(loss_of)
                critic.outer(torch.tensor([1]))  # which makes DDP expect a backward pass
                critic.step(by_token)
        assert_match(scales[:1], scales[1:])
        with pytest.raises(vramgov.InvalidInput, match="governor too"):
            pair.step(loss_of)


def check_sharded_teacher(engine):
    torch.manual_seed(0)
    twins = [Model().double(), Model().double().requires_grad_(False)]
    both = nn.ModuleList(spread(copy.deepcopy(one), engine) for one in twins)
    own, everything = batches(random.Random(0))

    def loss_of(student, teacher, batch):
        return (student(batch["input_ids"]) - teacher(batch["input_ids"])).square().mean()

    with vramgov.Governor(both, sgd(both[0]), policy=at_most(1 + RANK)) as gov:
        gov.step(own, lambda piece: loss_of(*both, piece))
    loss_of(*twins, everything).backward()
    assert_match(whole(gradients(both)), gradients(twins[0]))


def check_any_real_budget_on_one_rank(engine):
    """Activations of 30 MiB, of which one rank has room for ever less, and then for all again."""
    pair = Pair(engine, savings=False)
    everything = padded_tokens([256] * 64 * SIZE, 256)
    own = {key: one.chunk(SIZE)[RANK] for key, one in everything.items()}
    counts = []
    with pair.gov:
        for room_mib in None, 16, 6, *[None] * 9:
            pair.gov.budget = room_mib and (held_bytes() + (room_mib << 20) if RANK == 1 else None)
            counts.append(len(pair.step(by_token, (own, everything)).pieces))
    adapts = RANK == 1 or engine != "ddp"
    assert (counts[0], counts[-1]) == (1, 1) and (counts[2] > counts[1] > 1) == adapts, counts


def check_sharded_failure_at_each_allocation(engine):
    """Also those of FSDP itself, between one collective and the next."""
    pair = Pair(engine, policy=at_most(4))
    with pair.gov:
        pair.step(by_token)
        seen = set()
        for turn, room_kib in enumerate(range(0, 240, 10)):
            before, both = whole(pair.model.parameters()), batches(pair.chance)
            pair.gov.budget = held_bytes() + (room_kib << 10) + 1 if turn % SIZE == RANK else None
            try:
                pair.step(by_token, both)
                seen.add("finished")
            except vramgov.DoesNotFit:
                pair.gov.budget = None
                assert_match(whole(pair.model.parameters()), before)
                seen.add("refused")
            pair.gov.budget = None
    assert seen == {"finished", "refused"}


def check_sharded_evaluation(engine):
    pair = Pair(engine, policy=at_most(2) if RANK == 1 else None)
    with pair.gov:
        for _ in range(6):
            own = batches(pair.chance)[0]["input_ids"]
            assert_match([pair.gov.map(own, pair.outer)], [pair.twin(own)])
            coupled = pair.gov.map(
                own, lambda b: pair.outer(b) - (RANK == 0) * b.flip(0)[..., None]
            )
            assert_match([coupled], [pair.twin(own) - (RANK == 0) * own.flip(0)[..., None]])
            pair.step(by_token)
        uneven = {key: one[: 1 + 4 * RANK] for key, one in padded_tokens([3] * 5, 12).items()}
        assert_match(
            [pair.gov.map(uneven, lambda b: picked(pair.outer, b))], [picked(pair.twin, uneven)]
        )
        with torch.no_grad():  # FSDP by itself, between steps
            assert_match([pair.outer(own)], [pair.twin(own)])
        for optimizer in pair.optimizers:  # which makes the governor look at the model again
            optimizer.param_groups[0]["params"].reverse()
        pair.step(by_token)
        with pytest.raises(vramgov.Error, match="together"):
            (pair.gov.map if RANK else pair.gov.step)(own, lambda b: pair.outer(b).mean())
        pair.step(by_token)


def check_sharded_parameters_that_only_some_ranks_use(engine):
    class Rare(Model):
        def has_rare(self, tokens):
            return bool((tokens == 7).any())

    pair = Pair(engine, Rare, split="never")
    with pair.gov:
        for with_seven in [], [0], [], [SIZE - 1]:
            everything = padded_tokens([12] * 2 * SIZE, 12)
            everything["input_ids"][everything["input_ids"] == 7] = 8
            everything["input_ids"][[2 * one for one in with_seven], 0] = 7
            own = {key: one.chunk(SIZE)[RANK] for key, one in everything.items()}
            pair.step(by_token, (own, everything))
            assert (pair.model.rare.grad is not None) == bool(with_seven)
        with pytest.raises(vramgov.Error, match="different sharded modules"):
            pair.gov.step(own, lambda b: sum(by_token(pair.outer, b) for _ in range(1 + RANK)))
        pair.step(by_token, (own, everything))


def check_sharded_options(engine):
    for reshard in False, True, *[2] * (SIZE == 4 and engine == "fsdp"):
        pair = Pair(engine, sharding={"reshard_after_forward": reshard}, policy=at_most(1 + RANK))
        pair.model.layers[1].set_modules_to_forward_prefetch([pair.model.layers[3]])
        with pair.gov:
            for _ in range(3):
                pair.step(two_terms)
    model = Model()
    spread(model.layers, engine, units=[])
    with pytest.raises(vramgov.InvalidInput, match="rare is trained but not sharded"):
        vramgov.Governor(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(vramgov.InvalidInput, match="Governor"):
        vramgov.wrap(model)


if __name__ == "__main__":
    reducer._BUCKET_BYTES = 8 << 10  # so that some are under way when a failure comes
    main(globals() | vars(rank_checkpoints))
