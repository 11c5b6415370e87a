"""Join a job: start this node's ranks if nobody has, and see that all have arrived. It needs no torch."""

import contextlib
import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from multinode.cluster import handoff, signals
from multinode.cluster.link import Message
from multinode.cluster.restart import code, supervisor
from multinode.cluster.start import launcher, rendezvous, spawn
from multinode.cluster.start.launcher import Place
from multinode.cluster.watch.watchdog import Watchdog
from multinode.errors import InputError, JobError
from multinode.files import KEPT_CODE

if TYPE_CHECKING:
    from multinode.cluster.job import Job

LIBRARIES = ("multinode", "torch", "lightning", "deepspeed", "fairscale", "horovod", "numpy", "wandb")


class Arrival(NamedTuple):
    watchdog: Watchdog
    source: code.Snapshot | None  # on rank 0, the code as it is now


def join(
    *,
    devices: int | None = None,
    accelerator: str = "auto",
    timeout: float = 300,
    same: Mapping[str, object] = {},
    max_restarts: int = 3,
) -> "Job":
    """Make this process a rank of a job, under any launcher. With none, it starts `devices` ranks.

    It returns once all ranks have arrived with equal values in `same`. From then on, a rank that dies ends
    the job by name, and so does one that makes no progress in job.steps() for `timeout` seconds. Under
    `devices` or submit.sh, all ranks then start again, up to `max_restarts` times with no new checkpoint.
    Call init_process_group() afterwards, as ever.
    """
    place = find_place(lambda: repr([Path(sys.argv[0]).name, *sys.argv[1:]]))
    with refusing(place):
        if (
            accelerator not in ("auto", "cpu", "cuda")
            or (devices is not None and devices < 1)
            or timeout <= 0
        ):
            raise InputError("join() takes accelerator auto, cpu or cuda, and devices and timeout above 0")
        if max_restarts < 0:
            raise InputError(f"max_restarts={max_restarts}: expected 0 or more")
        launcher.refuse_idle_nodes(place, None, os.environ)
        start_ranks(place, launcher.processes_to_start(place, devices, accelerator, os.environ), devices)
    watchdog, source = arrive(place, same, timeout, max_restarts)
    warnings = launcher.check_layout(watchdog.ranks.hosts, place, None, devices, os.environ)

    from multinode.cluster.job import Job

    job = Job(watchdog, accelerator, source=source, own_script=True)
    # Slurm's USR1 may come while the ranks restart, and we know by now that this script counts its steps.
    if handoff.facts().get("holds_signals"):
        job.hold_signals()
    signals.unblock()
    for warning in warnings:
        job.say(warning)
    return job


def find_place(identity: Callable[[], str]) -> Place:
    """Where the launcher gives no id, `identity` tells this job from another on the same port."""
    handoff.take_over()
    with refusing(Place()):
        place = launcher.detect(os.environ)
    with refusing(place):
        code.run_as_started()
        return replace(place, job=place.job or identity())


@contextlib.contextmanager
def refusing(place: Place) -> Iterator[None]:
    """Exit with a mistake that every rank may have found, and have it printed once."""
    try:
        yield
    except JobError as error:
        rendezvous.refuse(place, error)


def start_ranks(place: Place, processes: int, devices: int | None) -> None:
    """Return if this process is a rank. If it stands for several, run those, and exit with their status."""
    arguments = sys.orig_argv[1:]
    if node_ranks := launcher.ranks_on_node(place, devices, os.environ):
        sys.exit(
            spawn.run(launcher.share_of_task(node_ranks, place, os.environ), place, arguments, node_ranks)
        )
    if place.launcher == "NODE_RANK" or (processes > 1 and handoff.supervised()):
        sys.exit(spawn.run(processes, place, arguments))
    if processes > 1:
        sys.exit(supervisor.run(processes, place))


def arrive(
    place: Place,
    same: Mapping[str, object],
    timeout: float,
    max_restarts: int = 0,
    advice: Mapping[str, str] = {},
    files: Sequence[Path] = (),
) -> Arrival:
    """Return once every rank has arrived, with the same script, the same libraries and the same `same`.

    `files` count as code, besides the script and what it imports.
    """
    source = code.take(files) if place.is_rank_0 else None
    facts = {
        "the script": Path(sys.argv[0]).name,
        "the code": os.environ.get(KEPT_CODE, "today's files"),
        **versions(),
    }
    facts |= {name: str(value) for name, value in same.items()}
    met = rendezvous.meet(place, {"facts": facts, "agent": handoff.torchrun_agent()}, timeout)
    watchdog = Watchdog(met, timeout, handoff.supervised() and max_restarts > 0, dict(advice))
    refuse_disagreement(met.members)
    if met.rank == 0:
        handoff.name_step()
        handoff.write_for_supervisor(max_restarts=max_restarts, nodes=met.ranks.slurm_nodes)
    return Arrival(watchdog, source)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def refuse_disagreement(members: list[Message]) -> None:
    ours = members[0]["facts"]
    for rank, member in enumerate(members):
        for name, value in member["facts"].items():
            if ours.get(name, value) != value:
                raise InputError(
                    f"the ranks disagree on {name}: rank {rank} on {member['host']} has {value}, and rank 0 "
                    f"on {members[0]['host']} has {ours[name]}. Every node needs the same command, the same "
                    "environment and the same view of the run folder."
                )
