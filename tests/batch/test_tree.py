"""The tree walker, on seeded random nests."""

import dataclasses
import random
from collections import OrderedDict, deque, namedtuple
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from vramgov._batch.tree import Tree, map_tensors, tensors_in

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


CONTAINERS = (
    lambda first, second: [first, second],
    lambda first, second: (first, second),
    lambda first, second: {"b": first, "a": second},
    lambda first, second: OrderedDict(b=first, a=second),
    lambda first, second: MappingProxyType({"b": first, "a": second}),
    Pair,
    Record,
)


def nest(seed, make_tensor):
    """The same seed gives the same shape. `make_tensor` is given 0, 1, 2... from left to right."""
    generator, count = random.Random(seed), iter(range(99))

    def make(depth):
        if depth < 5 and generator.random() < 0.7:
            return generator.choice(CONTAINERS)(make(depth + 1), make(depth + 1))
        if generator.random() < 0.6:
            return make_tensor(next(count))
        return generator.choice([None, "text", 1.5, ["a", "b"], ()])

    return make(0)


@pytest.mark.parametrize("seed", range(20))
def test_finding_mapping_and_rebuilding_agree(seed):
    root, expected = nest(seed, torch.tensor), repr(nest(seed, lambda at: torch.tensor(at + 100)))
    tensors, tree = tensors_in(root), Tree(root, "batch")
    assert [int(tensor) for tensor in tensors] == [*range(len(tensors))]
    assert [leaf for leaf in tree.leaves if torch.is_tensor(leaf)] == tensors
    assert repr(map_tensors(torch.Tensor, lambda tensor: tensor + 100, root)) == expected
    moved = [leaf + 100 if torch.is_tensor(leaf) else leaf for leaf in tree.leaves]
    assert repr(tree.build(moved)) == expected
    assert repr(root) == repr(nest(seed, torch.tensor))


def test_only_containers_that_change_are_rebuilt():
    untouched, weight = [torch.ones(1)], torch.nn.Parameter(torch.ones(1))
    root = {"untouched": untouched, "recent": deque([weight], maxlen=3)}
    assert map_tensors(torch.Tensor, lambda tensor: tensor, root) is root
    mapped = map_tensors(torch.nn.Parameter, lambda _: "replaced", root)
    assert mapped["untouched"] is untouched and root["recent"][0] is weight
    assert (list(mapped["recent"]), mapped["recent"].maxlen) == (["replaced"], 3)


def test_a_container_may_hold_itself():
    root = [torch.ones(1)]
    root += [root, {"again": root}]
    assert len(tensors_in(root)) == 1
    assert map_tensors(torch.Tensor, torch.neg, root)[0] == -1


def test_objects_are_entered_on_request_but_never_modules():
    keys = torch.ones(1)
    cache = SimpleNamespace(layers=[SimpleNamespace(keys=keys)], library=torch)
    cache.owner = torch.nn.Linear(1, 1)
    assert tensors_in(cache) == []
    assert tensors_in(cache, into_objects=True) == [keys]


def test_a_packed_sequence_is_one_leaf_of_a_batch_and_has_tensors():
    packed = pack_sequence([torch.ones(2, 1)])
    assert len(Tree([packed], "batch").leaves) == 1
    assert tensors_in([packed])[0] is packed.data
