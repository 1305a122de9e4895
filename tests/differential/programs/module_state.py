"""Models that change themselves. An undo must restore all of it, or none."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from differential.parts import (
    CLASSES,
    HIDDEN,
    LATE,
    WIDTH,
    Block,
    Net,
    Tagger,
    Through,
    classifier,
    classify,
    dense,
    features,
    padded,
    right_mask,
    sentences,
    tag,
)
from differential.program import Job, program


class _Stateful(nn.Module):
    """An activation that calls `act(self, x)`. Tensors become its buffers."""

    def __init__(self, act, **state):
        super().__init__()
        self.act = act
        for name, value in state.items():
            is_tensor = isinstance(value, torch.Tensor)
            (self.register_buffer if is_tensor else self.__setattr__)(name, value)

    def forward(self, x):
        return self.act(self, x)


def _stateful(act, batches=None, **state):
    return Job(*classifier(Net(_Stateful(act, **state))), batches or padded())


@program(finishes=True)
def batch_norm():
    return Job(*classifier(Net(Through(nn.BatchNorm1d(HIDDEN)))))


@program
def batch_norm_with_cumulative_average():
    net = Net()
    net.head = nn.Sequential(nn.BatchNorm1d(WIDTH, momentum=None), net.head)
    return Job(*classifier(net))


@program
def instance_norm_with_running_statistics():
    norm = nn.InstanceNorm1d(HIDDEN, track_running_stats=True)
    return Job(*classifier(Net(Through(norm))), dense())


@program
def spectral_norm():
    net = Net()
    parametrizations.spectral_norm(net.blocks[1].up)
    return Job(*classifier(net))


@program
def spectral_norm_by_hook():
    net = Net()
    nn.utils.spectral_norm(net.blocks[1].down)
    return Job(*classifier(net))


@program
def pruning_by_hook():
    net = Net()
    prune.l1_unstructured(net.blocks[1].up, "weight", 0.5)
    return Job(*classifier(net))


@program
def call_counter_in_a_buffer():
    def act(self, x):
        self.calls += 1
        return F.gelu(x) * (1 + 0.1 * self.calls)

    return _stateful(act, calls=torch.zeros(()))


@program
def samples_seen_in_an_attribute():
    def act(self, x):
        self.seen += len(x)
        return F.gelu(x)

    return _stateful(act, seen=0)


@program
def history_in_a_list_of_the_module():
    def act(self, x):
        self.history.append(x.detach()[:, 0].mean())
        return F.gelu(x) - 0.1 * sum(self.history[:-1])

    return _stateful(act, history=[])


@program
def buffer_replaced_by_assignment():
    def act(self, x):
        self.centre = 0.5 * self.centre + 0.5 * x.detach()[:, 0].mean(0)
        return F.gelu(x - self.centre)

    return _stateful(act, centre=torch.zeros(HIDDEN))


@program
def table_that_grows_with_its_length():
    """The buffer and the attribute belong together."""

    def act(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.table = torch.linspace(0, 1, self.length)[:, None]
        return F.gelu(x + self.table[: x.shape[1]])

    batches = [features(right_mask(length=length)) for length in (36, 30, 44, 36)]
    return _stateful(act, batches, length=4, table=torch.zeros(4, 1))


@program
def initialised_from_the_first_batch():
    def act(self, x):
        if not self.is_ready:
            self.scale.copy_(1 / x.detach().std((0, 1)))
            self.is_ready = True
        return F.gelu(x * self.scale)

    return _stateful(act, is_ready=False, scale=torch.ones(HIDDEN))


@program
def buffer_registered_at_the_first_call():
    def act(self, x):
        if not hasattr(self, "anchor"):
            self.register_buffer("anchor", x.detach()[:, 0].mean(0))
        return F.gelu(x + self.anchor)

    return _stateful(act)


@program
def cached_property_of_the_first_shape():
    class Scaled(nn.Module):
        @functools.cached_property
        def factor(self):
            return self.rows**-0.25

        def forward(self, x):
            self.rows = len(x)
            return F.gelu(x) * self.factor

    return Job(*classifier(Net(Scaled())))


@program
def masks_cached_by_shape():
    def act(self, x):
        if x.shape[:2] not in self.cache:
            self.cache[x.shape[:2]] = torch.full((*x.shape[:2], 1), 0.5 + 0.1 * len(self.cache))
        return F.gelu(x) * self.cache[x.shape[:2]]

    return _stateful(act, cache={})


@program
def codebook_with_moving_averages():
    def act(self, x):
        first = x.detach()[:, 0]
        codes = torch.cdist(first, self.codebook).argmin(1)
        self.usage.mul_(0.9).index_add_(0, codes, torch.ones(len(codes)))
        self.codebook.index_add_(0, codes, first - self.codebook[codes], alpha=0.05)
        return F.gelu(x + self.codebook[codes][:, None])

    return _stateful(act, codebook=0.1 * torch.randn(4, HIDDEN), usage=torch.zeros(4))


@program
def observer_that_resizes_its_buffer():
    def act(self, x):
        self.peaks.resize_(len(x)).copy_(x.detach().amax((1, 2)))
        return F.gelu(x)

    return _stateful(act, peaks=torch.zeros(0))


@program
def two_buffers_swapped():
    def act(self, x):
        self.front, self.back = self.back, self.front
        return F.gelu(x + self.front)

    return _stateful(act, front=torch.randn(HIDDEN), back=torch.randn(HIDDEN))


@program
def auxiliary_loss_left_on_a_module():
    def act(self, x):
        self.penalty = x[:, 0].square().mean()
        return F.gelu(x)

    net = Net(_Stateful(act, penalty=None))
    return Job(net, lambda batch: classify(net, batch) + net.blocks[1].activation.penalty)


@program
def submodules_rotated_at_each_call():
    net = Net()
    net.turns = nn.ModuleList([nn.Tanh(), nn.Softsign(), nn.Identity()])

    def loss(batch):
        net.turns.append(net.turns.pop(0))
        return F.cross_entropy(net.turns[0](net(batch)), batch["y"])

    return Job(net, loss, observe=lambda: [type(turn).__name__ for turn in net.turns])


@program
def mode_switched_for_a_second_pass():
    net = Net(Through(nn.BatchNorm1d(HIDDEN)))

    def loss(batch):
        was_training = net.training
        net.eval()
        target = net(batch).detach()
        net.train(was_training)
        logits = net(batch)
        return F.cross_entropy(logits, batch["y"]) + F.mse_loss(logits, target)

    return Job(net, loss)


@program
def requires_grad_toggled_at_each_call():
    net = Net()

    def loss(batch):
        net.head.weight.requires_grad_(not net.head.weight.requires_grad)
        return classify(net, batch)

    return Job(net, loss, observe=lambda: net.head.weight.requires_grad)


@program(writes_weights=True)
def embedding_with_max_norm():
    net = Tagger(max_norm=4.0)
    return Job(net, lambda batch: tag(net(batch), batch), sentences())


@program(writes_weights=True)
def weights_decayed_inside_the_function():
    net = Net()

    def loss(batch):
        with torch.no_grad():
            net.blocks[0].up.weight.mul_(0.9)
        return classify(net, batch)

    return Job(net, loss)


@program
def teacher_inside_the_model():
    net = Net()
    net.slow_head = copy.deepcopy(net.head).requires_grad_(False)
    net.register_buffer("slow_bias", torch.zeros(CLASSES))

    def loss(batch):
        hidden = net.features(batch)
        net.slow_bias.data.lerp_(net.head.bias.data, 0.5)
        logits = net.head(hidden)
        target = net.slow_head(hidden).detach() + net.slow_bias
        return F.cross_entropy(logits, batch["y"]) + F.mse_loss(logits, target)

    return Job(net, loss)


@program
def metric_inside_the_model():
    import torchmetrics

    net = Net()
    net.mean = torchmetrics.MeanSquaredError()

    def loss(batch):
        logits = net(batch)
        error = net.mean(logits.detach(), batch["target"])
        return F.cross_entropy(logits, batch["y"]), {"error": error}

    return Job(net, loss, observe=lambda: (net.mean.total, net.mean.update_count))


@program(only=("step", "map", "wrap"), writes_weights=True)
def lazy_buffers():
    return Job(*classifier(Net(Through(nn.LazyBatchNorm1d(affine=False)))))


@program(without=("trainer",))
def head_replaced_between_steps():
    net, optimizers = Net(), []

    def optimizer(weights):
        optimizers.append(torch.optim.SGD(weights, 0.1))
        return optimizers[0]

    def before(step):
        if step == LATE:
            net.head = nn.Linear(WIDTH, CLASSES)
            for known in optimizers:
                known.add_param_group({"params": [*net.head.parameters()], "lr": 0.05})

    return Job(*classifier(net), before=before, optimizer=optimizer)


@program
def block_replaced_by_one_that_no_optimizer_knows():
    net = Net()

    def before(step):
        if step == 1:
            net.blocks[1] = Block(torch.tanh)

    return Job(*classifier(net), before=before)


@program
def block_thawed_between_steps():
    net = Net()
    return Job(*classifier(net), before=lambda step: net.blocks[0].requires_grad_(step >= LATE))


@program(only=("step", "wrap", "accelerate"))
def temperature_outside_the_model():
    net, scale = Net(), nn.Parameter(torch.ones(()))
    return Job(
        net,
        lambda batch: F.cross_entropy(scale * net(batch), batch["y"]),
        observe=lambda: scale,
        optimizer=lambda weights: torch.optim.SGD([*weights, scale], 0.1),
    )
