"""Random graphs of objects, changed at random, come back as they were."""

import random
import types
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from torch import nn

from state.snapshots import abort, new_tracker


class Plain:
    pass


class Slotted:
    __slots__ = ("left", "right")


NAMES = ("left", "right")
HOLDERS = (Plain, Slotted, types.SimpleNamespace, nn.Module)
BRANCHES = (list, deque, dict, OrderedDict, *HOLDERS)


def new_leaf(draw):
    return draw.choice(
        [
            lambda: draw.randrange(-2, 1000),
            draw.random,
            lambda: None,
            lambda: {draw.random()},
            lambda: np.full(3, draw.random()),
            lambda: torch.full((2, 3), draw.random()).t(),
            lambda: torch.full((), draw.randrange(9)),
            lambda: nn.Parameter(torch.full((2,), draw.random())),
        ]
    )()


def put(node, value, draw):
    if isinstance(node, list | deque):
        node.insert(draw.randint(0, len(node)), value)
    elif isinstance(node, dict):
        node[draw.randrange(4)] = value
    else:
        remove_attribute(node, name := draw.choice(NAMES))
        setattr(node, name, (value,) if draw.random() < 0.2 else value)


def remove_attribute(node, name):
    if hasattr(node, name):
        delattr(node, name)


def children(node):
    if isinstance(node, list | deque | tuple):
        return [*enumerate(node)]
    if isinstance(node, dict):
        return [*node.items()]
    if isinstance(node, HOLDERS):
        return [(name, getattr(node, name)) for name in ("left", "right") if hasattr(node, name)]
    return []


def mutate(root, draw):
    node = root
    while children(node) and draw.random() < 0.8:
        node = draw.choice(children(node))[1]
    if isinstance(node, nn.Parameter) and draw.random() < 0.3:
        node.requires_grad_(not node.requires_grad)
    elif isinstance(node, torch.Tensor) and draw.random() < 0.3:
        node.data = node.detach() + 1
    elif isinstance(node, torch.Tensor):
        node.detach().add_(1)
    elif isinstance(node, np.ndarray):
        node[draw.randrange(3)] += 1
    elif isinstance(node, set):
        node.add(draw.random())
    elif isinstance(node, BRANCHES) and draw.random() < 0.6:
        put(node, draw.choice([new_leaf(draw), draw.choice(BRANCHES)(), root]), draw)
    elif isinstance(node, HOLDERS):
        remove_attribute(node, draw.choice(NAMES))
    elif isinstance(node, OrderedDict) and node:
        node.move_to_end(next(iter(node)))
    elif isinstance(node, BRANCHES) and node:
        node.popitem() if isinstance(node, dict) else node.pop()


def describe(root):
    """Every object's identity and contents."""
    found, due = {}, [root]
    while due:
        node = due.pop()
        if id(node) not in found:
            is_branch = isinstance(node, (*BRANCHES, tuple))
            items = [(key, id(child)) for key, child in children(node)]
            shown = (
                repr(sorted(node) if isinstance(node, set) else node) if not is_branch else items
            )
            found[id(node)] = shown
            due += [child for _, child in children(node)]
    return found


@pytest.mark.parametrize("seed", range(40))
def test_restoring_gives_the_original_and_rewinding_is_temporary(seed):
    draw, tracker = random.Random(seed), new_tracker()
    nodes = [root := []]
    for _ in range(60):
        new = draw.choice([draw.choice(BRANCHES)(), new_leaf(draw), draw.choice(nodes)])
        put(draw.choice(nodes), new, draw)
        nodes += [new] * isinstance(new, BRANCHES)

    def change():
        for _ in range(draw.randint(1, 30)):
            mutate(root, draw)

    for _ in range(3):
        before, snapshot = describe(root), tracker.snapshot([change])
        with snapshot.guard(abort, watch_tensors=True):
            change()
        after = describe(root)
        with snapshot.rewound():
            assert describe(root) == before
        assert describe(root) == after
        snapshot.restore(generators=False)
        assert describe(root) == before and snapshot.changes() == []
        assert tracker.snapshot([change]).digest == snapshot.digest
        change()
