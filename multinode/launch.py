"""All that happens before torch is imported: read the flags, start the ranks, and let them meet."""

import contextlib
import importlib.metadata
import os
import platform
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multinode import settings as settings_module
from multinode import strategies
from multinode.cluster import launcher, local, meeting, signals
from multinode.cluster.watchdog import Watchdog
from multinode.errors import InputError, JobError
from multinode.settings import Settings

LIBRARIES = ("multinode", "torch", "lightning", "deepspeed", "fairscale", "horovod", "numpy", "wandb")


@dataclass
class Launch:
    settings: Settings
    watchdog: Watchdog
    hosts: list[str]  # of each rank in the plan; a dry run plans for ranks that it does not start


def start(argv: list[str] | None = None) -> Launch:
    """Return once every rank has arrived, with the same flags. A wrong launch exits here."""
    signals.install()
    place = launcher.Place()
    try:
        place = launcher.detect(os.environ)
        settings = settings_module.read(sys.argv[1:] if argv is None else argv)
        flags = settings.flags
        processes = launcher.processes_to_start(place, flags, os.environ)
        planned = None
        if flags.dry_run and place.launcher == "python":
            planned = [f"node{node + 1}" for node in range(flags.nodes or 1) for _ in range(processes)]
        world_size = len(planned) if planned else max(place.world_size, processes)
        strategies.check(settings, world_size)
        settings.fit_batch(world_size)
        if not planned and (processes > 1 or place.launcher == "NODE_RANK"):
            sys.exit(local.run(processes, place))
    except JobError as error:
        meeting.refuse(place, error)

    card = {"flags": settings.values(), "versions": versions(), "script": Path(sys.argv[0]).name}
    watchdog = Watchdog(meeting.meet(place, card, flags.timeout), flags.timeout)
    members = watchdog.meeting.members
    refuse_disagreement(members)
    hosts = [member["host"] for member in members]
    if not planned:
        settings.notes += launcher.check_layout(hosts, place, flags, os.environ)
    first = members[0]
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(first["time"]))
    if flags.dev:
        flags.run_name, flags.wandb, flags.resume = f"dev-{stamp}-{first['pid']}", "disabled", False
        settings.stored = {}
    flags.run_name = flags.run_name or stamp
    return Launch(settings, watchdog, planned or hosts)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def refuse_disagreement(members: list[dict[str, Any]]) -> None:
    def facts(member: dict[str, Any]) -> dict[str, Any]:
        flags = {f"--{name}": value for name, value in member["flags"].items() if name != "devices"}
        return {"the script": member["script"], **member["versions"], **flags}

    ours = facts(members[0])
    for rank, member in enumerate(members):
        for name, value in facts(member).items():
            if ours.get(name, value) != value:
                raise InputError(
                    f"the ranks disagree on {name}: rank {rank} on {member['host']} has {value}, and rank 0 "
                    f"on {members[0]['host']} has {ours[name]}. Every node needs the same command, the same "
                    "environment and the same view of the run folder."
                )
