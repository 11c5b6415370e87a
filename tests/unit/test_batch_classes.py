"""A batch of a user's class keeps its class and its attributes on its way to the device."""

import collections
import types

import pytest
import torch
from torch.utils.data._utils.pin_memory import pin_memory

from multinode.data.batches import Batch, to_device

pytestmark = pytest.mark.quick
META = torch.device("meta")


def subclass_of(base, items):
    class Own(base):
        def __init__(self, *, extra):
            self.extra = extra
            if base is not tuple:
                super().__init__(items)

        def __new__(cls, **_):
            return super().__new__(cls, items) if base is tuple else super().__new__(cls)

    return Own(extra=torch.ones(1))


CONTAINERS = [(base, {0: torch.ones(2)}) for base in (dict, collections.UserDict)]
CONTAINERS += [(base, [torch.ones(2)]) for base in (list, tuple, collections.UserList)]


@pytest.mark.parametrize("base, items", CONTAINERS)
def test_a_subclass_moves_with_its_attributes(base, items):
    batch = subclass_of(base, items)
    moved = to_device({"inside": batch}, META)["inside"]
    assert type(moved) is type(batch) and moved[0].is_meta and moved.extra.is_meta
    assert not batch[0].is_meta and not batch.extra.is_meta


@pytest.mark.parametrize("base, items", CONTAINERS)
def test_a_subclass_is_pinned_with_its_attributes(base, items, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to(META))
    batch = subclass_of(base, items)
    pinned = pin_memory(Batch(batch, 1)).data  # as the DataLoader does
    assert type(pinned) is type(batch) and pinned[0].is_meta and pinned.extra.is_meta


def test_the_usual_containers_keep_their_kind():
    class Dotted(dict):
        __getattr__ = dict.__getitem__

    x, pair = torch.ones(2), collections.namedtuple("Pair", "x name")
    batch = [Dotted(x=x), collections.OrderedDict(x=x), collections.defaultdict(list, x=x), pair(x, "a")]
    moved = to_device([*batch, x.shape, types.MappingProxyType({"x": x})], META)
    assert list(map(type, moved)) == [*map(type, batch), torch.Size, dict]
    assert moved[0].x.is_meta and moved[3].x.is_meta and all(moved[n]["x"].is_meta for n in (1, 2, 5))
