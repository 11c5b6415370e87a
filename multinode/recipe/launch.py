"""All that happens before torch is imported: read the flags, start the ranks, and hold the roll call."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from multinode import strategies
from multinode.cluster import launcher, rendezvous, roll_call, signals
from multinode.cluster.watchdog import Watchdog
from multinode.errors import JobError
from multinode.recipe import choose, parsing
from multinode.recipe.flags import Flags
from multinode.recipe.settings import Settings, read
from multinode.tasks import Task

if TYPE_CHECKING:
    from multinode.cluster.job import Job

# The watchdog's advice, in terms of our flags.
ADVICE = {
    "killed": "try fewer --workers, a smaller --batch_size, or more --mem.",
    "slow": "If that work is healthy but slow, raise --timeout.",
    "memory": "Out of memory. These help, and leave the curve as it is: a smaller --batch_size with the same "
    "--global_batch_size, --activation_checkpointing, and --strategy=fsdp or deepspeed_stage_3_offload.",
    "unused": "Some parameters got no gradient. Freeze them, or set unused_parameters = True in the task.",
    "branches": "If the model takes different branches on different ranks, their collectives do not match: "
    "use --strategy=ddp, with unused_parameters = True in the task.",
}


@dataclass
class Launch:
    settings: Settings
    watchdog: Watchdog
    hosts: list[str]  # of each rank in the plan; a dry run plans for ranks that it does not start

    @property
    def flags(self) -> Flags:
        return self.settings.flags

    @property
    def task(self) -> Task:
        return self.settings.task

    def connect(self) -> "Job":
        """The second half of multinode.join(), which needs torch: pick the GPU and the network interface."""
        from multinode.cluster.job import Job

        job = Job(self.watchdog, self.flags.accelerator, self.flags.workers)
        if strategies.family(self.flags.strategy) == "horovod":
            job.backend = "gloo"  # Horovod has its own NCCL communicator, and two on one GPU can deadlock
        return job


def start(argv: list[str] | None = None, check: Callable[[Settings], None] | None = None) -> Launch:
    """Return once every rank has arrived, with the same flags. A wrong launch exits here."""
    signals.install()
    argv = sys.argv[1:] if argv is None else argv
    place = launcher.Place()
    try:
        place = launcher.detect(os.environ)
        place.job = place.job or identity(argv)
        settings = read(argv)
        flags, planned = settings.flags, None
        if check:
            check(settings)
        processes = launcher.processes_to_start(place, flags.devices, flags.accelerator, os.environ)
        if flags.dry_run and place.launcher == "python":
            planned = [f"node{node + 1}" for node in range(flags.nodes or 1) for _ in range(processes)]
        else:
            launcher.refuse_idle_nodes(place, flags.nodes, os.environ, advice=", or pass --nodes=1")
        if not place.rank_per_gpu:
            choose.fit_to_ranks(settings, len(planned) if planned else max(place.world_size, processes))
        if check:  # a DeepSpeed file has set more flags
            check(settings)
        if not planned:
            roll_call.start_local_ranks(place, processes, flags.devices)
    except JobError as error:
        rendezvous.refuse(place, error)

    same = {f"--{name}": value for name, value in settings.values().items() if name != "devices"}
    max_restarts = 0 if flags.dev or flags.dry_run or flags.eval_only else flags.max_restarts
    watchdog = roll_call.attend(place, same, flags.timeout, max_restarts)
    watchdog.advice = ADVICE
    wants_restarts = "max_restarts" in settings.given and flags.max_restarts and not flags.dry_run
    if wants_restarts and not watchdog.restarts:
        settings.notes.append(
            "Warning: --max_restarts has no effect in this launch. It needs our sbatch scripts, "
            "or --devices above 1."
        )
    if place.rank_per_gpu:  # only the roll call can tell how many GPUs the other nodes have
        choose.fit_to_ranks(settings, len(watchdog.hosts))
        if check:
            check(settings)
    if not planned:
        settings.notes += launcher.check_layout(watchdog.hosts, place, flags.nodes, flags.devices, os.environ)
    first = watchdog.rendezvous.members[0]
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(first["time"]))
    if flags.dev or flags.eval_only:  # several may start within a second
        stamp += f"-{first['pid']}"
    if flags.dev:
        flags.run_name, flags.wandb, flags.resume = f"dev-{stamp}", "disabled", False
        flags.log_every, settings.stored = 1, {}
    flags.run_name = flags.run_name or stamp
    return Launch(settings, watchdog, planned or watchdog.hosts)


def identity(argv: list[str]) -> str:
    """What tells a job that was started by hand from another on the same port: its name, or all its flags."""
    typed = parsing.read_command_line([word for word in argv if word not in ("--help", "-h")])
    names = ["run_name"] if "run_name" in typed else sorted(typed.keys() - {"devices"})
    return repr([(name, typed[name].text) for name in names])
