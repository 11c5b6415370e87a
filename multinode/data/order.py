"""What decides a loader's order besides the global generators: samplers' attributes, and shuffled lists."""

import math
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from multinode.checkpoint import packing
from multinode.cluster.job import Job

SOME = 4096  # this many elements of a tensor are enough to tell samples or batches apart
ABSENT = ("absent", None, None)  # for an attribute that a sampler gets only later


class Order:
    """Only what changes in training is saved, so a resumed script may change a sampler's settings."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.changed: set[str] = set()  # paths, such as "loader.sampler.epoch"
        self.last: dict[str, tuple[int, Any]] = {}  # by path, the checksum and the copy of the last capture
        self.samplers: dict[str, Any] = {}  # at the last capture
        # By path, a few items of each list of samples, to detect a shuffle.
        self.probes: dict[str, list[Any]] = {}
        self.sums: dict[str, dict[int, tuple[int, Any]]] = {}  # each shuffled list's checksums, by sample id

    def capture(self, loader: Any, with_lists: bool = False) -> dict[str, Any]:
        """`with_lists` also copies the lists that have not been shuffled so far."""
        captured, samplers = dict[str, Any](), samplers_of(loader)
        for path, value, holds_samples in parts(loader):
            if holds_samples and not self.is_shuffled(path, value):
                captured |= {path: list(value)} if with_lists else {}
                continue
            try:
                packed = packing.pack(self.checksums(path, value) if holds_samples else value)
            except TypeError:  # if this value decides the order, the checksum of the indices will show that
                continue
            checksum, owner = packing.checksum(packed), path.rpartition(".")[0]
            if type(value) in packing.SCALARS and self.samplers.get(owner) is not samplers[owner]:
                self.changed.discard(path)  # on a newly made sampler, a scalar is a setting and not state
            elif checksum != self.last.get(path, [None])[0] and (path in self.last or owner in self.samplers):
                self.changed.add(path)
            if checksum != self.last.get(path, [None])[0]:  # otherwise one copy serves several captures
                self.last[path] = checksum, packed
            captured[path] = self.last[path][1]
        self.samplers = samplers
        return captured

    def changes(self, captured: dict[str, Any]) -> dict[str, Any]:
        """The values of an earlier capture that training changes. A checkpoint needs only these."""
        found = {path: captured.get(path, ABSENT) for path in self.changed}
        return {p: packing.pack(self.checksums(p, v)) if isinstance(v, list) else v for p, v in found.items()}

    def is_shuffled(self, path: str, samples: list[Any]) -> bool:
        """Whether some samples have moved. A cache that replaces None with samples does not count."""
        probe = samples[:: 1 + len(samples) // 64]
        before, self.probes[path] = self.probes.get(path, probe), probe
        pairs = zip(before, probe, strict=False)
        left = {id(old) for old, new in pairs if old is not new and old is not None}
        if left and not left.isdisjoint(map(id, samples)):
            self.changed.add(path)
        return path in self.changed

    def checksums(self, path: str, samples: list[Any]) -> list[int]:
        """A checksum for each sample. The checkpoint stores these in place of the samples themselves."""
        old = self.sums.get(path, {})
        self.sums[path] = {id(one): old.get(id(one)) or (packing.checksum(one, SOME), one) for one in samples}
        return [self.sums[path][id(sample)][0] for sample in samples]

    def restore(self, loader: Any, saved: dict[str, Any]) -> None:
        self.changed |= saved.keys()
        self.samplers = samplers_of(loader)
        found: dict[str, Any] = {path: (value, holds_samples) for path, value, holds_samples in parts(loader)}
        for path, packed in saved.items():
            (owner, _, name), (present, holds_samples) = path.rpartition("."), found.get(path, (None, False))
            if is_absent(packed):
                if owner in self.samplers and path in found:
                    delattr(self.samplers[owner], name)
                continue
            value = packing.unpack(packed, self.job.device)
            if holds_samples:
                if sorted(sums := self.checksums(path, present)) == sorted(value):
                    present[:] = map(dict(zip(sums, present, strict=True)).get, value)
            elif type(present) is type(value) in (np.ndarray, Tensor) and present.shape == value.shape != ():
                present[:] = value
            elif not packing.fill(present, value) and owner in self.samplers:
                setattr(self.samplers[owner], name, value)

    def still_valid(self, loader: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """For a new world size or new data, drop saved values that differ by rank or have a new length."""
        present = self.capture(loader)
        everyones = self.job.gather({path: packing.checksum(packed) for path, packed in present.items()})

        def length(packed: Any) -> int:
            value = None if is_absent(packed) else packing.unpack(packed, self.job.device)
            return len(value) if isinstance(value, Sized) and getattr(value, "ndim", True) else 0

        alike = [path for path in saved if len({rank.get(path) for rank in everyones}) == 1]
        return {p: saved[p] for p in alike if length(saved[p]) == length(present.get(p, saved[p]))}


def is_absent(packed: Any) -> bool:
    return isinstance(packed, tuple) and packed[0] == ABSENT[0]


def samplers_of(loader: Any) -> dict[str, Any]:
    """A DataLoader's samplers, and those that they wrap, each under its first path."""
    found = [("loader", loader)] if isinstance(loader, DataLoader) else []
    for path, owner in found:
        for name, value in vars(owner).items():
            is_sampler = "sampler" in f"{name} {type(value).__name__}".lower() and hasattr(value, "__dict__")
            if is_sampler and not isinstance(value, Tensor) and all(value is not known for _, known in found):
                found.append((f"{path}.{name}", value))
    return dict(found[1:])


def parts(loader: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each value that may decide the order, with its path, and whether it is a list of samples."""
    data = dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    most = max(2**20, 2 * length_of(data))  # a value with more numbers than this is taken to be data
    path, lists = "data", {"data": data}
    while isinstance(loader, DataLoader) and hasattr(dataset, "__dict__") and path.count(".") < 6:
        for name, value in vars(dataset).items():  # such as a Subset's indices
            if type(value) in (list, np.ndarray, Tensor) and length_of(value) == length_of(dataset):
                lists[f"{path}.{name}"] = value
        path, dataset = f"{path}.dataset", vars(dataset).get("dataset")
    for path, value in lists.items():
        if type(value) is list and (value is not loader or count_numbers(value) > most):
            yield path, value, True
        elif type(value) in (list, np.ndarray, Tensor) and count_numbers(value) <= most:
            yield path, value, False

    values = {f"loader.{name}": getattr(loader, name, ...) for name in ("sampler", "batch_sampler")}
    for label, sampler in samplers_of(loader).items():
        values |= {f"{label}.{name}": value for name, value in vars(sampler).items()}
    seen = set(map(id, lists.values()))
    for path, value in values.items():
        if type(value) in packing.SCALARS:
            if path.count(".") > 1:
                yield path, value, False
        elif id(value) not in seen and count_numbers(value, floats=True) <= most:
            seen.add(id(value))
            yield path, value, False


def length_of(data: Any) -> int:
    try:
        return len(data) if hasattr(data, "__getitem__") and not isinstance(data, IterableDataset) else 0
    except (TypeError, NotImplementedError):
        return 0


def count_numbers(value: Any, floats: bool = False) -> float:
    """Estimate how many numbers a value holds from its first item. Infinity means it holds other things."""
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return math.prod(value.shape) if floats or "int" in str(value.dtype) else math.inf
    if isinstance(value, list | tuple | set | deque | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(items) and len(items) * count_numbers(next(iter(items)), floats)
    return 1 if type(value) in (int, float if floats else int, *packing.GENERATORS) else math.inf
