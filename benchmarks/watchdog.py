"""What the watchdog costs rank 0, its busiest: python -m benchmarks.watchdog --devices=32

The ranks mark phases as in steps of 25 ms, and train nothing.
"""

import socket
import struct
import time

from multinode import recipe
from multinode.cluster.watch.watchdog import Watchdog

SECONDS = 10


def main(watchdog: Watchdog) -> None:
    clock = time.pthread_getcpuclockid(watchdog.thread.ident or 0)
    before = time.clock_gettime(clock), traffic(watchdog), time.perf_counter()
    while time.perf_counter() - before[2] < SECONDS:
        watchdog.mark("forward")
        time.sleep(0.005)
    busy, sent = (time.clock_gettime(clock) - before[0]) / SECONDS, (traffic(watchdog) - before[1]) / SECONDS
    if watchdog.rank == 0:
        print(f"{len(watchdog.ranks.hosts)} ranks: {busy:.2%} of a core, and {sent:,.0f} bytes per second")
    watchdog.wait_for_all()


def traffic(watchdog: Watchdog) -> int:
    """Bytes acknowledged and received on all its links, from Linux's tcp_info."""
    infos = (
        link.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136) for link in watchdog.links.values()
    )
    return sum(sum(struct.unpack_from("QQ", info, 120)) for info in infos)


if __name__ == "__main__":
    main(recipe.start().arrival.watchdog)
