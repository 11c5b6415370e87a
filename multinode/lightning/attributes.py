"""What training changes on a module or a callback, and no state_dict() has.

Examples are a list of outputs for the epoch's end, a counter, the sums of torchmetrics, and which layers are
frozen. Attributes that training has left alone are not saved, so a resumed script may change its settings.
"""

import weakref
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

SCALARS = (type(None), bool, int, float, str, bytes)
CONTAINERS = {
    kind.__name__: kind for kind in (list, tuple, set, deque, dict, OrderedDict, Counter, defaultdict)
}
FACTORIES = CONTAINERS | {"int": int, "float": float}  # of a defaultdict
BOOKKEEPING = vars(L.LightningModule()).keys() - {"training"}
REQUIRES_GRAD = ".requires_grad"


class Attributes:
    def __init__(self, trainer: L.Trainer) -> None:
        self.trainer = trainer
        self.initial: dict[tuple[str, str], Any] = {}  # as a resumed job will have them, before it restores

    def stamps(self) -> dict[tuple[str, str], Any]:
        return {
            (label, name): stamp(value)
            for label, owner in owners(self.trainer).items()
            for name, value in attributes_of(owner).items()
        }

    def before_sanity_check(self) -> None:
        self.initial = self.stamps()

    def after_sanity_check(self) -> None:
        """A resumed job makes no sanity check, so what that has changed must be saved too."""
        now, before = self.stamps(), self.initial
        self.initial = {key: () for key in now if now[key] != before.get(key, ())}

    def start(self) -> None:
        self.initial = self.stamps() | self.initial

    def state_dict(self) -> dict[str, Any]:
        """The changed values, and the names of those that a checkpoint cannot hold."""
        values = {}
        lost: list[str] = []
        needed: list[str] = []  # those that the epoch's end reads
        for label, owner in owners(self.trainer).items():
            packed, whole = {}, True
            for name, value in attributes_of(owner).items():
                if self.initial.get((label, name), ()) == stamp(value):
                    continue
                try:
                    packed[name] = pack(value)
                except TypeError as error:
                    whole = False
                    if isinstance(value, list | dict | deque) and is_users(owner):
                        problem = f"{type(owner).__name__}.{name} holds {error}"
                        (needed if name in read_at_epoch_end(owner) else lost).append(problem)
            if not whole:  # a flag such as `self.opened` must not outlive the object that it stands for
                packed = {name: v for name, v in packed.items() if not is_flag(name, v)}
            if packed:
                values[label] = packed
        return {"values": values, "lost": lost + needed, "needed": needed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self.trainer.strategy.root_device
        for label, owner in owners(self.trainer).items():
            for name, packed in state["values"].get(label, {}).items():
                value, present = unpack(packed, device), vars(owner).get(name)
                if name.endswith(REQUIRES_GRAD):
                    owner.get_parameter(name.removesuffix(REQUIRES_GRAD)).requires_grad_(value)
                elif isinstance(value, dict) and type(present) is type(value):
                    present.clear()  # in place, since others may have a name for it too
                    present.update(value)
                elif isinstance(value, list) and isinstance(present, list):
                    present[:] = value
                else:
                    setattr(owner, name, value)


def owners(trainer: Any) -> dict[str, Any]:
    """The modules, the user's callbacks that save nothing, and the helpers of their epoch's end."""
    found: dict[str, Any] = dict(trainer.lightning_module.named_modules(prefix="module"))
    for callback in trainer.callbacks:
        if is_users(callback):
            same = sum(label.startswith(f"{callback.state_key} ") for label in found)
            found[f"{callback.state_key} {same}"] = callback
    for label, owner in list(found.items()):
        for name in read_at_epoch_end(owner):
            helper = vars(owner).get(name)  # such as a running mean
            if hasattr(helper, "__dict__") and not callable(helper) and not isinstance(helper, Tensor | dict):
                found[f"{label}.{name}"] = helper
    return found


def is_users(owner: Any) -> bool:
    """Whether this is a LightningModule or a callback that does not see to its own checkpoint."""
    if isinstance(owner, L.Callback):
        ours = type(owner).__module__.startswith(("lightning.", "multinode."))
        return not ours and type(owner).state_dict is L.Callback.state_dict
    return isinstance(owner, L.LightningModule)


def read_at_epoch_end(owner: Any) -> tuple[str, ...]:
    """The names that its on_train_epoch_end() mentions."""
    hook = getattr(type(owner), "on_train_epoch_end", None)
    return hook.__code__.co_names if hook and hasattr(hook, "__code__") else ()


def attributes_of(owner: Any) -> dict[str, Any]:
    found = dict(vars(owner))
    if isinstance(owner, nn.Module):
        found = {name: value for name, value in found.items() if name not in BOOKKEEPING}
        found |= {name: getattr(owner, name, None) for name in owner._non_persistent_buffers_set}
        for name, weight in owner.named_parameters(recurse=False):
            found[name + REQUIRES_GRAD] = weight.requires_grad
    # An activation, or a weight that weight_norm() has computed, is made again by the next forward pass.
    return {name: v for name, v in found.items() if not (isinstance(v, Tensor) and v.grad_fn and v.dim())}


def is_flag(name: str, packed: Any) -> bool:
    return isinstance(packed, bool) and name != "training" and not name.endswith(REQUIRES_GRAD)


def stamp(value: Any) -> Any:
    """Differs once the value has been replaced or changed. It keeps no tensor alive."""
    if isinstance(value, SCALARS):
        return value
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


def pack(value: Any) -> Any:
    """A copy that torch.load(weights_only=True) reads, or a TypeError that names what is in the way."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter | DTensor):
        return "tensor", value.detach().to("cpu", copy=True), value.device.type != "cpu"
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return "array", torch.from_numpy(np.array(value)), isinstance(value, np.generic)
    if kind in CONTAINERS.values():
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        if factory is None or factory in FACTORIES:
            items = value.items() if isinstance(value, dict) else value
            return kind.__name__, [pack(item) for item in items], factory or getattr(value, "maxlen", None)
    raise TypeError(f"a {kind.__name__}")


def unpack(packed: Any, device: torch.device) -> Any:
    if not isinstance(packed, tuple):
        return packed
    kind, content, option = packed
    if kind == "tensor":
        return content.to(device if option else "cpu", copy=True)
    if kind == "array":
        return content.numpy()[()] if option else content.numpy()
    items = [unpack(item, device) for item in content]
    if kind == "deque":
        return deque(items, option)
    if kind == "defaultdict":
        return defaultdict(FACTORIES.get(option), items)
    container: Any = CONTAINERS[kind]
    return container(dict(items) if issubclass(container, dict) else items)
