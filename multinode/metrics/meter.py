"""Turn the values of each step into lines of metrics, without making the CPU wait for the GPU."""

import math
import re
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from multinode.cluster.job import Job, parts_of
from multinode.metrics.history import History

MOST_UNREAD = 50  # steps whose values may wait on the device

# Dense bf16 TFLOP/s, as the makers state them. The first match counts.
PEAKS = {"H100 NVL": 835.0, "H100 PCIe": 756, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
# torch sees each of the two dies of an MI250 or MI250X as a GPU. Some drivers call both MI250X/MI250.
PEAKS |= {"MI210": 181, "MI250X": 191.5, "MI250": 181, "MI300A": 980.6, "MI300X": 1307.4, "MI325X": 1307.4}


def peak_flops(gpu: str) -> float | None:
    return next((1e12 * peak for name, peak in PEAKS.items() if re.search(rf"{name}\b", gpu)), None)


class Writer(Protocol):
    """Where rank 0 sends each line, besides metrics.jsonl."""

    def write(self, row: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...


class Metrics:
    """All ranks make each call together. `flops_per_token` adds MFU, against the GPU's bf16 peak."""

    def __init__(
        self,
        job: Job,
        run: Path | str,
        *,
        done: int = 0,
        writers: Sequence[Writer] = (),
        flops_per_token: float | None = None,
        check: Callable[[int, dict[str, float], dict[str, float]], None] | None = None,
        first_step: int = 0,
    ) -> None:
        self.job, self.flops_per_token, history = job, flops_per_token, History(Path(run))
        parts = parts_of(job)
        self.group, self.phases, self.ending = parts.group, parts.phases, parts.ending
        self.peak_flops = peak_flops(parts.hardware.info.name)
        job.once(lambda: history.go_back_to(done))  # this also makes the ranks start their clocks together
        self.writers: list[Writer] = []
        for writer in [history, *writers]:
            self.add_writer(writer)
        self.check = check  # called with each step, its means over the ranks, and this rank's own values
        self.names: list[str] = []  # the names of all values that any rank has added so far
        self.unread: list[tuple[int, dict[str, Tensor | float]]] = []
        self.first_step = first_step  # under --eval_only, steps count from that of the checkpoint
        self.latest: dict[str, float] = {}
        self.samples_so_far, self.slowest_loading, self.memory = 0, 0.0, 0.0
        self.restart()

    def add_writer(self, writer: Writer) -> None:
        if self.job.rank == 0:
            self.writers.append(writer)
            self.ending.on_finish(writer.close)

    def restart(self) -> None:
        self.started, self.loading_before = time.perf_counter(), self.phases.seconds_loading
        self.steps, self.samples, self.tokens = 0, 0, 0.0

    def add(self, step: int, *, samples: int = 0, tokens: float = 0, **values: Tensor | float) -> None:
        """Count a step, with the samples and tokens of all ranks and this rank's values. It does not wait."""
        self.unread.append((step, {k: v.detach() if isinstance(v, Tensor) else v for k, v in values.items()}))
        self.steps, self.samples, self.tokens = self.steps + 1, self.samples + samples, self.tokens + tokens
        self.samples_so_far = step * samples
        if len(self.unread) >= MOST_UNREAD:
            self.flush()

    def flush(self) -> None:
        """Read the values of the steps since last time, which waits for the GPU."""
        if not self.unread:
            return
        job, unread, self.unread = self.job, self.unread, []
        job.mark("reading the loss")
        ours = [{name: float(value) for name, value in values.items()} for _, values in unread]
        # We use all-reduces, since the cost of gathering every rank's values would grow with the job.
        new = [name for values in ours for name in values if name not in self.names]
        loading = self.phases.seconds_loading - self.loading_before
        self.slowest_loading, self.memory, any_new = self.group.max_over_ranks(
            loading, self.peak_memory(), len(new)
        )
        if any_new:
            self.names += dict.fromkeys(name for names in job.gather(new) for name in names)
        table = [
            number
            for values in ours
            for name in self.names
            for number in (values.get(name, 0), name in values)
        ]
        sums = iter(self.group.start_sum(*table).read())
        for (step, _), own in zip(unread, ours, strict=True):
            totals = {name: (next(sums), next(sums)) for name in self.names}
            means = {name: total / count for name, (total, count) in totals.items() if count}
            self.latest |= means
            if self.check:
                self.check(step, means, own)

    def peak_memory(self) -> float:
        if self.job.device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    def log(self, step: int, **more: float) -> None:
        """One line: the last step's values as means over the ranks, and the speed since the line before."""
        self.flush()
        seconds, row = time.perf_counter() - self.started, self.latest | more
        if self.samples:
            row |= {"samples": self.samples_so_far, "samples_per_s": self.samples / seconds}
        if self.steps:
            row |= {"step_ms": 1000 * seconds / self.steps, "peak_memory_mb": self.memory}
            row |= {"data_ms": 1000 * self.slowest_loading / self.steps}
        if self.tokens:
            row["tokens_per_s"] = self.tokens / seconds
        if self.flops_per_token and self.peak_flops:
            per_second = (self.tokens or self.samples) / seconds
            row["mfu"] = self.flops_per_token * per_second / (self.peak_flops * self.job.world_size)
        self.latest = {}
        self.restart()
        self.write(step, row)

    def write(self, step: int, row: Mapping[str, float]) -> None:
        """Log numbers without averaging them over the ranks, as after a validation. Skip an empty row."""
        if row:
            numbers = {k: v if isinstance(v, int) else float(v) for k, v in row.items()}
            for writer in self.writers:
                writer.write({"step": self.first_step + step} | numbers)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the time spent inside, such as on validating or saving, out of the measured speed."""
        self.flush()
        began = time.perf_counter()
        yield
        self.started += time.perf_counter() - began


class Means:
    """Weighted means over the validation batches of all ranks."""

    def __init__(self, perplexity: bool = False) -> None:
        self.perplexity = perplexity
        self.sums: dict[str, Tensor | float] = defaultdict(float)
        self.weight = 0.0

    def add(self, values: Mapping[str, Tensor | float], weight: float) -> None:
        self.weight += weight if values else 0  # only a pipeline's last stage has any
        if weight:
            for name, value in values.items():
                self.sums[name] += torch.as_tensor(value).double() * weight

    def compute(self) -> dict[str, float]:
        """The means over all ranks, under names such as val_loss."""
        ours = {name: float(total) for name, total in self.sums.items()}, self.weight
        shares = [ours] * dist.get_world_size()
        dist.all_gather_object(shares, ours)
        weight = sum(weight for _, weight in shares)
        names = dict.fromkeys(name for sums, _ in shares for name in sums)
        means = {f"val_{name}": sum(sums.get(name, 0.0) for sums, _ in shares) / weight for name in names}
        if self.perplexity and means:
            means["val_perplexity"] = math.exp(min(means["val_loss"], 80))  # exp(80) still fits a float32
        return means
