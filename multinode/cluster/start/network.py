"""Choose the network interface, and prove that it reaches the other nodes."""

import os
import socket
from collections.abc import Mapping
from ipaddress import ip_address

import psutil

from multinode.cluster.link import Message
from multinode.errors import InputError, JobError

VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")


def interfaces() -> dict[str, list[str]]:
    """The IPv4 addresses of each interface that is up."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = {
        name: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses and name in up}


def matching(pattern: str, names: list[str]) -> list[str]:
    """NCCL's syntax: a list of prefixes. A leading = makes them whole names, and a leading ^ excludes."""
    exclude, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    exact, wanted = pattern.startswith("="), [word for word in pattern.removeprefix("=").split(",") if word]
    return [
        name for name in names if any(name == w if exact else name.startswith(w) for w in wanted) != exclude
    ]


def requested(env: Mapping[str, str], present: dict[str, list[str]]) -> dict[str, list[list[str]]]:
    """For each variable that is set, the name and address of every interface that it selects here."""
    found = {}
    for variable in filter(env.get, VARIABLES):
        gloo = variable.startswith("GLOO")  # gloo takes only whole names, and needs every one to exist
        names = matching(f"={env[variable]}" if gloo else env[variable], list(present))
        if gloo and len(names) < len(env[variable].split(",")):
            names = []
        found[variable] = [[name, present[name][0]] for name in names]
    return found


def choose(members: list[Message], rank: int) -> dict[str, str]:
    """The variables that name rank 0's address, and an interface that reaches the other ranks."""
    me, first = members[rank], members[0]
    remote = [member for member in members if member["host"] != first["host"]]
    # The rendezvous has found a route that works. A node's own hostname is no guide: it may resolve to
    # loopback or to Docker's bridge. So rank 0's node takes the address that the others reached.
    address = "127.0.0.1"
    if remote:
        address = me["address"] if me in remote else remote[0]["master"]
    present = interfaces()
    working = next((name for name in present if address in present[name]), None)
    if working is None:
        raise JobError(f"the other nodes see {me['host']} as {address}, which it does not have (NAT?)")
    chosen, variables = working, {name: os.environ.get(name, "") for name in VARIABLES}
    for variable, selected in me["interfaces"].items():
        setting = f"{variable}={os.environ[variable]}"
        advice = f"Use {variable}={working}, which reaches the other ranks, or unset it."
        if not selected:
            raise InputError(
                f"{setting} matches no interface on {me['host']} (rank {rank}), which has "
                f"{', '.join(present)}. {advice}"
            )
        usable = [name for name, own in selected if not remote or reaches(own, variable, members, rank)]
        if not usable:
            raise InputError(
                f"{setting} selects {selected[0][0]} ({selected[0][1]}) on {me['host']} (rank {rank}), "
                f"which cannot reach the other nodes. {advice}"
            )
        chosen = usable[0]
        if len(usable) < len(selected):  # NCCL would take the first match, even Docker's bridge
            variables[variable] = ("=" if variable.startswith("NCCL") else "") + ",".join(usable)
    for variable, value in zip(VARIABLES, (f"={chosen}", chosen), strict=True):
        variables[variable] = variables[variable] or value
    return variables | {"MASTER_ADDR": me["master"] if me in remote else address}


def reaches(address: str, variable: str, members: list[Message], rank: int) -> bool:
    """Whether this rank can reach other nodes from `address`, which `variable` has selected."""
    me, first = members[rank], members[0]

    def selected(member: Message) -> set[str]:
        return {own for _, own in member["interfaces"].get(variable, [])}

    elsewhere = {own for member in members if member["host"] != me["host"] for own in selected(member)}
    # Docker's bridge has the same address on every node.
    if ip_address(address).is_loopback or address in elsewhere:
        return False
    if me["host"] == first["host"]:
        return True  # the other nodes test the connection from their side
    for target in selected(first) - selected(me) or {me["master"]}:
        try:
            socket.create_connection((target, first["port"]), 3, source_address=(address, 0)).close()
        except OSError:
            continue
        return True
    return False


def check_route(master: str, port: int) -> None:
    here = socket.gethostname()
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((master, port))  # only looks up the name and the route: nothing is sent
    except (socket.gaierror, UnicodeError):
        raise JobError(f"MASTER_ADDR={master} does not resolve on {here}. Set it to rank 0's host.") from None
    except OSError as error:
        raise JobError(
            f"MASTER_ADDR={master} cannot be reached from {here}: {error.strerror}. Set it to rank 0's host."
        ) from None


def hint(master: str) -> str:
    try:
        return f" (here it resolves to {socket.gethostbyname(master)})"
    except OSError:
        return " (here it does not resolve)"


def is_local(connection: socket.socket) -> bool:
    peer = connection.getpeername()[0]
    return bool(peer == connection.getsockname()[0] or ip_address(peer).is_loopback)


def triton_cache(env: Mapping[str, str]) -> dict[str, str]:
    """A subfolder for this node, since nodes that compile into one shared folder crash."""
    cache, host = env.get("TRITON_CACHE_DIR"), socket.gethostname()
    return {"TRITON_CACHE_DIR": os.path.join(cache, host)} if cache and not cache.endswith(f"/{host}") else {}
