"""Name a rank that stays slower than the others, which makes all of them wait at every step.

A step takes equally long on all ranks, and so does a backward pass, since both wait for the slowest. So
compute is timed in the forward passes, without the time that they spend waiting for sharded weights.
"""

import statistics
import time
from collections import deque
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from multinode.cluster.group import Group, PendingSum
from multinode.cluster.phases import Phases
from multinode.console import say

WINDOW, IN_A_ROW = 10, 3  # a rank is named when its median of 10 steps is too slow 3 times in a row
RATIO = 1.15  # so that a rank which is 20% slower is found in spite of noise
NEGLIGIBLE = 0.03  # a delay below this share of a step is ignored


class Stragglers:
    def __init__(
        self, group: Group, phases: Phases, model: nn.Module, stage: int = 0, stages: int = 1
    ) -> None:
        """The forward pass of `model` is timed. Only ranks of one pipeline stage are compared."""
        self.group, self.phases, self.stage, self.stages = group, phases, stage, stages
        self.stamps: list[tuple[int, Any]] = []  # this step's times: -1 marks a start, and 1 an end
        self.unread: deque[list[tuple[int, Any]]] = deque()
        self.times: dict[str, list[float]] = {"compute": [], "loading": [], "step": []}
        self.began, self.loaded, self.steps, self.timing = (
            time.perf_counter(),
            phases.seconds_loading,
            0,
            False,
        )
        self.pending: PendingSum | None = None
        self.strikes = {"compute": 0, "loading": 0}

        def switch(on: bool) -> None:
            self.timing = True
            self.stamp(-1 if on else 1)
            self.timing = on

        model.register_forward_pre_hook(lambda module, _: switch(True) if module.training else None)
        model.register_forward_hook(
            lambda module, *_: switch(False) if module.training else None, prepend=True
        )
        for module in list(model.modules())[1:]:
            if isinstance(module, FSDPModule) or any(
                hasattr(w, "ds_id") for w in module.parameters(recurse=False)
            ):
                # The library's own hook, which gathers the weights, runs between these two.
                module.register_forward_pre_hook(
                    torch.compiler.disable(lambda *_: self.stamp(1)), prepend=True
                )
                module.register_forward_pre_hook(torch.compiler.disable(lambda *_: self.stamp(-1)))

    def stamp(self, sign: int) -> None:
        if self.timing and self.group.device.type == "cuda":
            (event := torch.cuda.Event(enable_timing=True)).record()
            self.stamps.append((sign, event))
        elif self.timing:
            self.stamps.append((sign, time.perf_counter()))

    def on_step(self, step: int) -> None:
        """Call this on all ranks, as each step begins."""
        if not self.stamps:
            return
        now, loaded, on_gpu = (
            time.perf_counter(),
            self.phases.seconds_loading,
            self.group.device.type == "cuda",
        )
        self.unread.append(self.stamps)
        self.times["step"].append(now - self.began)
        self.times["loading"].append(loaded - self.loaded)
        self.stamps, self.began, self.loaded, self.steps = [], now, loaded, self.steps + 1
        while self.unread and (not on_gpu or self.unread[0][-1][1].query()):  # query() does not wait
            stamps = self.unread.popleft()
            first = stamps[0][1]
            self.times["compute"].append(
                sum(sign * (first.elapsed_time(at) / 1000 if on_gpu else at - first) for sign, at in stamps)
            )
        if self.pending:
            self.judge(self.pending.read()[2 * self.stage :], step - 1)
            self.pending = None
        if self.steps % WINDOW == 0:
            self.medians = {kind: statistics.median(times or [0]) for kind, times in self.times.items()}
            self.times = {kind: [] for kind in self.times}
            ours = [
                self.medians[kind] * (stage == self.stage)
                for stage in range(self.stages)
                for kind in self.strikes
            ]
            self.pending = self.group.start_sum(*ours)

    def judge(self, sums: list[float], step: int) -> None:
        group, others = self.group, self.group.world_size // self.stages - 1
        for kind, total in zip(self.strikes, sums if others else [], strict=False):
            own = self.medians[kind]
            usual = (total - own) / others
            slow = own > RATIO * usual and own - usual > max(0.002, NEGLIGIBLE * self.medians["step"])
            self.strikes[kind] = self.strikes[kind] + 1 if slow else 0
            if self.strikes[kind] == IN_A_ROW:
                advice = (
                    f"If it lasts, submit with --exclude={group.ranks.slurm_nodes[group.rank]}."
                    if kind == "compute"
                    else "Check its disk and its CPUs, or use more loader workers."
                )
                say(
                    f"Warning: {group.ranks.name([group.rank])} is a straggler in {kind} at step {step}: "
                    f"{1000 * own:.0f} ms per step, where the others take {1000 * usual:.0f} ms. {advice}"
                )
