"""Save the attributes that training changes on a module or a callback, and that no state_dict() holds.

Examples are a list of outputs for the epoch's end, a running mean, the sums of torchmetrics, and which layers
are frozen. Attributes that training has left alone are not saved, so a resumed script may change them.
"""

import copy
import enum
import inspect
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import lightning as L
import numpy as np
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from multinode.checkpoint import packing

BOOKKEEPING = vars(L.LightningModule()).keys() - {"training"}
REQUIRES_GRAD = ".requires_grad"
COLLECTIONS = (list, tuple, set, deque, dict)
DATA = (*packing.SCALARS, *COLLECTIONS, *packing.GENERATORS, Tensor, np.ndarray, np.generic)
# These are saved by other means, or are no part of what training collects.
NO_HELPERS = (nn.Module, Optimizer, LRScheduler, DataLoader, Dataset, Sampler, type, enum.Enum)
NO_HELPERS += (L.Trainer, L.Callback, L.LightningDataModule, Logger)  # type: ignore[assignment]


class Attributes:
    def __init__(self, trainer: L.Trainer) -> None:
        self.trainer = trainer
        self.initial: dict[tuple[str, str], Any] = {}  # the stamps that a resumed job has before it restores
        self.at_epoch_start: dict[tuple[str, str], Any] = {}
        self.identities: dict[tuple[str, str], int] = {}  # the id() of each initial value
        self.before_hooks: dict[tuple[str, str], int] = {}  # the id() of each before on_train_epoch_start()

    def stamps(self, of: Callable[[Any], Any] | None = None) -> dict[tuple[str, str], Any]:
        return {
            (label, name): (of or stamp)(value)
            for label, owner in owners(self.trainer)
            for name, value in attributes_of(owner).items()
        }

    def before_sanity_check(self) -> None:
        self.initial = self.stamps()

    def after_sanity_check(self) -> None:
        """A resumed job skips the sanity check, so whatever the check changed must be saved too."""
        now, before = self.stamps(), self.initial
        self.initial = {key: () for key in now if now[key] != before.get(key, ())}

    def start(self) -> None:
        self.initial, self.identities = self.stamps() | self.initial, self.stamps(id)

    def before_start_hooks(self) -> None:
        self.before_hooks = self.stamps(id)

    def start_epoch(self) -> None:
        self.at_epoch_start = self.stamps()

    def state_dict(self) -> dict[str, Any]:
        """The changed values, and the names of those that a checkpoint cannot hold."""
        values = {}
        replaced = []  # attributes that now refer to a new object; a resume must not modify the initial one
        lost: list[str] = []
        collected: list[str] = []  # the lost attributes that this epoch's steps have changed
        for label, owner in owners(self.trainer):
            packed, whole = {}, True
            for name, value in attributes_of(owner).items():
                if self.initial.get((label, name), ()) == (now := stamp(value)):
                    continue
                before = self.at_epoch_start.get((label, name), ())
                if self.identities.get((label, name), id(value)) != id(value):
                    replaced.append((label, name))
                if name.endswith(REQUIRES_GRAD) and (label, name) not in self.initial:
                    lost.append(f"{label}.{name.removesuffix(REQUIRES_GRAD)} is a new parameter")
                try:
                    packed[name] = pack(value, is_filled=isinstance(before, list))
                except (TypeError, RecursionError) as error:
                    whole = False
                    # Libraries replace methods, such as forward(), for the length of a call.
                    is_own = (
                        is_users(owner) and not hasattr(type(owner), name) and not isinstance(value, Tensor)
                    )
                    # A resumed job runs this epoch's start hooks again, and gets the functions that they set.
                    comes_back = callable(value) and now == before != self.before_hooks.get((label, name))
                    if (is_own or isinstance(value, nn.Module)) and not comes_back:
                        lost.append(f"{type(owner).__name__}.{name} holds {error}")
                        if isinstance(value, COLLECTIONS) and now != before:
                            collected.append(lost[-1])
            if not whole:  # a flag such as `self.opened` must not outlive the object that it stands for
                packed = {name: v for name, v in packed.items() if not is_flag(name, v)}
            if packed:
                values[label] = packed
        return {"values": values, "replaced": replaced, "lost": lost, "collected": collected}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device, replaced = self.trainer.strategy.root_device, set(state.get("replaced", []))
        for label, owner in owners(self.trainer):
            assign = setattr if isinstance(owner, nn.Module) else object.__setattr__
            for name, present in packing.fields(owner).items():
                is_filled = name in state["values"].get(label, {}) or f"{label}.{name}" in state["values"]
                # Fill a copy, since the script may still refer to the initial object elsewhere.
                if is_filled and (label, name) in replaced and not isinstance(present, Tensor):
                    assign(owner, name, copy.copy(present))
            for name, packed in state["values"].get(label, {}).items():
                value = packing.unpack(packed, device)
                if name.endswith(REQUIRES_GRAD):
                    if isinstance(weight := getattr(owner, name.removesuffix(REQUIRES_GRAD), None), Tensor):
                        weight.requires_grad_(value)
                elif not packing.fill(packing.fields(owner).get(name), value):
                    assign(owner, name, value)


def pack(value: Any, is_filled: bool) -> Any:
    """`is_filled` means that a resume fills the dictionary in place, so its class need not be packable."""
    try:
        return packing.pack(value)
    except TypeError:
        if not (is_filled and isinstance(value, dict)):
            raise
        return packing.pack(dict(value))


def owners(trainer: Any) -> Iterator[tuple[str, Any]]:
    """The modules, the user's callbacks that save nothing, and their helpers, such as a running mean.

    An owner's helpers are looked up only after it has been yielded, since restoring it may replace them.
    """
    found: dict[str, Any] = dict(trainer.lightning_module.named_modules(prefix="module"))
    for callback in trainer.callbacks:
        if is_users(callback) and type(callback).state_dict is L.Callback.state_dict:
            same = sum(label.startswith(f"{callback.state_key} ") for label in found)
            found[f"{callback.state_key} {same}"] = callback
    yield from found.items()
    seen: dict[int, Any] = {}
    for label, owner in found.items():
        if is_users(owner):
            for name, value in attributes_of(owner).items():
                yield from helpers(f"{label}.{name}", value, seen)


def helpers(label: str, value: Any, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the user's objects in a value, and library objects that hold only data (no file or thread)."""
    if isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        inside = {f"{label}[{key}]": item for key, item in items if type(item) not in packing.SCALARS}
    elif isinstance(value, DATA + NO_HELPERS) or inspect.isroutine(value) or inspect.ismodule(value):
        return
    else:
        # An object without a __dict__, such as a path, is immutable apart from its caches.
        plain = hasattr(value, "__dict__") and all(
            isinstance(v, DATA) or callable(v) for v in packing.fields(value).values()
        )
        if not (plain or is_users(value)):
            return
        yield label, value
        inside = {f"{label}.{name}": item for name, item in packing.fields(value).items()}
    if id(value) not in seen:
        seen[id(value)] = value
        for path, item in inside.items():
            yield from helpers(path, item, seen)


def is_users(owner: Any) -> bool:
    if isinstance(owner, L.Callback):
        return not type(owner).__module__.startswith(("lightning.", "multinode."))
    return isinstance(owner, L.LightningModule) or not packing.is_library(type(owner))


def attributes_of(owner: Any) -> dict[str, Any]:
    found = packing.fields(owner)
    if isinstance(owner, nn.Module):
        found = {name: value for name, value in found.items() if name not in BOOKKEEPING}
        found |= {name: getattr(owner, name, None) for name in owner._non_persistent_buffers_set}
        found |= dict(owner.named_children())  # a checkpoint has their weights, but cannot replace one
        for name, weight in owner.named_parameters(recurse=False):
            found[name + REQUIRES_GRAD] = weight.requires_grad
    # An activation, or a weight that weight_norm() has computed, is made again by the next forward pass.
    return {name: v for name, v in found.items() if not (isinstance(v, Tensor) and v.grad_fn and v.dim())}


def is_flag(name: str, packed: Any) -> bool:
    return isinstance(packed, bool) and name != "training" and not name.endswith(REQUIRES_GRAD)


def stamp(value: Any) -> Any:
    """A marker that changes once the value is replaced or modified. It keeps no tensor alive."""
    if type(value) in packing.SCALARS:
        return value
    if type(value) in packing.GENERATORS:
        return packing.checksum(packing.generator_state(value))
    if type(value) in (list, tuple) and set(map(type, value)) <= packing.SCALARS:  # such as a vocabulary
        return list(value)
    if isinstance(value, Tensor):
        reference = weakref.ref(value)
        return id(reference), reference, 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.memmap):
        return zlib.crc32(value.tobytes())
    if isinstance(value, dict):
        return [(stamp(key), stamp(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | deque):
        return [stamp(item) for item in value]
    return id(value)
