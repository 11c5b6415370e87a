"""Start a monitor for each rank, hold the roll call, and give the script all that torchrun would."""

import json
import os
import signal
import socket
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from multinode.cluster import handoff, joining, signals, slurm
from multinode.cluster.link import Message
from multinode.cluster.ranks import by_node
from multinode.cluster.restart import code, resuming, supervisor
from multinode.cluster.script import accelerate_config
from multinode.cluster.script.monitor import Monitor
from multinode.cluster.start import launcher, network, rendezvous
from multinode.cluster.start.launcher import Place
from multinode.cluster.start.rendezvous import Rendezvous
from multinode.console import say
from multinode.errors import InputError, JobError


def run(
    command: list[str], devices: int | None, timeout: float, max_restarts: int, config: str | None
) -> int:
    """`command` is what would follow `python`, and `config` is accelerate's. Returns the exit status."""
    # Until the script runs there is nothing to save, so only the warning of the time limit is kept for later.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR1, signals.note)
    signals.unblock()
    place = joining.find_place(lambda: repr(command))
    with joining.refusing(place):
        if command[0] != "-m" and not os.path.exists(command[0]):
            raise InputError(f"there is no script {command[0]} in {os.getcwd()} on {socket.gethostname()}")
        processes = launcher.processes_to_start(place, devices, "auto", os.environ)
        if place.launcher == "python":
            return supervisor.run(processes, place)
        joining.start_ranks(place, processes, devices)
        plan = make_plan(command, config) if place.is_rank_0 else {}

    before = dict(os.environ)
    met = roll_call(place, {"facts": joining.versions(), "plan": plan}, devices, timeout)
    plan = met.members[0]["plan"]
    if not resuming.is_possible():
        max_restarts = 0
    if met.rank == 0:
        handoff.name_step()
        handoff.write_for_supervisor(
            max_restarts=max_restarts, nodes=met.ranks.slurm_nodes, logs=plan["logs"]
        )
        for note in plan["notes"]:
            say(note)

    logs = Path(plan["logs"])
    env = os.environ | torchrun_variables(met, max_restarts, logs, os.environ)
    # multinode.join() puts these back. Its own roll call needs a port that the script's store does not hold.
    added = {name: before.get(name) for name in env if env[name] != before.get(name)}
    added["MASTER_PORT"] = str(replace(place, port=int(env["MASTER_PORT"])).ports[1])
    env |= plan["accelerate"] | {handoff.MONITOR: json.dumps({"pid": os.getpid(), "before": added})}
    return Monitor(met, code.arguments_as_started(["-u", *command, *plan["resume"]]), env, logs).run()


def make_plan(command: list[str], config: str | None) -> Message:
    """What rank 0 decides for all."""
    name = command[1] if command[0] == "-m" else Path(command[0]).stem
    # A restart writes to the same logs. So does a requeue, whose supervisor is a new one.
    stamp = slurm.this_job() if slurm.job_id() else time.strftime("%Y-%m-%d_%H-%M-%S")
    logs = Path(handoff.facts().get("logs") or Path.cwd() / "multinode_logs" / f"{name}-{stamp}")
    resume, notes = resuming.arguments(logs)
    variables = {}
    if file := accelerate_config.find(config):
        variables = accelerate_config.variables(file)
        notes.append(f"Following accelerate's configuration {file}, but with this job's nodes and ranks.")
    return {"logs": str(logs), "resume": resume, "accelerate": variables, "notes": notes}


def roll_call(place: Place, info: Message, devices: int | None, timeout: float) -> Rendezvous:
    """Return once all ranks have arrived, agree, and have an interface that reaches the others."""
    met, problem = rendezvous.meet(place, info, timeout), None
    try:
        joining.refuse_disagreement(met.members)
        warnings = launcher.check_layout(met.ranks.hosts, place, None, devices, os.environ)
        network.choose(met.members, met.rank)
        if len(met.members) == 1:  # which needed no port for the roll call
            with rendezvous.listen(place, timeout) as listener:
                met.members[0]["port"] = listener.getsockname()[1]
        if met.members[0]["port"] != place.port:
            warnings.append(f"Port {place.port} is busy, so MASTER_PORT is {met.members[0]['port']}.")
        for warning in warnings if met.rank == 0 else []:
            say(warning)
    except JobError as error:
        problem = error
    rendezvous.confirm(met, problem, timeout)
    return met


def torchrun_variables(
    met: Rendezvous, max_restarts: int, logs: Path, env: Mapping[str, str]
) -> dict[str, str]:
    nodes = by_node(met.ranks.hosts)
    node = next(ranks for ranks in nodes if met.rank in ranks)
    variables = {
        "RANK": met.rank,
        "WORLD_SIZE": len(met.members),
        "LOCAL_RANK": node.index(met.rank),
        "LOCAL_WORLD_SIZE": len(node),
        "GROUP_RANK": nodes.index(node),
        "GROUP_WORLD_SIZE": len(nodes),
        "ROLE_NAME": "default",
        "ROLE_RANK": met.rank,
        "ROLE_WORLD_SIZE": len(met.members),
        "MASTER_PORT": met.members[0]["port"],  # the roll call has shown that it works
        "TORCHELASTIC_RUN_ID": logs.name,  # this makes Lightning take its ranks from here, and not from Slurm
        "TORCHELASTIC_RESTART_COUNT": handoff.count() + slurm.restarted(),
        "TORCHELASTIC_MAX_RESTARTS": max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # the script's rank 0 starts the store
        "TORCHELASTIC_ERROR_FILE": logs / f"error_{met.rank}.json",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": env.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    if len(node) > 1:
        variables["OMP_NUM_THREADS"] = env.get("OMP_NUM_THREADS", 1)
    return {name: str(value) for name, value in variables.items()}
