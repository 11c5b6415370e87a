"""Job, Model and settle() of release 0.1.0."""

from typing import Any

import torch
import torch.distributed as dist

from multinode.cluster import startup
from multinode.cluster.watchdog import Watchdog
from multinode.recipe import Launch
from multinode.recipe.flags import Flags
from multinode.recipe.planner import Planner
from multinode.tasks import Task, weights
from multinode.tasks.module import TaskModule


class Job(startup.Job):
    def __init__(self, watchdog: Watchdog, flags: Flags) -> None:
        super().__init__(watchdog, flags.accelerator, flags.workers)
        self.backend = "gloo" if flags.strategy == "horovod" else self.backend
        dist.init_process_group(self.backend)


class Model(TaskModule):
    run: Any  # today's Run, once there is one

    def __init__(self, task: Task, flags: Flags) -> None:
        net = weights.build_model(task, flags.seed, flags.dry_run)
        super().__init__(
            task, net, flags.seed, flags.precision, flags.compile, flags.activation_checkpointing
        )
        self.flags = flags

    def make_optimizer(self) -> torch.optim.Optimizer:
        flags = self.flags
        groups = weights.parameter_groups(self.task, self.net, flags.lr, flags.weight_decay)
        own = weights.own_optimizer(self.task, groups, flags.lr)
        optimizer = own or torch.optim.AdamW(
            groups, flags.lr, (flags.beta1, flags.beta2), flags.eps, fused=True
        )
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
        return optimizer


def settle(launch: Launch, job: Job, model: Model) -> None:
    Planner(launch.settings, launch.hosts, job, model.net, None).resolve_auto_flags()
    model.precision = launch.flags.precision
