"""Aliases of weights, and blocks that would do something else if they ran again or later."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from differential.parts import (
    CLASSES,
    HIDDEN,
    LATE,
    SAMPLES,
    WIDTH,
    Block,
    Clock,
    Net,
    classifier,
    classify,
    dense,
    padded,
    pool,
    with_keys,
)
from differential.program import FLOAT32, Job, program


def _adam(weights):
    """Its state makes offloading weights worth while."""
    return torch.optim.AdamW(weights, 0.003, eps=1e-4)


def _coupled(net):
    """No split can stand in for the savings."""

    def loss(batch):
        logits = net(batch)
        return F.cross_entropy(logits - logits.mean(0), batch["y"])

    return net, loss


@program
def average_of_an_early_state_dict():
    net = Net()
    live = net.blocks[1].state_dict()
    average = {name: value.clone() for name, value in live.items()}

    def after(_):
        for name, value in live.items():
            average[name].lerp_(value, 0.5)

    return Job(*_coupled(net), observe=lambda: average, after=after, optimizer=_adam)


@program
def pruning_through_an_early_alias():
    net = Net()
    alias, keep = net.blocks[0].up.weight.data, torch.rand(HIDDEN, WIDTH) > 0.5
    return Job(*_coupled(net), after=lambda _: alias.mul_(keep), optimizer=_adam)


@program
def clipping_through_an_early_numpy_view():
    net = Net()
    view = net.blocks[2].down.weight.detach().numpy()
    return Job(*_coupled(net), after=lambda _: view.clip(-0.05, 0.05, out=view), optimizer=_adam)


@program
def alias_taken_after_the_first_step():
    net, aliases = Net(), []

    def after(step):
        if step == 0:
            aliases.append(net.blocks[1].up.weight.detach()[:8])
        aliases[0].mul_(0.9)

    return Job(*_coupled(net), observe=lambda: aliases, after=after, optimizer=_adam)


@program
def loss_reads_an_early_slice_of_a_weight():
    net = Net()
    rows = net.blocks[0].up.weight.detach()[:CLASSES]
    return Job(
        net, lambda b: F.cross_entropy(net.features(b) @ rows.T + net(b), b["y"]), optimizer=_adam
    )


@program
def weights_in_one_flat_vector():
    net = Net()
    flat = nn.utils.parameters_to_vector(net.parameters()).detach()
    nn.utils.vector_to_parameters(flat, net.parameters())
    return Job(*_coupled(net), observe=flat.norm, after=lambda _: flat.mul_(0.98), optimizer=_adam)


@program
def weights_rebound_between_steps():
    net = Net()

    def after(_):
        for weight in net.blocks.parameters():
            weight.data = weight.data.clamp(-0.1, 0.1)

    return Job(*_coupled(net), after=after, optimizer=_adam)


@program
def state_dict_loaded_between_steps():
    net = Net()
    start = {name: value.clone() for name, value in net.state_dict().items()}

    def before(step):
        if step == LATE:
            net.load_state_dict(start)

    return Job(*_coupled(net), before=before, optimizer=_adam)


@program
def one_block_called_three_times():
    net = Net()
    net.blocks[1] = net.blocks[2] = net.blocks[0]
    return Job(*_coupled(net), optimizer=_adam)


@program
def weight_shared_by_two_blocks():
    net = Net()
    net.blocks[2].up.weight = net.blocks[0].up.weight
    return Job(*_coupled(net), optimizer=_adam)


@program
def functional_call_with_other_weights():
    net = Net()

    def loss(batch):
        shrunk = {name: 0.8 * weight for name, weight in net.named_parameters()}
        return F.cross_entropy(torch.func.functional_call(net, shrunk, (batch,)), batch["y"])

    return Job(net, loss)


@program(needs_grad=True)
def inner_step_of_meta_learning():
    net = Net()

    def loss(batch):
        weights = dict(net.blocks[2].named_parameters(prefix="blocks.2"))
        slopes = torch.autograd.grad(classify(net, batch), [*weights.values()], create_graph=True)
        fast = {name: weights[name] - slope for name, slope in zip(weights, slopes, strict=True)}
        return F.mse_loss(torch.func.functional_call(net, fast, (batch,)), batch["target"])

    return Job(net, loss, padded(length=20))


@program
def hook_only_during_the_forward_pass():
    net = Net()

    def loss(batch):
        with net.blocks[1].up.register_forward_hook(lambda _, __, output: 2 * output):
            return classify(net, batch)

    return Job(net, loss)


@program
def global_hook_only_during_the_forward_pass():
    net = Net()

    def halve(module, _, output):
        return output / 2 if isinstance(module, nn.Linear) else None

    def loss(batch):
        with nn.modules.module.register_module_forward_hook(halve):
            return classify(net, batch)

    return Job(net, loss)


@program
def activation_swapped_between_two_passes():
    net = Net()

    def loss(batch):
        net.blocks[1].activation = torch.tanh
        first = net(batch)
        net.blocks[1].activation = F.gelu
        return F.cross_entropy(first + net(batch), batch["y"])

    return Job(net, loss, padded(length=20))


@program
def adapter_switched_off_by_a_context():
    settings = {"scale": 1.0}

    @contextlib.contextmanager
    def scaled(scale):
        settings["scale"] = scale
        try:
            yield
        finally:
            settings["scale"] = 1.0

    net = Net(lambda x: F.gelu(x * settings["scale"]))

    def loss(batch):
        with scaled(0.3):
            return classify(net, batch)

    return Job(net, loss)


@program
def condition_handed_to_a_block_by_attribute():
    class Conditioned(Block):
        shift = 0.0

        def forward(self, x):
            return super().forward(x + self.shift)

    net = Net(block=Conditioned)

    def loss(batch):
        net.blocks[1].shift = batch["weight"][:, None, None]
        try:
            return classify(net, batch)
        finally:
            del net.blocks[1].shift

    return Job(net, loss)


@program
def skip_connections_on_a_stack():
    stack = []

    class Skipping(Block):
        def forward(self, x):
            skipped = stack.pop() if stack else 0.0
            stack.append(0.5 * x)
            return super().forward(x + skipped)

    net = Net(block=Skipping)

    def loss(batch):
        stack.clear()
        value = classify(net, batch)
        stack.clear()
        return value

    return Job(net, loss, observe=lambda: len(stack))


@program
def cached_parametrization():
    net = Net()
    nn.utils.parametrizations.weight_norm(net.blocks[1].up)

    def loss(batch):
        with parametrize.cached():
            return classify(net, batch)

    return Job(net, loss)


@program
def torch_function_mode_during_the_forward_pass():
    class Sharper(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            return args[0].relu() if function is F.gelu else function(*args, **kwargs or {})

    net = Net()

    def loss(batch):
        with Sharper():
            return classify(net, batch)

    return Job(net, loss)


@program(tolerance=FLOAT32)
def autocast_inside_the_function():
    net, coupled = _coupled(Net().float())

    def loss(batch):
        with torch.autocast("cpu", torch.bfloat16):
            return coupled(batch).float()

    return Job(net, loss, with_keys(padded(length=16), x=lambda batch: batch["x"].float()))


@program
def block_that_asks_for_the_grad_mode():
    return Job(*_coupled(Net(lambda x: F.gelu(x) if torch.is_grad_enabled() else x.relu())))


@program
def block_that_writes_its_input():
    class InPlace(Block):
        def forward(self, x):
            return super().forward(x.mul_(0.9))

    net = Net(block=InPlace)
    return Job(net, lambda batch: classify(net, batch | {"x": batch["x"].clone()}))


@program(writes_weights=True)
def block_that_shrinks_its_weights_through_data():
    class Shrinking(Block):
        def forward(self, x):
            self.up.weight.data.mul_(0.95)
            return super().forward(x)

    return Job(*_coupled(Net(block=Shrinking)), optimizer=_adam)


@program(writes_weights=True)
def weights_perturbed_for_the_forward_pass_only():
    """The backward pass sees the restored weights."""
    net, coupled = _coupled(Net())

    def loss(batch):
        net.blocks[1].down.weight.data.mul_(2)
        value = coupled(batch)
        net.blocks[1].down.weight.data.div_(2)
        return value

    return Job(net, loss)


@program
def saved_activation_rounded_through_data():
    def act(x):
        result = x.tanh()
        result.data.mul_(4).round_().div_(4)
        return result

    return Job(*_coupled(Net(act)))


@program
def saved_activation_rebound_through_data():
    def act(x):
        result = x.sin()
        x.data = x.data.sign()
        return result

    return Job(*_coupled(Net(act)))


@program
def noise_filled_after_it_is_saved():
    """The operator behind RReLU gets an empty tensor, which autograd saves first."""
    return Job(*_coupled(Net(nn.RReLU(0.1, 0.9))))


@program
def function_that_fills_what_it_has_saved():
    class Late(torch.autograd.Function):
        @staticmethod
        def forward(context, x, slope):
            context.save_for_backward(slope)
            return x.sin()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0], None

    def act(x):
        slope = torch.zeros_like(x)
        result = Late.apply(x, slope)
        slope.data.copy_(x.detach().cos())
        return result

    return Job(*_coupled(Net(act)))


@program
def activations_in_place_on_views():
    def act(x):
        x[..., 64:].mul_(0.5)
        x[..., :64].relu_()
        return x

    return Job(*_coupled(Net(act)))


@program
def complex_and_conjugate_activations():
    def act(x):
        pairs = torch.view_as_complex(x.unflatten(2, (-1, 2)))
        return torch.view_as_real(pairs.conj() * pairs.roll(1, 2)).flatten(2)

    return Job(*_coupled(Net(act)))


@program(raises=True)
def saved_tensor_changed_in_place():
    return Job(*_coupled(Net(lambda x: x.sigmoid().mul_(2))))


@program(raises=True)
def saved_tensor_changed_in_place_late():
    clock = Clock()
    net = Net(lambda x: x.sigmoid().mul_(2) if clock.is_late else x.sigmoid() * 2)
    return Job(*classifier(net), before=clock.tick)


@program(raises=True)
def input_of_a_block_changed_after_its_call():
    net = Net()

    def loss(batch):
        first = net.blocks[0](batch["x"])
        last = net.blocks[2](net.blocks[1](first))
        return F.cross_entropy(net.head(pool(first.add_(last), batch["mask"])), batch["y"])

    return Job(net, loss)


@program
def wide_head_whose_logits_are_changed_in_place():
    """Its loss could be computed in chunks."""
    net = Net()
    net.head = nn.Linear(WIDTH, 1024, bias=False)

    def loss(batch):
        logits = net.head(net.blocks(batch["x"]))
        logits[..., 0] = -20.0
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    labels = {"labels": lambda _: torch.randint(1, 1024, (SAMPLES, 10))}
    return Job(net, loss, with_keys(dense(length=10), **labels))
