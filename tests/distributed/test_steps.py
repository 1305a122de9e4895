"""Steps and maps on ranks that are short of memory in different ways."""

import copy
import os
import random
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import vramgov
from distributed.models import (
    Model,
    Pair,
    by_token,
    coupled,
    even_batches,
    is_last_rank,
    rank,
    spread,
    summed,
    two_terms,
    uneven_batches,
    whole,
)
from distributed.pool import exhaustive, on_ranks
from support.training import assert_match, at_most, gradients, held_bytes, padded_tokens, sgd
from support.unseen import Unseen

FAILURES = int(os.environ.get("VRAMGOV_FAILURES", "20"))


@on_ranks("ddp", "fsdp", "ddp-4", "hybrid-4")
@pytest.mark.parametrize("loss_of", [by_token, summed, two_terms])
def test_the_gradient_is_the_mean_of_the_ranks_own_however_they_split(engine, loss_of):
    pair = Pair(engine, policy=at_most(2) if rank() == 1 else None)
    with pair.gov:
        pieces = [len(pair.step(loss_of).pieces) for _ in range(5)]
    assert rank() != 1 or max(pieces) > 1


@on_ranks("ddp", "fsdp")
def test_the_loss_may_change_during_the_run(engine):
    pair = Pair(engine, policy=at_most(2) if rank() == 1 else None)
    with pair.gov:
        for loss_of in by_token, by_token, two_terms, coupled, summed, by_token:
            pair.step(loss_of)


@on_ranks("ddp", "fsdp")
def test_a_rank_whose_batch_cannot_be_split_runs_it_whole(engine):
    def loss_of(model, batch):
        return coupled(model, batch) if "coupled" in batch else by_token(model, batch)

    pair = Pair(engine, policy=at_most(2))
    with pair.gov:
        for _ in range(2):
            batches = even_batches()
            batches[0]["coupled"] = torch.ones(4)
            assert pair.step(loss_of, batches).pieces == ([2, 2] if rank() else [4])


@on_ranks("ddp", "fsdp")
@pytest.mark.parametrize("is_short", [False, True], ids=["plenty", "short"])
def test_the_documented_loss_is_the_token_mean_over_all_ranks(engine, is_short):
    model = Model().double()
    twin, chance = copy.deepcopy(model), random.Random(0)
    outer, twin_optimizer = spread(model, engine), sgd(twin)

    def loss_of(b):
        logits = outer(b["input_ids"]).flatten(0, 1)
        summed = F.cross_entropy(logits, b["labels"].flatten(), reduction="sum")
        return summed * dist.get_world_size() / tokens

    with vramgov.Governor(outer, sgd(model)) as gov:
        for _ in range(3):
            batches = [padded_tokens(chance.choices([9, 200], k=size), 200) for size in (5, 32)]
            batch = batches[rank()]
            dist.all_reduce(tokens := (batch["labels"] != -100).sum())
            gov.budget = held_bytes() + (3 << 20) if is_short and rank() else None
            result = gov.step(batch, loss_of)
            gov.budget = None
            assert not (is_short and rank()) or len(result.pieces) > 1
            twin_optimizer.zero_grad()
            joined = {key: torch.cat([part[key] for part in batches]) for key in batch}
            by_token(twin, joined).backward()
            twin_optimizer.step()
            assert_match(whole(model.parameters()), twin.parameters())


@on_ranks("ddp", "fsdp")
def test_a_stock_language_model_is_trimmed_on_the_rank_that_has_padding(engine):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    twin = transformers.LlamaForCausalLM(config)
    model = copy.deepcopy(twin)
    outer = spread(model, engine, units=model.model.layers)
    batches = [padded_tokens([256] * 2, 256), padded_tokens([256] + [8] * 15, 256)]
    with vramgov.Governor(outer, sgd(model)) as gov:
        note = gov.step(batches[rank()], lambda batch: outer(**batch).loss).note
    (sum(twin(**batch).loss for batch in batches) / 2).backward()
    assert_match(whole(gradients(model)), gradients(twin), 1e-5)
    assert ("trimmed" in note) == rank(), note


@on_ranks("ddp")
def test_one_rank_alone_uses_savings(engine):
    def wide():
        sizes = [(48, 256), *[(256, 256)] * 6, (256, 48)]
        return nn.Sequential(*(nn.Linear(*size) for size in sizes))

    pair = Pair(engine, lambda: Model(wide))
    with pair.gov:
        pair.step(by_token)
        pair.gov.budget = held_bytes() - (6 << 20) if rank() == 0 else None
        for _ in range(3):
            pair.step(by_token)
        assert (pair.gov.plan is not None) == (rank() == 0)


class Shortage:
    """Raises at the place for which it is armed, until the governor has counted a retry. It keeps
    no count of its own, which an undone attempt would lose."""

    def __init__(self, pair):
        self._telemetry = pair.gov._engine.telemetry
        self.arm(None)
        for index, layer in enumerate(pair.model.layers):
            layer.register_forward_hook(lambda _, __, output, at=index: self._watch(at, output))

    def arm(self, place):
        self.place, self._retries = place, self._telemetry.events["retry"]

    def _watch(self, index, output):
        if type(output) is torch.Tensor:  # and not one without values
            self._strike(("forward", index))
            if output.requires_grad:
                output.register_hook(lambda _: self._strike(("backward", index)))

    def _strike(self, place):
        if place == self.place and self._telemetry.events["retry"] == self._retries:
            raise torch.OutOfMemoryError


@on_ranks("ddp", "fsdp", exhaustive("ddp-4"), "hybrid-4")
def test_attempts_fail_on_random_ranks_at_random_places(engine):
    chance = random.Random(1)
    for run in range(FAILURES // 5):  # so that some come in a first step
        pair = Pair(engine)
        shortage = Shortage(pair)
        with pair.gov:
            for _ in range(5):
                places = [(chance.choice(["forward", "backward"]), chance.randrange(4))]
                places += [chance.choice([None, ("backward", chance.randrange(4))]), None, None]
                shortage.arm(places[(rank() + chance.randrange(4)) % dist.get_world_size()])
                result = pair.step(two_terms if run % 2 else by_token, even_batches())
                assert result.retries == bool(shortage.place)


@on_ranks("ddp", "ddp-3")
@pytest.mark.parametrize("failing", [[1], [0, 1]], ids=["one", "two"])
@pytest.mark.parametrize("layer", [0, 1, 3])
def test_no_rank_repeats_its_call_when_others_fail_after_sending_buckets(engine, failing, layer):
    pair, calls = Pair(engine), Unseen()
    shortage = Shortage(pair)
    if rank() not in failing:
        pair.model.register_forward_hook(lambda *_: calls.append(None))
    with pair.gov:
        pair.step(by_token, even_batches())
        shortage.arm(("backward", layer) if rank() in failing else None)
        result = pair.step(by_token, even_batches())
        assert result.retries == (rank() in failing)
        pair.step(by_token, even_batches())
    assert rank() in failing or len(calls) == 3


@on_ranks("ddp")
def test_buckets_leave_during_the_backward_pass_from_the_second_step_on(engine):
    pair, counts = Pair(engine), []
    launched = dist.group.WORLD._get_sequence_number_for_group

    def watch(_, __, output):
        before = launched()
        output.register_hook(lambda _: counts.append(launched() - before))

    pair.model.layers[0].register_forward_hook(watch)
    with pair.gov:
        for _ in range(3):
            pair.step(by_token, even_batches())
    assert [count > 0 for count in counts] == [False, True, True]


@on_ranks("ddp", "fsdp")
@pytest.mark.parametrize("steps_before", [0, 1])
def test_all_ranks_raise_if_one_cannot_go_on(engine, steps_before):
    pair = Pair(engine)
    with pair.gov:
        for _ in range(steps_before):
            pair.step(by_token, even_batches())
        before = whole(pair.model.state_dict().values())
        pair.gov.budget = "1KiB" if rank() == 1 else None
        with pytest.raises(vramgov.DoesNotFit):
            pair.step(by_token)
        pair.gov.budget = None
        with pytest.raises(ZeroDivisionError if rank() == 0 else vramgov.Error):
            pair.step(lambda model, batch: by_token(model, batch) * (1 / rank()))
        with pytest.raises(KeyboardInterrupt if rank() == 0 else vramgov.Error):
            pair.step(by_token if rank() else lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(vramgov.InvalidInput if rank() == 0 else vramgov.Error):
            tokens = torch.ones(4, 12, dtype=torch.long)
            pair.gov.step(tokens, lambda b: pair.outer(b).mean() if rank() else pair.outer(b))
        assert_match(whole(pair.model.state_dict().values()), before)
        pair.step(by_token)


@on_ranks("ddp", "fsdp")
def test_a_rank_follows_its_own_budget(engine):
    """Activations of 30 MiB, of which one rank has room for ever less, and then for all again."""
    pair, batches, counts = Pair(engine, savings=False), even_batches(64, 256), []
    with pair.gov:
        for room_mib in None, 16, 6, *[None] * 9:
            is_short = room_mib and rank() == 1
            pair.gov.budget = held_bytes() + (room_mib << 20) if is_short else None
            counts.append(len(pair.step(by_token, batches).pieces))
    adapts = rank() == 1 or engine != "ddp"
    assert (counts[0], counts[-1]) == (1, 1) and (counts[2] > counts[1] > 1) == adapts, counts


@on_ranks("ddp")
def test_the_function_may_call_another_governed_model_and_still_splits(engine):
    pair, critic = Pair(engine, policy=at_most(1 + rank())), Pair(engine)

    critic_outer, critic_twin = critic.outer, critic.twin

    def loss_of(model, batch):
        other = critic_twin if isinstance(model, Model) else critic_outer
        return by_token(lambda tokens: model(tokens) + other(tokens), batch)

    with pair.gov, critic.gov:
        for _ in range(3):
            assert len(pair.step(loss_of, even_batches()).pieces) > 1
            critic.outer(torch.tensor([1]))  # which makes DDP expect a backward pass
            critic.step(by_token)


@on_ranks("fsdp")
def test_a_sharded_teacher_that_the_governor_has_too_lets_the_batch_split(engine):
    twins = [Model().double(), Model().double().requires_grad_(False)]
    both = nn.ModuleList(spread(copy.deepcopy(twin), engine) for twin in twins)
    batches = even_batches()

    def loss_of(student, teacher, batch):
        return (student(batch["input_ids"]) - teacher(batch["input_ids"])).square().mean()

    with vramgov.Governor(both, sgd(both[0]), policy=at_most(1 + rank())) as gov:
        assert len(gov.step(batches[rank()], lambda batch: loss_of(*both, batch)).pieces) == 4
    (sum(loss_of(*twins, batch) for batch in batches) / len(batches)).backward()
    assert_match(whole(gradients(both)), gradients(twins[0]))


@on_ranks("fsdp")
def test_memory_runs_out_at_each_allocation_of_fsdp(engine):
    pair, seen = Pair(engine, policy=at_most(4)), set()
    with pair.gov:
        pair.step(by_token)
        for turn, room_kib in enumerate(range(0, 240, 10)):
            before, batches = whole(pair.model.parameters()), uneven_batches(pair.chance)
            pair.gov.budget = held_bytes() + (room_kib << 10) + 1 if turn % 2 == rank() else None
            try:
                pair.step(by_token, batches)
                seen.add("finished")
            except vramgov.DoesNotFit:
                pair.gov.budget = None
                assert_match(whole(pair.model.parameters()), before)
                seen.add("refused")
            pair.gov.budget = None
    assert seen == {"finished", "refused"}


@on_ranks("fsdp")
def test_no_rank_starts_again_if_another_has_an_effect(engine):
    def loss_of(model, batch):
        loss = by_token(model, batch)
        if rank() == 0 and model is pair.outer:
            print("logged")
            calls.append(None)
        return loss

    pair, batches, calls = Pair(engine), even_batches(32, 200), Unseen()
    with pair.gov:
        pair.gov.budget = held_bytes() + (6 << 20) if rank() else None
        results = [pair.step(loss_of, batches) for _ in range(2)]
    assert len(calls) == (0 if rank() else 2)
    assert all(result.pieces == [32] and bool(result.spilled_bytes) == rank() for result in results)
    assert "rank 0 can neither split" in results[1].note or rank() == 0


@on_ranks("fsdp")
def test_sharded_ranks_map_together(engine):
    pair = Pair(engine, policy=at_most(2) if rank() == 1 else None)
    outer, mixes = pair.outer, rank() == 0
    with pair.gov:
        for _ in range(3):
            own = uneven_batches(pair.chance)[rank()]["input_ids"]
            assert_match([pair.gov.map(own, outer)], [pair.twin(own)])
            mixed = pair.gov.map(own, lambda b: outer(b) - mixes * b.flip(0)[..., None])
            assert_match([mixed], [pair.twin(own) - mixes * own.flip(0)[..., None]])
            pair.step(by_token)
        uneven = {key: rows[: 1 + 4 * rank()] for key, rows in padded_tokens([3] * 5, 12).items()}
        loss = pair.gov.map(uneven, lambda b: by_token(outer, b))
        assert_match([loss], [by_token(pair.twin, uneven)])
        with torch.no_grad():  # FSDP by itself, between steps
            assert_match([outer(own)], [pair.twin(own)])
        for optimizer in pair.optimizers:  # which makes the governor look at the model again
            optimizer.param_groups[0]["params"].reverse()
        pair.step(by_token)
        with pytest.raises(vramgov.Error, match="together"):
            (pair.gov.map if rank() else pair.gov.step)(own, lambda b: outer(b).mean())
        pair.step(by_token)


@on_ranks("ddp", "fsdp")
def test_parameters_that_only_some_ranks_use(engine):
    class Rare(Model):
        def has_rare(self, tokens):
            return bool((tokens == 7).any())

    pair = Pair(engine, Rare, split="never")
    with pair.gov:
        for with_seven in [], [0], [], [1]:
            batches = even_batches(2)
            for index, batch in enumerate(batches):
                batch["input_ids"][batch["input_ids"] == 7] = 8
                batch["input_ids"][0, 0] = 7 if index in with_seven else 8
            pair.step(by_token, batches)
            assert (pair.model.rare.grad is not None) == bool(with_seven)


@on_ranks("fsdp")
def test_ranks_that_run_different_sharded_modules_all_raise(engine):
    pair = Pair(engine, split="never")
    with pair.gov:
        with pytest.raises(vramgov.Error, match="different sharded modules"):
            pair.step(lambda model, b: sum(by_token(model, b) for _ in range(1 + is_last_rank())))
        pair.step(by_token)


@on_ranks("fsdp-4")
@pytest.mark.parametrize("reshard", [False, True, 2])
def test_resharding_and_prefetching(engine, reshard):
    pair = Pair(engine, sharding={"reshard_after_forward": reshard}, policy=at_most(1 + rank()))
    pair.model.layers[1].set_modules_to_forward_prefetch([pair.model.layers[3]])
    with pair.gov:
        for _ in range(3):
            pair.step(two_terms)


@on_ranks("fsdp")
def test_wrap_refuses_a_sharded_model(engine):
    with pytest.raises(vramgov.InvalidInput, match="Governor"):
        vramgov.wrap(spread(Model(), engine))
