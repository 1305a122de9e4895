"""Compact mode."""

import copy
import io
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import StepLR

import vramgov
from support.processes import (
    on_card,
)
from support.training import (
    DEVICE,
    at_most,
    classify,
    mlp,
    on_device,
    plain_step,
    relative_error,
    table,
)
from vramgov._compact import make_compact, state, state_bytes, step_bytes, undo_compact

pytest.importorskip("bitsandbytes")


def network():
    """With one large parameter, and values that bfloat16 holds exactly."""
    return mlp(6, 70, 70, 5, dtype=torch.bfloat16).float()


def train(model, optimizer, steps):
    generator = torch.Generator().manual_seed(1)
    batch = {"x": torch.randn(16, 6, generator=generator), "y": torch.arange(16) % 5}
    return [plain_step(model, optimizer, batch, classify) for _ in range(steps)]


def weights(model):
    return [parameter.detach().float().clone() for parameter in model.parameters()]


def moves(model, start):
    return [now - then for now, then in zip(weights(model), start, strict=True)]


def equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


@pytest.mark.parametrize(("elements", "spread"), [(20_001, 0.02), (100, 1e-5)])
def test_updates_far_below_the_step_size_add_up(elements, spread):
    def pushed(prepare):
        model = nn.ParameterList([torch.full([elements], 1.5, device=DEVICE)])
        optimizer = Adam(model.parameters(), lr=1e-4)  # bfloat16's step here is 78 times that
        prepare(model, optimizer)
        for _ in range(300):
            model[0].grad = torch.ones_like(model[0])
            optimizer.step()
        undo_compact(model, optimizer)
        return 1.5 - model[0].detach().float()

    assert not pushed(lambda model, _: model.bfloat16()).any()
    moved = pushed(make_compact)
    assert float(moved.mean()) == pytest.approx(0.03, rel=0.02)
    assert moved.std() < spread


@pytest.mark.parametrize(
    "make_optimizer",
    [
        partial(Adam, weight_decay=3.0),
        partial(AdamW, weight_decay=3.0, foreach=True),
        partial(AdamW, betas=(0.5, 0.7), eps=0.5, maximize=True, fused=True),
    ],
)
def test_the_update_follows_torch_with_each_groups_settings(make_optimizer):
    first = network()
    start, results = weights(first), []
    for model in (copy.deepcopy(first), first):
        groups = [{"params": model[2].parameters(), "lr": 0.03}, {"params": model[0].parameters()}]
        optimizer = make_optimizer(groups, lr=0.01)
        torch.manual_seed(1)
        for step in range(12):
            if step == 4 and model is first:
                make_compact(model, optimizer)
            for parameter in model.parameters():
                parameter.grad = (torch.randn(parameter.shape) + 1).to(parameter)
            optimizer.step()
        results.append(moves(model, start)[:4])
    for expected, actual in zip(*results, strict=True):
        assert relative_error([actual], [expected]) < 0.03


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_slices_and_strides_leave_the_state_unchanged(monkeypatch, layout):
    gradient = torch.randn(300, 5, 3, 3, device=DEVICE)

    def moments(layout):
        model = nn.Conv2d(5, 300, 3, bias=False).to(DEVICE, memory_format=layout)
        optimizer = Adam(model.parameters(), lr=0.1)
        model.weight.grad = gradient.contiguous(memory_format=layout)
        make_compact(model, optimizer)
        optimizer.step()
        assert model.weight.is_contiguous(memory_format=layout)
        assert (model.weight * gradient.sign()).mean() < -0.09
        undo_compact(model, optimizer)
        return [optimizer.state[model.weight][name] for name in ("exp_avg", "exp_avg_sq")]

    whole = moments(torch.contiguous_format)
    assert relative_error(whole, [0.1 * gradient, 0.001 * gradient**2]) < 0.02
    monkeypatch.setitem(state._SLICE_ELEMENTS, DEVICE, 1024)
    assert equal(moments(layout), whole)


def test_parameters_that_share_a_slice_get_their_own_updates():
    sizes = 5000, 4096, 9001, 9001
    model = nn.ParameterList([torch.zeros(size, device=DEVICE) for size in sizes])
    optimizer = Adam(model.parameters(), lr=1.0, eps=1.0)
    make_compact(model, optimizer)

    def means_after_a_step(gradients):
        for parameter, gradient in zip(model, gradients, strict=True):
            parameter.data.zero_()
            parameter.grad = None if gradient is None else torch.full_like(parameter, gradient)
        optimizer.step()
        return [float(parameter.detach().float().mean()) for parameter in model]

    assert means_after_a_step([1, None, -3, -3]) == pytest.approx([-0.5, 0, 0.75, 0.75], abs=0.01)
    assert means_after_a_step([1, 4, -3, -3]) == pytest.approx([-0.5, -0.8, 0.75, 0.75], abs=0.01)
    model[3].data = model[2].data
    assert means_after_a_step([1, 4, -3, -3]) == pytest.approx([-0.5, -0.8, 1.5, 1.5], abs=0.01)


def test_rounding_keeps_what_is_not_a_number():
    values = torch.tensor([0x7FFF_FFFF, 0x7F80_0000, -0x80_0000], dtype=torch.int32).repeat(50)
    values = values.view(torch.float32)
    expected = values.clone()
    state.round_at_random(values, torch.empty(150), torch.Generator())
    torch.testing.assert_close(values, expected, equal_nan=True)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers_hooks_and_closures_work_in_and_out_of_compact_mode(scheduler_first):
    model, events = network(), []
    optimizer = AdamW(model.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))
    if not scheduler_first:
        make_compact(model, optimizer)
    scheduler = StepLR(optimizer, 2, gamma=0.0)
    make_compact(model, optimizer)

    def closure():
        events.append("closure")
        optimizer.zero_grad()
        loss = classify(model, on_device(table(dtype=torch.float32)))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss

    for moving in (True, True, False):
        before = weights(model)
        assert optimizer.step(closure).dtype == torch.float32
        scheduler.step()
        assert equal(weights(model), before) != moving
    assert events == ["before", "closure", "after"] * 3
    assert optimizer.state[model[2].weight]["codes"].dtype == torch.uint8

    undo_compact(model, optimizer)
    optimizer.step(closure)
    assert type(optimizer) is AdamW
    assert optimizer.state[model[2].weight].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert optimizer.state[model[2].weight]["step"] == 4


def test_a_scaler_unscales_and_skips_through_a_fused_optimizer():
    model = nn.ParameterList([torch.zeros(4)])
    optimizer = Adam(model.parameters(), lr=1.0, eps=1.0, fused=True)
    make_compact(model, optimizer)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(factor * model[0].float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert model[0].tolist() == [-0.5] * 4


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_resumed_run_is_the_same_run_and_draws_no_random_numbers():
    model, other = network(), network()
    optimizer, other_optimizer = AdamW(model.parameters()), AdamW(other.parameters(), lr=1.0)
    random_state = torch.get_rng_state()
    make_compact(model, optimizer)
    make_compact(other, other_optimizer)
    train(model, optimizer, 3)
    other.load_state_dict(saved_and_loaded(model.state_dict()))
    other_optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    train(model, optimizer, 3)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.manual_seed(5)
    train(other, other_optimizer, 3)
    assert equal(weights(model), weights(other))


def test_plain_state_loads_and_state_of_another_size_is_refused():
    model = network()
    optimizer = AdamW(model.parameters())
    train(model, optimizer, 3)
    saved = saved_and_loaded(optimizer.state_dict())
    optimizer = AdamW(model.parameters())
    make_compact(model, optimizer)
    optimizer.load_state_dict(saved)

    wider = mlp(6, 70, 80, 5)
    wider_optimizer = AdamW(wider.parameters())
    make_compact(wider, wider_optimizer)
    for wrong in (saved, optimizer.state_dict()):
        with pytest.raises(vramgov.InvalidInput, match=r"4900 elements.* 5600"):
            wider_optimizer.load_state_dict(wrong)

    undo_compact(model, optimizer)
    for key, restored in optimizer.state_dict()["state"].items():
        for name, value in restored.items():
            assert relative_error([value], [saved["state"][key][name]]) < 0.03


def test_a_cnn_trains_on_float32_inputs_with_float32_statistics():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 16)
    model = nn.Sequential(*layers).to(DEVICE)
    optimizer = AdamW(model.parameters(), lr=0.003)
    batch = torch.randn(8, 3, 8, 8), torch.randn(8, 16)
    make_compact(model, optimizer)

    def loss_of(model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    losses = [plain_step(model, optimizer, batch, loss_of) for _ in range(20)]
    assert losses[-1] < losses[0] / 10
    assert model[1].running_mean.dtype == model(batch[0].to(DEVICE)).dtype == torch.float32
    assert model[0](batch[0].to(DEVICE)).dtype == torch.bfloat16
    undo_compact(model, optimizer)
    assert model[0](batch[0].to(DEVICE)).dtype == torch.float32


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_layer_that_computes_its_weight_stays_wide_and_trains(norm):
    model = nn.Sequential(nn.Linear(6, 70), norm(nn.Linear(70, 70)), nn.Linear(70, 5)).to(DEVICE)
    optimizer = AdamW(model[1].parameters(), lr=0.01)
    make_compact(model, optimizer)
    losses = train(model, optimizer, 10)
    assert losses[-1] < losses[0] - 0.02
    assert {parameter.dtype for parameter in model[1].parameters()} == {torch.float32}


def test_recurrent_layers_take_packed_sequences_and_float32_state():
    model = nn.LSTM(4, 8).to(DEVICE)
    inputs = nn.utils.rnn.pack_sequence([torch.randn(3, 4, device=DEVICE)])
    start = torch.randn(1, 1, 8, device=DEVICE), torch.randn(1, 1, 8, device=DEVICE)
    expected = model(inputs, hx=start)[1]
    make_compact(model, Adam(model.parameters()))
    assert relative_error(model(inputs, hx=start)[1], expected) < 0.02


def test_identities_ties_keys_and_types_survive_both_ways():
    model = nn.Sequential(*(nn.Linear(70, 70) for _ in range(3)), nn.Linear(70, 2).double())
    model[1].weight = model[0].weight
    model[2].weight.data = model[0].weight.data
    optimizer = AdamW(model.parameters())

    def facts():
        tied = model[2].weight.data_ptr() == model[0].weight.data_ptr()
        return tied, list(model.state_dict()), [id(parameter) for parameter in model.parameters()]

    before, dtypes, attributes = (
        facts(),
        [parameter.dtype for parameter in model.parameters()],
        {*vars(model)},
    )
    for _ in range(2):
        make_compact(model, optimizer)
        assert facts() == before
        assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    for _ in range(2):
        undo_compact(model, optimizer)
        assert facts() == before
        assert [parameter.dtype for parameter in model.parameters()] == dtypes
    assert {*vars(model)} == attributes


def test_a_language_model_trains_and_generates_without_wide_logits():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=200, n_embd=32, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).to(DEVICE).eval()
    optimizer = AdamW(model.parameters(), lr=0.02)
    make_compact(model, optimizer)
    tokens = torch.arange(1, 9, device=DEVICE)[None]
    for _ in range(30):
        plain_step(model, optimizer, tokens, lambda model, ids: model(ids, labels=ids).loss)
    assert model(tokens, labels=tokens).logits.dtype == torch.bfloat16
    assert torch.equal(model.generate(tokens[:, :2], max_new_tokens=6), tokens)


def test_a_governor_splits_a_compact_step():
    model = network()
    twin, start, batch = copy.deepcopy(model), weights(model), table(dtype=torch.float32)
    optimizer, twin_optimizer = (AdamW(net.parameters(), lr=0.01) for net in (model, twin))
    make_compact(model, optimizer)
    with vramgov.Governor(model, optimizer, policy=at_most(4)) as governor:
        for _ in range(5):
            result = governor.step(batch, partial(classify, model))
            plain_step(twin, twin_optimizer, batch, classify)
    assert len(result.pieces) == 3
    assert relative_error(moves(model, start), moves(twin, start)) < 0.15


class Custom(AdamW):
    pass


@pytest.mark.parametrize(
    ("make_optimizer", "error", "cause"),
    [
        (SGD, vramgov.InvalidInput, "SGD"),
        (Custom, vramgov.InvalidInput, "Custom"),
        (lambda _: None, vramgov.InvalidInput, "NoneType"),
        (partial(Adam, amsgrad=True), vramgov.InvalidInput, "amsgrad"),
        (lambda _: Adam(network().parameters()), vramgov.InvalidInput, "is in the model"),
        (Adam, vramgov.Error, r"bitsandbytes.*vramgov\[compact\]"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(monkeypatch, make_optimizer, error, cause):
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    model = mlp(6, 5, dtype=torch.float32)
    optimizer = make_optimizer(model.parameters())
    before, kind = weights(model), type(optimizer)
    with pytest.raises(error, match=cause):
        make_compact(model, optimizer)
    assert equal(weights(model), before)
    assert type(optimizer) is kind


def test_state_bytes_is_what_the_optimizer_keeps():
    model = network()
    optimizer = AdamW(model.parameters())
    foreseen = [state_bytes(parameter) for parameter in model.parameters()]
    make_compact(model, optimizer)
    train(model, optimizer, 1)
    entries = [optimizer.state[parameter] for parameter in model.parameters()]
    kept = [
        [tensor for key, tensor in entry.items() if key not in ("step", "seed")]
        for entry in entries
    ]
    assert [sum(tensor.nbytes for tensor in tensors) for tensors in kept] == foreseen


@on_card()
def test_a_large_embedding_steps_in_six_bytes_a_parameter_without_waiting():
    model = torch.nn.Embedding(50257, 1600, device="cuda")
    model.gain = torch.nn.Parameter(torch.ones(1600, device="cuda"))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    random_state = torch.cuda.get_rng_state()
    make_compact(model, optimizer)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    optimizer.step()
    optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    after = torch.cuda.memory_allocated()
    assert after < 6.1 * model.weight.numel()
    assert 0 <= after - before - sum(map(state_bytes, model.parameters())) < 2**21
    assert (
        0.5
        < (torch.cuda.max_memory_allocated() - after)
        / step_bytes(torch.device("cuda"), model.parameters())
        <= 1
    )
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    undo_compact(model, optimizer)
    optimizer.step()
