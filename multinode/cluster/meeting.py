"""The roll call. Ranks report to rank 0 before any library connects, so that we can say who is missing."""

import errno
import os
import selectors
import socket
import sys
import time
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

from multinode.cluster import network
from multinode.cluster.launcher import Place
from multinode.cluster.link import Link, Message
from multinode.errors import InputError, JobError

BRIEF = 5  # seconds to wait when the outcome is already known


@dataclass
class Meeting:
    place: Place
    rank: int
    members: list[Message]  # each rank's card, in the order of ranks
    links: dict[int, Link]  # rank 0 has one to each other rank; they have one to rank 0
    listener: socket.socket | None = None


def meet(place: Place, card: Message, timeout: float) -> Meeting:
    card = card | {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
    card |= {"seat": list(place.seat), "job": place.job, "world_size": place.world_size}
    card |= {"interfaces": network.requested(os.environ, network.interfaces())}
    links: list[Link] = []
    try:
        if place.world_size == 1:
            return Meeting(place, 0, [checked(card)], {})
        return (host if place.leads else attend)(place, card, timeout, links)
    except JobError as error:
        # A mistake of our own matters more than what then went wrong with the meeting.
        status, message = card.get("error", (error.status, str(error)))
        if place.speaks or "error" in card:
            say(message)
        for link in links if place.leads else []:
            link.send(end=status, message=message)
        sys.exit(status)


def refuse(place: Place, error: JobError) -> NoReturn:
    """Exit with a mistake that every rank may have found. Telling rank 0 gets it printed once."""
    meet(place, {"error": (error.status, str(error))}, BRIEF)
    sys.exit(error.status)


def say(message: str) -> None:
    sys.stdout.flush()
    print(f"multinode: {message}", file=sys.stderr, flush=True)


def checked(card: Message) -> Message:
    if "error" in card:
        raise InputError(f"rank {card['seat'][0]} on {card['host']}: {card['error'][1]}")
    return card


def host(place: Place, card: Message, timeout: float, links: list[Link]) -> Meeting:
    listener, refusal = listen(place, timeout), None
    arrived: dict[tuple[int, ...], tuple[Message, Link]] = {}  # by seat
    deadline = time.monotonic() + timeout
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while len(links) < place.world_size - 1 and time.monotonic() < deadline:
            for key, _ in selector.select(0.2):
                link = key.data
                if link is None:
                    link = Link(listener.accept()[0])
                    selector.register(link, selectors.EVENT_READ, link)
                    continue
                if link.read() and not link.inbox:
                    continue
                selector.unregister(link)
                guest = link.inbox.pop() if link.inbox else {}
                if guest.get("job") != place.job:
                    link.socket.close()
                    continue
                link.send(welcome=True)
                links.append(link)
                try:
                    admit(guest, card, [other for other, _ in arrived.values()])
                except JobError as error:  # stay a moment, so that the others hear of it too
                    refusal, deadline = refusal or error, min(deadline, time.monotonic() + BRIEF)
                guest |= {"address": link.socket.getpeername()[0], "master": link.socket.getsockname()[0]}
                arrived[tuple(guest["seat"])] = guest, link
    if refusal:
        raise refusal
    members = [checked(card)] + [arrived[seat][0] for seat in sorted(arrived)]
    if len(members) < place.world_size:
        raise JobError(absent(place, members, timeout))
    card["port"] = listener.getsockname()[1]
    by_rank = {rank: arrived[seat][1] for rank, seat in enumerate(sorted(arrived), 1)}
    for rank, link in by_rank.items():
        link.send(rank=rank, members=members)
    return Meeting(place, 0, members, by_rank, listener)


def admit(guest: Message, ours: Message, others: list[Message]) -> None:
    checked(guest)
    if guest["world_size"] != ours["world_size"]:
        raise InputError(
            f"the ranks disagree on WORLD_SIZE: {guest['host']} has {guest['world_size']}, and "
            f"{ours['host']} has {ours['world_size']}. It counts the processes of all nodes together."
        )
    for other in others:
        if other["seat"] == guest["seat"]:
            raise InputError(
                f"processes on {other['host']} and on {guest['host']} both claim rank {guest['seat'][0]}. "
                "Give each its own RANK or NODE_RANK; under srun, unset both."
            )


def absent(place: Place, members: list[Message], timeout: float) -> str:
    came = Counter(member["host"] for member in members)
    missing = sorted(set(range(place.world_size)) - {member["seat"][0] for member in members})
    who = "some ranks" if place.launcher == "nodes" else "rank " + ", ".join(map(str, missing))
    # Slurm's name for a node is its hostname without the domain.
    short = Counter(place.expected_hosts) - Counter(name.split(".")[0] for name in came.elements())
    where = f" (on {', '.join(short)})" if short else ""
    return (
        f"{who}{where} never arrived: {len(members)} of {place.world_size} came within {timeout:g} s, from "
        f"{', '.join(came)}. Look above for their errors. Check that they were started and can reach "
        f"{place.masters[0]}:{place.port}, and that WORLD_SIZE is right. If they are slow, raise --timeout."
    )


def listen(place: Place, timeout: float) -> socket.socket:
    shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if len(place.masters) == 1:
        network.check_route(place.masters[0], place.port)
    address = "127.0.0.1" if place.masters == ["127.0.0.1"] else ""
    try:
        listener = socket.create_server((address, 0 if shared else place.port), backlog=4096)
    except OSError as error:
        problem = "is taken" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        raise JobError(
            f"port {place.port} on {socket.gethostname()} {problem}, so rank 0 cannot listen there. "
            "Set MASTER_PORT to another one."
        ) from None
    os.register_at_fork(after_in_child=listener.close)
    if shared:
        port_from_torchrun(place, timeout, listener.getsockname()[1])
    return listener


def port_from_torchrun(place: Place, timeout: float, announce: int | None = None) -> int:
    """torchrun keeps MASTER_PORT for a store of its own, so rank 0 leaves our port there."""
    from torch.distributed import DistError, TCPStore

    key = f"multinode/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    try:
        store = TCPStore(place.masters[0], place.port, timeout=timedelta(seconds=timeout))
        if announce:
            store.set(key, str(announce))
        return int(store.get(key))
    except DistError:
        raise JobError(f"rank 0 on {place.masters[0]} never arrived within {timeout:g} s") from None


def attend(place: Place, card: Message, timeout: float, links: list[Link]) -> Meeting:
    link = connect(place, card, timeout)
    answer = link.receive(timeout + 60) if "error" not in card else link.receive(2 * BRIEF)
    if answer is None:
        raise JobError(f"rank 0 on {place.masters[0]} went away while the ranks were arriving")
    if "end" in answer:
        if place.launcher in ("nodes", "environment") and place.speaks and not network.is_local(link.socket):
            say(answer["message"])  # this node has a terminal of its own
        sys.exit(answer["end"])
    return Meeting(place, answer["rank"], answer["members"], {0: link})


def connect(place: Place, card: Message, timeout: float) -> Link:
    shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    port = port_from_torchrun(place, timeout) if shared else place.port
    master, started = place.masters[0], time.monotonic()
    if len(place.masters) == 1:
        network.check_route(master, port)
    while True:
        problems = []
        for candidate in place.masters:
            try:
                link = Link(socket.create_connection((socket.gethostbyname(candidate), port), BRIEF))
            except OSError as error:
                problems.append(error)
                continue
            link.send(**card)
            if (link.receive(2 * BRIEF) or {}).get("welcome"):
                return link
            problems.append(OSError(errno.EADDRINUSE, "the port is taken by another program"))
        # Refused only means that rank 0 is not there yet. Other errors will not pass.
        late = isinstance(problems[0], ConnectionRefusedError | TimeoutError)
        if time.monotonic() - started > (timeout if late else min(timeout, BRIEF)):
            raise JobError(
                f"{card['host']} cannot reach rank 0 at {master}:{port}: "
                f"{problems[0].strerror or 'no answer'}. Either rank 0 never arrived, or MASTER_ADDR is not "
                f"its host{network.hint(master)}, or MASTER_PORT is blocked."
            )
        time.sleep(0.05)
