"""One step is one update from the whole batch, whatever the split."""

import collections
import copy
import dataclasses

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import vramgov
from support.processes import (
    also_on_card,
)
from support.training import (
    DEVICE,
    HAS_VALUES,
    assert_match,
    at_most,
    classify,
    gradients,
    mlp,
    needs_values,
    on_device,
    relative_error,
    sgd,
    table,
    train_both,
)

pytestmark = also_on_card

OPTIMIZERS = {
    "adamw": lambda p: optim.AdamW(p, lr=0.01),
    "fused adam": lambda p: optim.Adam(p, lr=0.01, fused=True),
    "foreach amsgrad": lambda p: optim.Adam(p, amsgrad=True, foreach=True),
    "momentum": lambda p: optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True),
    "rmsprop": lambda p: optim.RMSprop(p, centered=True),
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ten_steps_match_with_any_optimizer(name):
    batches = [table() for _ in range(10)]
    results = train_both(
        mlp(6, 7, 5),
        batches,
        classify,
        make_optimizer=lambda model: OPTIMIZERS[name](model.parameters()),
        policy=at_most(4),
    )
    assert [result.pieces for result in results] == [[4, 4, 3]] * 10


@needs_values
def test_an_optimizer_that_needs_a_closure_gets_one():
    model, batch = mlp(6, 7, 5), table()
    twin = copy.deepcopy(model)
    twin_optimizer = optim.LBFGS(twin.parameters(), max_iter=3)

    def closure():
        twin_optimizer.zero_grad()
        (loss := classify(twin, on_device(batch))).backward()
        return loss

    twin_optimizer.step(closure)
    optimizer = optim.LBFGS(model.parameters(), max_iter=3)
    with vramgov.Governor(model, optimizer, policy=at_most(4)) as governor:
        assert governor.step(batch, lambda b: classify(model, b)).pieces == [4, 4, 3]
    assert_match(model.parameters(), twin.parameters())


@needs_values
def test_sparse_gradients():
    model = nn.Embedding(20, 3, sparse=True).double()
    results = train_both(
        model,
        [torch.randint(20, (9, 2)) for _ in range(3)],
        lambda m, x: m(x).square().mean(),
        make_optimizer=lambda m: optim.SparseAdam(m.parameters()),
        policy=at_most(4),
    )
    assert results[-1].pieces == [3, 3, 3]


def test_tied_frozen_and_thawed_weights():
    model = mlp(6, 6, 6, 6, 5)
    model[4].weight = model[2].weight

    def loss_of(model, batch):
        return classify(model, batch)

    model[0].requires_grad_(False)
    train_both(model, [table()] * 2, loss_of, policy=at_most(3))
    assert model[0].weight.grad is None
    with vramgov.Governor(model, sgd(model), policy=at_most(3)) as governor:
        governor.step(table(), lambda b: classify(model, b))
        model[0].requires_grad_(True)
        twin, batch = copy.deepcopy(model), table()
        twin.zero_grad()
        classify(twin, on_device(batch)).backward()
        governor.step(batch, lambda b: classify(model, b))
    assert_match(gradients(model), gradients(twin))


@pytest.mark.parametrize("size", [5, 32])
def test_schedule_clipping_and_scaler_match(size):
    def setup(model):
        optimizer = optim.AdamW(model.parameters(), lr=0.01)
        scheduler = optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=10)
        return optimizer, scheduler, torch.amp.GradScaler(DEVICE, growth_interval=2)

    model = mlp(6, 7, 5, dtype=torch.float32)
    twin = copy.deepcopy(model)
    optimizer, scheduler, scaler = setup(model)
    twin_optimizer, twin_scheduler, twin_scaler = setup(twin)
    options = {"scheduler": scheduler, "scaler": scaler, "max_grad_norm": 0.1}
    with vramgov.Governor(model, optimizer, policy=at_most(size), **options) as governor:
        for step in range(8):
            batch = table(32, dtype=torch.float32)
            if step == 3:
                batch["x"][20, 0] = torch.inf  # both must skip this step
            twin_optimizer.zero_grad()
            twin_scaler.scale(classify(twin, on_device(batch))).backward()
            twin_scaler.unscale_(twin_optimizer)
            norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            twin_scaler.step(twin_optimizer)
            twin_scaler.update()
            twin_scheduler.step()
            result = governor.step(batch, lambda b: classify(model, b))
            assert max(result.pieces) == size
            if step != 3:
                assert_match([result.grad_norm], [norm], 1e-5)
        assert governor.steps == 8
    assert scheduler.get_last_lr() == twin_scheduler.get_last_lr()
    assert not HAS_VALUES or scaler.state_dict() == twin_scaler.state_dict()
    assert_match(model.parameters(), twin.parameters(), 1e-5)


@pytest.mark.parametrize("outside", [False, True])
def test_autocast_inside_or_around_the_step(outside):
    model = mlp(6, 32, 5, dtype=torch.float32)
    twin, types = copy.deepcopy(model), set()
    twin_optimizer = sgd(twin)

    def loss_of(model, batch):
        types.add((logits := model(batch["x"])).dtype)
        return F.cross_entropy(logits, batch["y"], ignore_index=0)

    def autocast(enabled=True):
        return torch.autocast(DEVICE, torch.bfloat16, enabled)

    batches = [table(16, dtype=torch.float32) for _ in range(5)]
    inner = loss_of if outside else autocast()(loss_of)
    with vramgov.Governor(model, sgd(model), policy=at_most(4)) as governor, autocast(outside):
        results = [governor.step(batch, lambda b: inner(model, b)) for batch in batches]
    for batch in batches:
        twin_optimizer.zero_grad()
        autocast()(loss_of)(twin, on_device(batch)).backward()
        twin_optimizer.step()
    assert types == {torch.bfloat16}
    assert results[-1].pieces == [4] * 4
    assert_match(gradients(model), gradients(twin), 2e-2)


@needs_values
def test_a_thousand_pieces_do_not_round_bfloat16_gradients_away():
    model = nn.Linear(8, 1).to(DEVICE, torch.bfloat16)
    x = (1 + torch.rand(1024, 8)).bfloat16()
    exact = copy.deepcopy(model).double()
    (exact(x.to(DEVICE).double()) - 9).square().mean().backward()
    with vramgov.Governor(model, sgd(model), policy=at_most(1)) as governor:
        assert len(governor.step(x, lambda b: (model(b) - 9).square().mean()).pieces) == 1024
    assert relative_error(gradients(model), gradients(exact)) < 0.01


@needs_values
def test_every_sample_gets_its_own_dropout_mask_and_the_check_draws_none():
    model = nn.Linear(1, 2000).to(DEVICE)

    def loss_of(x):
        dropped = F.dropout(model(x), 0.25)
        return dropped.sum(), dropped != 0

    def masks(governor):
        torch.manual_seed(5)
        return governor.step(torch.ones(8, 1), loss_of).extras

    with vramgov.Governor(model, sgd(model), policy=at_most(2)) as governor:
        checked, later = masks(governor), masks(governor)
    assert torch.equal(checked, later)
    assert len(checked.unique(dim=0)) == 8
    assert float(checked.float().mean()) == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("size", [3, 11])
def test_extras_are_those_of_the_whole_batch(size):
    model, batch = mlp(6, 7, 5), table()

    def loss_of(b):
        logits = model(b["x"])
        right, counted = logits.argmax(1) == b["y"], b["y"] != 0
        extras = {
            "logits": logits,
            "by class": logits.T,
            "right": right.sum(),
            "accuracy": right.double().mean(),
            "counted accuracy": (right & counted).sum() / counted.sum(),
            "confidence": logits.softmax(1).mean(0),
            "constant": model[0].bias.sum(),
        }
        return F.cross_entropy(logits, b["y"]), extras

    expected = loss_of(on_device(batch))[1]
    with vramgov.Governor(model, sgd(model), policy=at_most(size)) as governor:
        result = governor.step(batch, loss_of)
    assert max(result.pieces) == size, result.note
    for name, value in expected.items():
        assert (result.extras[name].dtype, result.extras[name].shape) == (value.dtype, value.shape)
        assert not result.extras[name].requires_grad
        assert not HAS_VALUES or torch.allclose(result.extras[name], value), name


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor
    names: list
    temperature: float = 2.0


def encoding(x, y):
    from transformers import BatchEncoding

    return BatchEncoding({"x": x, "y": y})


CONTAINERS = {
    "tuple": (lambda x, y: (x, y), lambda b: b),
    "list": (lambda x, y: [x, y], lambda b: b),
    "namedtuple": (Pair, lambda b: (b.x, b.y)),
    "nested": (
        lambda x, y: {"in": [{"x": x}], "y": (y, None), "scale": torch.tensor(1.0)},
        lambda b: (b["in"][0]["x"] * b["scale"], b["y"][0]),
    ),
    "dataclass": (
        lambda x, y: Record(x, y, [f"sample {i}" for i in range(len(y))]),
        lambda b: (b.x / b.temperature, b.y[: len(b.names)]),
    ),
    "encoding": (encoding, lambda b: (b.x, b["y"])),
    "popped": (lambda x, y: {"x": x, "y": y}, lambda b: (b.pop("x"), b.pop("y"))),
    "changed in place": (lambda x, y: (x, y), lambda b: (b[0].mul_(2), b[1])),
}


@pytest.mark.parametrize("place", ["cpu", DEVICE])
@pytest.mark.parametrize("name", CONTAINERS)
def test_batches_of_any_shape(name, place):
    pack, unpack = CONTAINERS[name]
    model = mlp(6, 7, 5)
    x, y = table()["x"], table()["y"]

    def loss_of(model, batch):
        x, y = unpack(batch)
        return F.cross_entropy(model(x), y)

    with vramgov.Governor(model, sgd(model), policy=at_most(4)) as governor:
        for _ in range(2):
            batch = pack(x.to(place, copy=True), y.to(place))
            twin = copy.deepcopy(model)
            twin.zero_grad()
            loss_of(twin, on_device(pack(x.to(DEVICE, copy=True), y.to(DEVICE)))).backward()
            assert governor.step(batch, lambda b: loss_of(model, b)).pieces == [4, 4, 3]
            assert_match(gradients(model), gradients(twin))


def patches(counts):
    return {
        "counts": torch.tensor(counts),
        "y": torch.randint(5, (len(counts),)),
        "patches": torch.randn(sum(counts), 6, dtype=torch.float64),
    }


def pool_patches(model, b):
    owners = torch.repeat_interleave(b["counts"], output_size=len(b["patches"]))
    logits = b["patches"].new_zeros(len(b["y"]), 5).index_add(0, owners, model(b["patches"]))
    return F.cross_entropy(logits, b["y"], ignore_index=0)


def split_patches(batch, size):
    counts = batch["counts"].split(size)
    parts = batch["patches"].split([int(count.sum()) for count in counts])
    pieces = zip(counts, batch["y"].split(size), parts, strict=True)
    return [dict(zip(batch, piece, strict=True)) for piece in pieces]


def test_rows_that_are_not_samples_are_left_whole_and_named():
    result = train_both(mlp(6, 5), [patches([3, 1, 4, 2, 5])], pool_patches, policy=at_most(2))[0]
    assert result.pieces == [5]
    assert "batch['patches'] has 15 rows" in result.note
    assert "split=" in result.note


def test_a_function_cuts_them():
    batches = [patches([3, 1, 4, 2, 5, 2, 2]) for _ in range(4)]
    results = train_both(mlp(6, 5), batches, pool_patches, policy=at_most(3), split=split_patches)
    assert [result.pieces for result in results] == [[3, 3, 1]] * 4


@needs_values
def test_a_function_does_not_waive_the_check():
    model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)).double()
    batches = [patches([3, 2, 4, 2, 5, 2])]
    result = train_both(model, batches, pool_patches, policy=at_most(3), split=split_patches)[0]
    assert result.pieces == [6]
    assert "vramgov.Always" in result.note
    options = {"policy": at_most(3), "split": vramgov.Always(split_patches)}
    with vramgov.Governor(model, sgd(model), **options) as governor:
        assert governor.step(batches[0], lambda b: pool_patches(model, b)).pieces == [3, 3]


@pytest.mark.parametrize("reduce", [sum, lambda losses: sum(losses) / len(losses)])
@needs_values
def test_lists_of_targets(reduce):
    batch = [torch.randn(boxes, 6, dtype=torch.float64) for boxes in (2, 5, 1, 3, 4)]

    def loss_of(model, targets):
        return reduce([model(boxes).square().mean() for boxes in targets])

    def split(batch, size):
        return [batch[i : i + size] for i in range(0, len(batch), size)]

    assert len(train_both(mlp(6, 5), [batch], loss_of, policy=at_most(1))[0].pieces) == 1
    results = train_both(mlp(6, 5), [batch] * 2, loss_of, policy=at_most(2), split=split)
    assert results[-1].pieces == [2, 2, 1], results[-1].note


def test_parameters_of_another_model_get_their_gradient_once():
    model, critic, batch = mlp(6, 5), mlp(5, 1), table()
    critic(model(batch["x"].to(DEVICE))).mean().backward()
    once = [gradient.clone() for gradient in gradients(critic)]
    with vramgov.Governor(model, sgd(model), policy=at_most(4)) as governor:
        governor.step(batch, lambda b: critic(model(b["x"])).mean())
    assert_match(gradients(critic), [2 * tensor for tensor in once])


@pytest.mark.parametrize("size", [1, 4, 11])
def test_map_keeps_order_and_takes_no_gradients(size):
    model, batch = mlp(6, 7, 5), table()

    def predict(b):
        logits = model(b["x"])
        loss = F.cross_entropy(logits, b["y"], ignore_index=1)
        return {"logits": logits, "flat": logits.flatten(), "loss": loss, "nothing": None}

    expected = predict(on_device(batch))
    with vramgov.Governor(model, policy=at_most(size)) as governor:
        outputs = governor.map(batch, predict)
    assert outputs.pop("nothing") is None
    assert not any(output.requires_grad for output in outputs.values())
    assert_match(outputs.values(), [expected[name] for name in outputs])


@pytest.mark.skipif(not HAS_VALUES, reason="the dry-run GPU does not compile")
@pytest.mark.parametrize("loss_inside", [False, True])
def test_compiled_models_stay_compiled_in_few_graphs(loss_inside):
    torch.compiler.reset()
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: (runs.append(1), graph(*inputs))[1]

    def loss(logits, y):
        return F.cross_entropy(logits, y, ignore_index=0)

    model = mlp(6, 7, 5)
    twin = copy.deepcopy(model)
    compiled = torch.compile(
        lambda x, y: loss(model(x), y) if loss_inside else model(x), backend=backend
    )
    with vramgov.Governor(
        model, optim.SGD(model.parameters(), lr=0), policy=at_most(4)
    ) as governor:
        for samples in (11, 9, 13, 5, 11):
            batch = table(samples)
            batch["y"][:3] = 0
            runs.clear()
            result = governor.step(
                batch,
                lambda b: (
                    compiled(b["x"], b["y"])
                    if loss_inside
                    else loss(compiled(b["x"], None), b["y"])
                ),
            )
            twin.zero_grad()
            (expected := loss(twin(batch["x"].to(DEVICE)), batch["y"].to(DEVICE))).backward()
            assert_match([result.loss, *gradients(model)], [expected, *gradients(twin)])
            assert len(runs) >= len(result.pieces) > 1
    assert len(graphs) <= 3
