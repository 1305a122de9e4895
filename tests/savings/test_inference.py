"""What trains also evaluates and generates in its budget, and so does a model that never trains."""

import copy

import pytest
import torch
from torch import nn

import vramgov
from support import savings_models as models
from support.processes import also_on_card
from support.savings_models import MIB, Block, adamw, held_bytes, memory, train
from support.training import DEVICE, assert_match, cpu_only, needs_values, on_device
from vramgov._savings.executor import executor_of

pytestmark = also_on_card

WIDTH, ROOM_BYTES = (128, 12 * MIB) if DEVICE == "cpu" else (1024, 600 * MIB)


def blocks(count):
    return nn.Sequential(*(Block(WIDTH) for _ in range(count))).eval()


def rows(count):
    return torch.rand(count * (1 if DEVICE == "cpu" else 6), WIDTH, device=DEVICE)


def budget_for(room_bytes):
    return held_bytes() + memory().supply().overhead_bytes + room_bytes


def mean_square(model, x):
    return model(x).square().mean()


def share_on_device(model):
    weights = executor_of(model).weights
    resident = (weight for weight in model.parameters() if not weights.is_away(weight))
    return sum(it.nbytes for it in resident) / sum(it.nbytes for it in model.parameters())


def outside_the_budget(tensor):
    return tensor.detach().cpu().numpy().copy() if DEVICE == "cpu" else tensor.new_empty(0)


def assert_same(tensor, expected):
    if DEVICE == "cpu":
        assert_match([tensor], [torch.from_numpy(expected)], 1e-5)


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_a_larger_batch_is_evaluated_between_steps_without_spilling(without_gradients):
    budget = budget_for(ROOM_BYTES)
    model = blocks(4).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, weight_decay=0)
    large = rows(4096)
    with torch.no_grad():
        expected = outside_the_budget(model(large)[::64])
    vramgov.wrap(model, optimizer, budget)
    try:
        train(model, optimizer, rows(16), mean_square)
        shares = [share_on_device(model)]
        optimizer.zero_grad()
        memory().restart_peak()
        with without_gradients():
            found = model(large)[::64].clone()
        assert not memory().usage().peak_spilled_bytes
        assert_same(found, expected)
        shares.append(share_on_device(model))
        train(model, optimizer, rows(16), mean_square, steps=1)
        assert shares[1] < min(shares[0], share_on_device(model))
    finally:
        vramgov.unwrap(model)


@pytest.mark.parametrize("interface", ["wrap", "map"])
@pytest.mark.parametrize(("count", "least_share"), [(8, 1), (40, 0.3)])
def test_a_model_that_is_not_frozen_keeps_on_the_device_what_fits(interface, count, least_share):
    budget, x = budget_for(ROOM_BYTES), rows(1)
    model = blocks(count)
    with torch.no_grad():
        expected = outside_the_budget(model(x)) if DEVICE == "cpu" else None
    if interface == "wrap":
        run, close = (
            vramgov.wrap(model, budget=budget, device=DEVICE),
            lambda: vramgov.unwrap(model),
        )
    else:
        governor = vramgov.Governor(model, budget=budget, device=DEVICE, split="never")
        run, close = lambda x: governor.map(x, model), governor.close
    try:
        with torch.no_grad():
            for _ in range(3):
                assert_same(run(x), expected)
            moves = executor_of(model) and executor_of(model).weights.moves
            run(x)
        assert not memory().usage().spilled_bytes
        assert not moves or moves == executor_of(model).weights.moves
        assert executor_of(model) is None or share_on_device(model) >= least_share
    finally:
        close()


def test_a_model_that_was_wrapped_for_inference_can_train():
    model, x = blocks(4).to(DEVICE), rows(8)
    twin = copy.deepcopy(model)
    train(twin, adamw(twin), x, mean_square)
    vramgov.wrap(model, budget="min")
    try:
        with torch.no_grad():
            model(x)
        assert share_on_device(model) < 0.1
        train(model, adamw(model), x, mean_square)
        assert share_on_device(model) == 1
    finally:
        vramgov.unwrap(model)
    assert_match(model.parameters(), twin.parameters(), 1e-5)


@cpu_only
def test_in_training_mode_dropout_draws_the_same_masks_with_and_without_gradients():
    """A cached loss relies on it."""
    model, x = blocks(2).train(), rows(2048)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    vramgov.wrap(model, optimizer, budget_for(14 * MIB), host_budget=0)
    try:
        for _ in range(2):
            with torch.random.fork_rng(), torch.no_grad():
                first = model(x)[::64].clone()
            second = model(x)
            assert torch.equal(second[::64], first)
            second.mean().backward()
            del second
        assert executor_of(model).tiler.choices.has_tiles
    finally:
        vramgov.unwrap(model)


def llama():
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=16, num_hidden_layers=2, pad_token_id=3, eos_token_id=[4, 5, 6], **sizes
    )
    config.initializer_range = 0.3  # or it repeats one token
    return transformers.LlamaForCausalLM(config).to(DEVICE).eval()


@cpu_only
@pytest.mark.parametrize("interface", ["wrap", "map"])
def test_a_cache_that_is_larger_than_the_budget_does_not_end_a_generation(interface):
    model, prompts = llama(), torch.randint(7, 16, (48, 64))

    def generate(prompts):
        return model.generate(prompts, max_new_tokens=3, do_sample=False)

    expected, budget = generate(prompts), budget_for(3 * MIB)
    if interface == "map":
        with vramgov.Governor(model, budget=budget) as governor:
            found = governor.map(prompts, generate)
    else:
        try:
            found = generate(vramgov.wrap(model, budget=budget) and prompts)
        finally:
            vramgov.unwrap(model)
    assert torch.equal(found, expected)


@needs_values
@pytest.mark.parametrize("options", [{}, {"pad_token_id": 1}])
def test_map_pads_generated_rows_as_the_whole_batch_does(options):
    model, prompts = llama(), torch.randint(7, 16, (12, 5))

    def generate(prompts):
        return model.generate(prompts, max_new_tokens=24, do_sample=False, **options)

    expected, policy = generate(on_device(prompts)), vramgov.Policy(max_micro_batch=2)
    assert len({generate(pair).shape for pair in on_device(prompts).split(2)}) > 2
    with vramgov.Governor(model, policy=policy, split="always") as governor:
        assert torch.equal(governor.map(prompts, generate), expected)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_teacher_gets_what_its_students_plan_leaves(is_frozen):
    def distil(student, teacher):
        def loss_of(student, x):
            with torch.set_grad_enabled(is_frozen):
                target = teacher(x)
            return (student(x) - target).square().mean()

        optimizer = models.momentum(student)
        yield optimizer
        train(student, optimizer, x, loss_of)
        yield
        train(student, optimizer, x, loss_of, steps=2)
        yield

    x, expected = rows(512), None
    budget = budget_for(ROOM_BYTES)
    student, teacher = blocks(2).to(DEVICE), blocks(24).requires_grad_(not is_frozen).to(DEVICE)
    if DEVICE == "cpu":
        twin = copy.deepcopy(student)
        [*distil(twin, teacher)]
        expected = outside_the_budget(twin[0].up.weight)
        del twin
    steps = distil(student, teacher)
    try:
        vramgov.wrap(student, next(steps), budget)
        vramgov.wrap(teacher, budget=budget)
        next(steps)
        moves = [executor_of(model).weights.moves for model in (student, teacher)]
        next(steps)
        assert not memory().usage().peak_spilled_bytes
        assert moves == [executor_of(model).weights.moves for model in (student, teacher)]
        assert share_on_device(teacher) < share_on_device(student)
    finally:
        vramgov.unwrap(student), vramgov.unwrap(teacher)
    assert_same(student[0].up.weight, expected)


def test_a_gan_trains_in_one_budget():
    def play(generator, critic, optimizers, steps):
        for _ in range(steps):
            critic(real).mean().backward()
            fake = generator(real.flip(0))
            critic(fake.detach()).neg().mean().backward()
            optimizers[1].step()
            critic(fake).square().mean().backward()
            optimizers[0].step()
            generator.zero_grad(), critic.zero_grad()

    real, base_bytes = rows(1024), held_bytes()
    pair = [blocks(4).to(DEVICE) for _ in range(2)]
    twins = copy.deepcopy(pair)
    memory().restart_peak()
    play(*twins, [*map(models.momentum, twins)], 5)
    plain_bytes = memory().usage().peak_bytes - base_bytes
    expected = [outside_the_budget(twin[0].up.weight) for twin in twins]
    del twins
    optimizers = [*map(models.momentum, pair)]
    budget = base_bytes + memory().supply().overhead_bytes + plain_bytes // 4
    try:
        for model, optimizer in zip(pair, optimizers, strict=True):
            vramgov.wrap(model, optimizer, budget)
        play(*pair, optimizers, 4)
        memory().restart_peak()
        play(*pair, optimizers, 1)
        assert not memory().usage().peak_spilled_bytes
    finally:
        for model in pair:
            vramgov.unwrap(model)
    for model, weight in zip(pair, expected, strict=True):
        assert_same(model[0].up.weight, weight)
