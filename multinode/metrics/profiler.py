"""--profile: trace a few steps on every rank, and say where their time went."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from multinode.cluster.phases import Phases
from multinode.cluster.steps import Steps
from multinode.console import say, table

WARM_UP, TRACED = 3, 5  # steps; the first ones compile and allocate


class Profiler:
    def __init__(
        self,
        phases: Phases,
        steps: Steps,
        device: torch.device,
        file: Path,
        prints: bool,
        done: int,
        last: int,
    ) -> None:
        """Each rank writes its trace to `file`. The rank for which `prints` is true prints tables too."""
        self.phases, self.steps, self.file, self.prints = phases, steps, file, prints
        self.on_gpu = device.type == "cuda"
        self.after = max(done, min(done + WARM_UP, last - TRACED))
        self.last = min(self.after + TRACED, last)
        self.profile = torch.profiler.profile()  # the CPU, and CUDA where there is one
        self.seconds: Counter[str] = Counter()
        self.current: tuple[str, float, Any] | None = None
        self.over = False
        phases.on_mark(self.on_mark)

    def on_mark(self, phase: str, step: int) -> None:
        if self.over:
            return
        over = step > self.last or phase == "finishing"
        if over or (
            phase in ("saving", "validating") and (step == self.last or self.steps.end_of_step().interrupted)
        ):
            self.over = True
            if self.current:
                self.switch(None)
                self.phases.mark("writing the trace", slow=True)
                self.profile.stop()
                self.report(min(step, self.last) - self.after)
        elif step > self.after:
            if not self.current:
                self.profile.start()
            self.switch(phase)

    def switch(self, phase: str | None) -> None:
        if self.on_gpu:  # otherwise the GPU's time would be counted in whichever later phase waits for it
            torch.cuda.synchronize()
        if self.current:
            name, started, label = self.current
            label.__exit__(None, None, None)
            self.seconds[name] += time.perf_counter() - started  # type: ignore[assignment]
        if phase:
            self.current = phase, time.perf_counter(), torch.profiler.record_function(phase).__enter__()

    def report(self, steps: int) -> None:
        self.file.parent.mkdir(exist_ok=True)
        self.profile.export_chrome_trace(str(self.file))
        if not self.prints:
            return
        total = sum(self.seconds.values())
        clock = "self_device_time_total" if self.on_gpu else "self_cpu_time_total"
        events = [event for event in self.profile.key_averages() if event.key not in self.seconds]
        operators = Counter({event.key[:60]: getattr(event, clock) / 1e6 for event in events})
        for title, entries in (("phase", self.seconds.most_common()), ("operator", operators.most_common(8))):
            rows = [
                (name, f"{1000 * seconds / steps:.2f}", f"{seconds / total:.0%}") for name, seconds in entries
            ]
            say(table([(title, "ms per step", "share"), *rows]))
        say(f"That was rank 0, over {steps} steps. The traces in {self.file.parent} open at ui.perfetto.dev.")
