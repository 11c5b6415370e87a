"""The rendezvous. Ranks report to rank 0 before any library connects, so that we can say who is missing."""

import contextlib
import hmac
import itertools
import json
import os
import selectors
import socket
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

from multinode.cluster.link import Link, Message
from multinode.cluster.ranks import Ranks
from multinode.cluster.start import network, secret
from multinode.cluster.start.launcher import Place
from multinode.console import complain
from multinode.errors import InputError, JobError

BRIEF = 5  # seconds to wait when the outcome is already known
PORT_KEY = "multinode/port"


@dataclass
class Rendezvous:
    place: Place
    rank: int
    members: list[Message]  # what each rank has said of itself, in the order of ranks
    links: dict[int, Link]  # rank 0 has one to each other rank; they have one to rank 0
    listener: socket.socket | None = None

    @property
    def ranks(self) -> Ranks:
        hosts = tuple(member["host"] for member in self.members)
        return Ranks(hosts, tuple(member["node"] or member["host"] for member in self.members))


def meet(place: Place, info: Message, timeout: float) -> Rendezvous:
    info = info | {"host": socket.gethostname()}
    info |= {"order": list(place.order), "world_size": place.world_size, "node_ranks": place.node_ranks}
    info |= {"node": os.environ.get("SLURMD_NODENAME")}
    info |= {"interfaces": network.requested(os.environ, network.interfaces())}
    links: list[Link] = []
    try:
        if expected(place, [info]) == 1:
            return Rendezvous(place, 0, [checked(info)], {})
        return (accept_ranks if place.is_rank_0 else report_to_rank_0)(place, info, timeout, links)
    except JobError as error:
        # Report this rank's own error, if it has one, and not the rendezvous failure that followed.
        status, message = info.get("error", (error.status, str(error)))
        if place.reports or "error" in info:
            complain(message)
        if place.is_rank_0:
            for link in links:
                link.send(end=status, message=message)
        sys.exit(status)


def refuse(place: Place, error: JobError) -> NoReturn:
    """Exit with an error that every rank may have. It is sent to rank 0, so that it is printed once."""
    meet(place, {"error": (error.status, str(error))}, BRIEF)
    sys.exit(error.status)


def confirm(met: Rendezvous, problem: JobError | None, timeout: float) -> None:
    """Return if no rank has found a problem since the rendezvous. Otherwise print the first and exit."""
    verdict: Message = {"end": problem.status, "message": str(problem)} if problem else {}
    if met.rank:
        met.links[0].send(**verdict)
    for rank, link in met.links.items():
        answer = link.receive(timeout)
        if answer is None:
            answer = {"end": 1, "message": f"{met.ranks.name([rank])} went away just after the rendezvous"}
        verdict = verdict or answer
    if met.listener:
        met.listener.close()  # free the port before any rank continues
    if verdict and (met.rank == 0 or has_own_terminal(met.place, met.links[0])):
        complain(verdict["message"])
    if met.rank == 0:
        for link in met.links.values():
            link.send(**verdict)
    if verdict:
        sys.exit(verdict["end"])


def has_own_terminal(place: Place, link: Link) -> bool:
    """Whether this rank reports for a node that was started by hand."""
    return place.launcher in ("nodes", "environment") and place.reports and not network.is_local(link.socket)


def checked(info: Message) -> Message:
    if "error" in info:
        raise InputError(f"rank {info['order'][0]} on {info['host']}: {info['error'][1]}")
    return info


def expected(place: Place, infos: list[Message]) -> int:
    """How many ranks there are, as far as those that have arrived can tell."""
    nodes = dict(info["node_ranks"] for info in infos if info["node_ranks"])
    return place.world_size + sum(ranks - place.expected_hosts.count(node) for node, ranks in nodes.items())


def signature(place: Place, *parts: object) -> str:
    """The job's id keeps two jobs that share a port apart, and the secret keeps other users out."""
    key = secret.find(place) + os.fsencode(place.job)
    return hmac.new(key, json.dumps(parts).encode(), "sha256").hexdigest()


def arrivals(
    place: Place, listener: socket.socket, strangers: set[str]
) -> Iterator[tuple[Message, Link] | None]:
    """Yield each rank of this job that connects, and None after each poll. Other clients are rejected."""
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select(0.2):
                if key.data is None:
                    with contextlib.suppress(OSError):  # the client may have hung up already
                        connection, (address, _) = listener.accept()
                        link, challenge = Link(connection), uuid.uuid4().hex
                        link.send(multinode=challenge)
                        selector.register(link, selectors.EVENT_READ, (link, address, challenge))
                    continue
                link, address, challenge = key.data
                if link.read() and not link.inbox:
                    continue
                selector.unregister(link)
                hello = link.inbox.pop() if link.inbox else {}
                signed = challenge, listener.getsockname()[1], hello.get("info")
                if hello.get("signature") == signature(place, "hello", *signed):
                    link.send(welcome=signature(place, "welcome", *signed))
                    ends = {"address": address, "master": link.socket.getsockname()[0]}
                    yield json.loads(hello["info"]) | ends, link
                else:
                    if "signature" in hello:
                        strangers.add(address)
                    link.socket.close()
            yield None


def accept_ranks(place: Place, info: Message, timeout: float, links: list[Link]) -> Rendezvous:
    listener, refusal = listen(place, timeout), None
    arrived: dict[tuple[int, ...], tuple[Message, Link]] = {}  # by order
    strangers: set[str] = set()
    deadline, infos = time.monotonic() + timeout, [info]
    for arrival in arrivals(place, listener, strangers):
        if arrival:
            other, link = arrival
            try:
                admit(other, info, infos[1:])
            except JobError as error:  # wait briefly, so that other ranks learn of the error too
                refusal, deadline = refusal or error, min(deadline, time.monotonic() + BRIEF)
            links.append(link)
            infos.append(other)
            arrived[tuple(other["order"])] = arrival
        if len(infos) >= expected(place, infos) or time.monotonic() > deadline:
            break
    if refusal:
        raise refusal
    members = [checked(info)] + [arrived[order][0] for order in sorted(arrived)]
    if len(members) < expected(place, members):
        raise JobError(absent(place, members, timeout, strangers))
    info["port"] = listener.getsockname()[1]
    by_rank = {rank: arrived[order][1] for rank, order in enumerate(sorted(arrived), 1)}
    for rank, link in by_rank.items():
        link.send(rank=rank, members=members)
    return Rendezvous(place, 0, members, by_rank, listener)


def admit(other: Message, ours: Message, others: list[Message]) -> None:
    checked(other)
    if other["world_size"] != ours["world_size"]:
        raise InputError(
            f"the ranks disagree on WORLD_SIZE: {other['host']} has {other['world_size']}, and "
            f"{ours['host']} has {ours['world_size']}. It counts the processes of all nodes together."
        )
    for earlier in others:
        if earlier["order"] == other["order"]:
            raise InputError(
                f"processes on {earlier['host']} and on {other['host']} both claim rank {other['order'][0]}. "
                "Give each its own RANK or NODE_RANK; under srun, unset both."
            )


def absent(place: Place, members: list[Message], timeout: float, strangers: set[str]) -> str:
    came, total = Counter(member["host"] for member in members), expected(place, members)
    missing = sorted(set(range(total)) - {member["order"][0] for member in members})
    numbered = place.launcher != "nodes" and not any(member["node_ranks"] for member in members)
    who = "rank " + ", ".join(map(str, missing)) if numbered else "some ranks"
    nodes = Counter(place.expected_hosts)
    dict.update(nodes, filter(None, (member["node_ranks"] for member in members)))
    # Slurm's name for a node is its hostname without the domain.
    short = nodes - Counter(name.split(".")[0] for name in came.elements())
    where = f" (on {', '.join(short)})" if short else ""
    others = (
        f" Ranks from {', '.join(sorted(strangers))} were turned away for another job or --run_name. "
        f"If they are ours, see that all nodes share MULTINODE_CACHE, or give them one {secret.VARIABLE}."
    )
    return (
        f"{who}{where} never arrived: {len(members)} of {total} came within {timeout:g} s, from "
        f"{', '.join(came)}. Look above for their errors. Check that they were started and can reach "
        f"{place.masters[0]}:{place.port}, and that WORLD_SIZE is right. If they are slow, raise the timeout."
    ) + (others if strangers else "")


def listen(place: Place, timeout: float) -> socket.socket:
    shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if len(place.masters) == 1:
        network.check_route(place.masters[0], place.port)
    address = "127.0.0.1" if place.masters == ["127.0.0.1"] else ""
    for port in [0] if shared else place.ports:
        try:
            listener = socket.create_server((address, port), backlog=4096)
        except OSError as error:
            problem = error.strerror
            continue
        os.register_at_fork(after_in_child=listener.close)
        if shared:
            torchrun_store(place, timeout).set(PORT_KEY, str(listener.getsockname()[1]))
        return listener
    raise JobError(
        f"rank 0 cannot listen on {socket.gethostname()}, at any of the ports {place.ports}: {problem}. "
        "Set MASTER_PORT to another one."
    )


def torchrun_store(place: Place, timeout: float) -> Any:
    """torchrun keeps MASTER_PORT for a store of its own, so rank 0 publishes our port in that store."""
    from torch.distributed import DistError, TCPStore

    try:
        store = TCPStore(place.masters[0], place.port, timeout=timedelta(seconds=timeout))
        store.wait([] if place.is_rank_0 else [PORT_KEY])
    except DistError:
        raise JobError(f"rank 0 on {place.masters[0]} never arrived within {timeout:g} s") from None
    return store


def report_to_rank_0(place: Place, info: Message, timeout: float, links: list[Link]) -> Rendezvous:
    link = connect_to_rank_0(place, info, timeout)
    answer = link.receive(timeout + 60) if "error" not in info else link.receive(2 * BRIEF)
    if answer is None:
        raise JobError(f"rank 0 on {place.masters[0]} went away while the ranks were arriving")
    if "end" in answer:
        if has_own_terminal(place, link):
            complain(answer["message"])
        sys.exit(answer["end"])
    return Rendezvous(place, answer["rank"], answer["members"], {0: link})


def connect_to_rank_0(place: Place, info: Message, timeout: float) -> Link:
    shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    store = torchrun_store(place, timeout) if shared else None
    master, started, text = place.masters[0], time.monotonic(), json.dumps(info)
    if len(place.masters) == 1:
        network.check_route(master, place.port)
    while True:
        # After a restart, the store has the old port until rank 0 is up. A key per restart would not work,
        # since torchrun counts a restart only on the nodes where it saw a rank fail.
        ports = [int(store.get(PORT_KEY))] if store else place.ports
        problems = []
        for candidate, port in itertools.product(place.masters, ports):
            try:
                link = Link(socket.create_connection((socket.gethostbyname(candidate), port), BRIEF))
            except OSError as error:
                problems.append(error)
                continue
            # Rank 0 speaks first, so a program that has taken the port is sent nothing.
            if challenge := (link.receive(2) or {}).get("multinode"):
                link.send(info=text, signature=signature(place, "hello", challenge, port, text))
                answer = link.receive(4 * BRIEF) or {}
                if answer.get("welcome") == signature(place, "welcome", challenge, port, text):
                    return link
            link.socket.close()
            problems.append(ConnectionRefusedError(0, "another job or program has the port"))
        # A refusal or a timeout may only mean that rank 0 is late. Other errors are permanent.
        late = isinstance(problems[0], ConnectionRefusedError | TimeoutError)
        waited = time.monotonic() - started
        if waited > (timeout if late else min(timeout, BRIEF)):
            raise JobError(
                f"{info['host']} cannot reach rank 0 at {master}:{ports[0]}: "
                f"{problems[0].strerror or 'no answer'}. Either rank 0 never arrived, or MASTER_ADDR is not "
                f"its host{network.hint(master)}, or MASTER_PORT is blocked."
            )
        time.sleep(min(1, 0.05 + waited / 10))
