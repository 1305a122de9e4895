"""What a program is, and the list of all of them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from differential.parts import padded

FLOAT32 = 1e-5
FLOAT64 = 1e-9


def _nothing(*_):
    return None


def _sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


@dataclass
class Job:
    """What a program builds. The default dtype is float64 meanwhile, and while it runs.

    Weights, gradients, buffers, module attributes, returned values, the batch, the global
    generators, standard output and files in the working folder are always compared. `observe`
    returns whatever else the program changes.
    """

    model: torch.nn.Module
    loss: Callable  # of a batch; it returns the loss, or the loss and a dict
    batches: list = field(default_factory=padded)
    observe: Callable = _nothing
    before: Callable = _nothing  # gets the step's index, as does `after`
    after: Callable = _nothing
    optimizer: Callable = _sgd
    is_stock: bool = False  # the loss is `model(**batch).loss`, so a Trainer needs no subclass


@dataclass(frozen=True)
class Program:
    build: Callable[[], Job]
    splits: bool = False  # under pressure it must be split, with no savings
    trims: bool = False  # it must also be trimmed with plenty of memory
    finishes: bool = False  # it cannot be split, and must not be refused
    draws: bool = False  # it draws for each sample, so micro-batches draw other numbers
    needs_grad: bool = False  # it cannot run under no_grad
    writes_weights: bool = False  # its function does, so a refusal may leave them written
    raises: bool = False  # plain PyTorch raises, and so must vramgov
    tolerance: float = FLOAT64
    only: tuple[str, ...] = ()  # the interfaces that can express it, if not all
    without: tuple[str, ...] = ()

    @property
    def name(self):
        return self.build.__name__

    @property
    def kind(self):
        return self.build.__module__.rpartition(".")[2]


PROGRAMS: dict[str, Program] = {}


def program(build=None, **traits):
    """Lists a function that builds a `Job`."""
    if build is None:
        return lambda build: program(build, **traits)
    assert build.__name__ not in PROGRAMS, f"two programs are called {build.__name__}"
    PROGRAMS[build.__name__] = Program(build, **traits)
    return build
