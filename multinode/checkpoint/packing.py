"""Copies of a script's values that torch.load(weights_only=True) reads, and checksums of such values."""

import contextlib
import enum
import hashlib
import random
import re
import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

SCALARS = {type(None), bool, int, float, str, bytes}
CONTAINERS = {
    kind.__name__: kind for kind in (list, tuple, set, deque, dict, OrderedDict, Counter, defaultdict)
}
FACTORIES = CONTAINERS | {"int": int, "float": float}  # the default factories that a defaultdict may have
GENERATORS = [torch.Generator, random.Random, np.random.RandomState, np.random.Generator]


def pack(value: Any) -> Any:
    """Return a copy that loads safely, or raise a TypeError that names the unsupported type."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter | DTensor):
        return "tensor", value.detach().to("cpu", copy=True), value.device.type != "cpu"
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return "array", torch.from_numpy(np.array(value)), isinstance(value, np.generic)
    if kind is list and set(map(type, value)) in ({int}, {float}):  # torch.load() is slow on long lists
        with contextlib.suppress(OverflowError):
            return "numbers", torch.from_numpy(np.array(value, type(value[0]))), None
    if kind in CONTAINERS.values():
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        if factory is None or factory in FACTORIES:
            items = value.items() if isinstance(value, dict) else value
            return kind.__name__, [pack(item) for item in items], factory or getattr(value, "maxlen", None)
    if kind in GENERATORS:
        return "generator", pack(generator_state(value)), GENERATORS.index(kind)
    name = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(value, enum.Enum) and kind is imported_class(name):
        return "enum", pack(value.value), name
    if kind is users_class(name):
        if isinstance(value, tuple):
            return "named tuple", pack(tuple(value)), name
        return "object", pack(fields(value)), name
    raise TypeError(f"a {kind.__name__}")


def unpack(packed: Any, device: torch.device) -> Any:
    if not isinstance(packed, tuple):
        return packed
    kind, content, option = packed
    if kind == "tensor":
        return content.to(device if option else "cpu", copy=True)
    if kind == "array":
        return content.numpy()[()] if option else content.numpy().copy()
    if kind == "numbers":
        return content.tolist()
    if kind == "generator":
        return make_generator(GENERATORS[option], unpack(content, device), device)
    if kind == "enum" and isinstance(members := imported_class(option), enum.EnumType):
        return members(unpack(content, device))
    if kind in ("object", "named tuple", "enum"):
        if not (found := users_class(option)):
            raise TypeError(f"the checkpoint has an object of the class {option}, which the script lacks")
        if kind == "named tuple":
            return tuple.__new__(found, unpack(content, device))
        made: Any = object.__new__(found)
        for name, value in unpack(content, device).items():
            object.__setattr__(made, name, value)
        return made
    items = [unpack(item, device) for item in content]
    if kind == "deque":
        return deque(items, option)
    if kind == "defaultdict":
        return defaultdict(FACTORIES.get(option), items)
    container: Any = CONTAINERS[kind]
    return container(dict(items) if issubclass(container, dict) else items)


def fill(present: Any, value: Any) -> bool:
    """Copy `value` into `present` if their types match, since other code may hold a reference to it."""
    if isinstance(value, dict) and isinstance(present, dict) and type(value) in (dict, type(present)):
        present.clear()
        present.update(value)
    elif isinstance(value, list) and isinstance(present, list):
        present[:] = value
    elif type(value) in GENERATORS and type(present) is type(value):
        set_generator_state(present, generator_state(value))
    else:
        return False
    return True


def fields(value: Any) -> dict[str, Any]:
    """vars(), also for a class with __slots__."""
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def is_library(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if not file or kind.__module__.startswith("multinode."):
        return kind.__module__ != "__main__"
    return file.startswith(sysconfig.get_path("stdlib")) or "-packages/" in file


def imported_class(name: str) -> type | None:
    """A checkpoint must not run code, so this imports nothing."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def users_class(name: str) -> type | None:
    """The user's class of this name. A library's class could act on crafted fields, so it gives None."""
    if not (found := imported_class(name)):
        return None
    bases = [base for base in found.__mro__[1:] if base not in (object, tuple)]
    return None if any(map(is_library, [found, *bases])) else found


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state(), generator.device.type != "cpu"
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(state[0])
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def make_generator(kind: Any, state: Any, device: torch.device) -> Any:
    arguments = [device] if kind is torch.Generator and state[1] else []
    if kind is np.random.Generator:
        algorithms: dict[str, Any] = {one.__name__: one for one in np.random.BitGenerator.__subclasses__()}
        arguments = [algorithms[state["bit_generator"]]()]
    generator = kind(*arguments)
    set_generator_state(generator, state)
    return generator


def checksum(value: Any, most: int = sys.maxsize, in_object: bool = False) -> int:
    """A checksum that is the same in every process. It reads about `most` elements of each tensor."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
        data = value.reshape(-1)[:: 1 + value.size // most].tobytes()
    elif isinstance(value, Tensor):
        data = b""
        if value.layout == torch.strided and not value.is_quantized:
            with contextlib.suppress(RuntimeError, TypeError):  # some kinds of tensor have no plain bytes
                some = value.detach().reshape(-1)[:: 1 + value.numel() // most].cpu()
                data = some.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, Mapping):
        return checksum(list(value.items()), most, in_object)
    elif isinstance(value, set | frozenset):
        data = ascii(sorted(map(checksum, value))).encode()
    elif isinstance(value, list | tuple | deque):
        plain = set(map(type, value)) <= SCALARS
        data = ascii(list(value) if plain else [checksum(item, most, in_object) for item in value]).encode()
    elif hasattr(value, "__dict__"):  # read only one level of objects, since they may form a cycle
        return 0 if in_object else checksum(vars(value), most, in_object=True)
    else:
        data = re.sub(r" at 0x\w+", "", ascii(value)).encode()
    return int.from_bytes(hashlib.sha256(data).digest()[:7])
