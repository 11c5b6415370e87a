"""Track a user's loader through an epoch, and reopen it on resuming. This uses torch's private names.

An epoch's order and its workers' seeds are drawn when the loader is opened, and at its first batch. So the
generators and the samplers are recorded at those moments, and a resumed job restores them at the same ones.
"""

import array
import collections
import contextlib
import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from multinode.checkpoint import generators
from multinode.checkpoint.packing import checksum
from multinode.checkpoint.replicas import instances
from multinode.data.order import SOME, Order, length_of


class Reader:
    """Wraps one loader, and records what is needed to open it again in the same state."""

    def __init__(self, loader: Any, order: Order, reads_ahead: Callable[[], bool]) -> None:
        self.loader, self.order, self.reads_ahead = loader, order, reads_ahead
        self.noted: dict[str, Any] = {}
        self.count = 0  # how many batches were fetched or skipped
        self.indices = Indices(None)
        self.to_repeat: dict[str, Any] = {}  # the moments that a resumed job has yet to reach
        self.reopened: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        batches, self.reopened = self.reopened, None
        return batches or self.open(Indices(sampler_of(self.loader)))

    def length(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):  # a stream may have none
            return len(self.loader)
        return None

    def samples(self) -> int:
        return length_of(getattr(self.loader, "dataset", self.loader))

    def open(self, indices: "Indices") -> Iterator[Any]:
        self.noted, self.count, self.indices = {"running": has_running_workers(self.loader)}, 0, indices
        self.reach("opens")
        with sampling(self.loader, indices):
            batches = iter(self.loader)
        return map(self.fetch, itertools.repeat(batches))

    def fetch(self, batches: Iterator[Any]) -> Any:
        if self.reads_ahead():
            self.reach("read ahead")
            self.noted |= self.progress()
        if not self.count and not self.indices.sums:
            self.reach("first batch")
        batch = next(batches)
        if not self.count:
            self.noted["batch"], self.count = checksum(batch, SOME), self.indices.skipped
        self.count += 1
        return batch

    def reach(self, moment: str) -> None:
        self.restore(self.to_repeat.pop(moment, {}))
        self.noted[moment] = {"generators": self.generators()}
        if moment != "read ahead":  # "read ahead" comes at every batch, too often to capture the order
            self.noted[moment]["order"] = self.order.capture(self.loader, with_lists=moment == "opens")

    def generators(self) -> dict[Any, Any]:
        own = {number: generator.get_state() for number, generator in enumerate(generators_of(self.loader))}
        return generators.capture(self.order.job.device) | own

    def restore(self, moment: dict[str, Any]) -> None:
        if moment.get("order"):
            self.order.restore(self.loader, moment["order"])
        if "torch" in (saved := moment.get("generators", {})):
            generators.restore(saved, self.order.job.device)
        for number, generator in enumerate(generators_of(self.loader)):
            if number in saved:
                generator.set_state(saved[number])

    def progress(self) -> dict[str, Any]:
        state = {"state": copy.deepcopy(self.loader.state_dict())} if has_state(self.loader) else {}
        return state | {"count": self.count, "order": self.indices.checksum(self.count)}

    def state_dict(self) -> dict[str, Any]:
        self.reach("now")
        state = self.noted | ({} if self.reads_ahead() else self.progress())
        for name in state.keys() & {"opens", "first batch", "now"}:
            state[name] = state[name] | {"order": self.order.changes(state[name]["order"])}
        return state | {"samples": self.samples(), "drawn": len(self.indices.sums)}

    def prepare(self, saved: dict[str, Any], running: bool) -> None:
        """Load the loader's state, or start persistent workers early, since their start draws a number."""
        if "state" in saved:
            self.loader.load_state_dict(copy.deepcopy(saved["state"]))
        elif getattr(self.loader, "persistent_workers", False):
            self.loader._iterator = None
            if running:
                with generators.preserved(), sampling(self.loader, ()):
                    iter(self.loader)

    def reopen(self, saved: dict[str, Any], skip: bool) -> tuple[Iterator[Any], int]:
        """The batches, and how many of them must be read to pass the trained ones."""
        count = saved["count"]
        self.prepare(saved, saved["running"])
        self.to_repeat = {name: saved[name] for name in ("opens", "first batch") if name in saved}
        self.reopened = self.open(Indices(sampler_of(self.loader), count, skip))
        return self.reopened, count - self.indices.skipped

    def problem(self, saved: dict[str, Any]) -> str | None:
        """Once the trained batches are passed, name any check that shows the loader is out of place."""
        if "state" in saved and not has_state(getattr(self.loader, "sampler", None)):
            # Loading its state may have started a sampler that counts its epochs once more.
            present = self.order.capture(self.loader)
            opens, now = (saved.get(moment, {}).get("order", {}) for moment in ("opens", "now"))
            counts = [path for path, value in now.items() if isinstance(value, int)]
            if any(present.get(path, now[path]) not in (opens.get(path), now[path]) for path in counts):
                return "order"
        if saved.get("order") and saved["order"] != self.indices.checksum(saved["count"]):
            # A sampler that draws each batch from the global generators shares them with training, so a
            # replay cannot repeat its order. That deserves only a warning.
            return "order" if len(self.indices.global_draws) > 1 else "sampler"
        differs = saved.get("batch") and saved["batch"] != self.noted.get("batch", saved["batch"])
        return "batch" if differs and not saved["running"] else None

    def finish_resuming(self, saved: dict[str, Any]) -> None:
        # A different number of workers prefetches a different number of indices. The sampler then keeps its
        # present state.
        as_far = saved.get("drawn") == len(self.indices.sums) and "state" not in saved
        self.restore(saved.get("now", {}) | ({} if as_far else {"order": {}}))
        self.to_repeat = {}

    def go_on_after(self, saved: dict[str, Any]) -> None:
        """Prepare for the epoch after the saved one, by restoring what reading the saved epoch changed."""
        self.prepare(saved, running=True)
        now, opens = saved["now"], saved.get("opens", {}).get("order", {})
        order = {p: one for p, one in now.get("order", {}).items() if checksum(one) != checksum(opens.get(p))}
        own = {key: state for key, state in now["generators"].items() if isinstance(key, int)}
        self.restore({"generators": own, "order": order})


class Indices:
    """Takes the place of a loader's sampler, to keep a checksum of what it gives."""

    def __init__(self, sampler: Any, trained: int = 0, skip: bool = False) -> None:
        """With `skip`, it leaves out the `trained` batches, except for the first."""
        self.sampler, self.trained, self.skip = sampler, trained, skip
        self.skipped = 0  # stays 0 if a subclass of DataLoader never asks for the indices
        self.sums = array.array("q")  # entry n is the checksum of batches 0 to n
        self.global_draws: set[int] = set()  # generator checksums at the first and last trained batch

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.skipped = max(self.trained - 1, 0) * self.skip
        return self.leave_out(map(self.add, self.sampler))

    def leave_out(self, batches: Iterator[Any]) -> Iterator[Any]:
        if self.skipped:
            first = [
                copy.copy(batch) for batch in itertools.islice(batches, 1)
            ]  # a sampler may reuse its list
            collections.deque(itertools.islice(batches, self.skipped), maxlen=0)
            yield from first
        yield from batches

    def add(self, batch: Any) -> Any:
        numbers = batch
        if isinstance(batch, list):
            with contextlib.suppress(TypeError):  # this is much quicker for tensors and numpy's numbers
                numbers = list(map(operator.index, batch))
        self.sums.append(checksum([self.checksum(len(self.sums)), numbers]))
        if self.trained and len(self.sums) in (1, self.trained):
            self.global_draws.add(checksum(generators.capture(generators.CPU)))
        return batch

    def checksum(self, count: int) -> int:
        """The checksum of the first `count` batches, or 0 if it is not known."""
        return self.sums[count - 1] if 0 < count <= len(self.sums) else 0


@contextlib.contextmanager
def sampling(loader: Any, sampler: Any) -> Iterator[None]:
    """An iterator that is made in this block takes its indices from `sampler`, if it takes any."""

    def use(one: Any) -> None:
        if has_indices(loader):
            # DataLoader forbids a plain assignment, and keeps the iterator of persistent workers.
            vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = one
            if has_running_workers(loader):
                loader._iterator._index_sampler = one

    own = sampler_of(loader)
    use(sampler)
    try:
        yield
    finally:
        use(own)


def others_under_way(loader: Any) -> set[str]:
    """The datasets of other DataLoaders that the script has begun to read, and not finished."""
    found: list[Any] = instances(_BaseDataLoaderIter) if isinstance(loader, DataLoader) else []
    others = [one for one in found if getattr(one, "_dataset", loader.dataset) is not loader.dataset]
    begun = [one for one in others if 0 < one._num_yielded < (operator.length_hint(one) or math.inf)]
    return {type(one._dataset).__name__ for one in begun}


def has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def has_indices(loader: Any) -> bool:
    """Whether batches can be left out without reading them."""
    return isinstance(loader, DataLoader) and not (
        has_state(loader) or isinstance(loader.dataset, IterableDataset)
    )


def has_running_workers(loader: Any) -> bool:
    return bool(
        getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None
    )


def sampler_of(loader: Any) -> Any:
    return loader._index_sampler if has_indices(loader) else None


def generators_of(loader: Any) -> list[torch.Generator]:
    batches = getattr(loader, "batch_sampler", None)
    owners = [loader, getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)]
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]
