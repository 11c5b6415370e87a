"""On a node with no internet, let a task's from_pretrained() use the cache without minutes of waiting."""

import os
import socket
import ssl
import sys
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

PATIENCE = 8  # seconds for the Hub to answer


def is_reachable(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=PATIENCE).close()
    except OSError as error:  # even an error from the server, or a certificate that we lack, is an answer
        reason = getattr(error, "reason", None)
        return isinstance(error, urllib.error.HTTPError) or isinstance(reason, ssl.SSLCertVerificationError)
    return True


@contextmanager
def offline_if_unreachable() -> Iterator[None]:
    """If this block connects to the Hub and that is out of reach, its client is offline until the block ends.

    The client has no hook for this, and behind a firewall each of its requests waits for two minutes. So we
    step in as the Hub's address is looked up. A task that never calls the Hub causes no request, and a stream
    that meets an outage later on still gets the client's own retries.
    """
    look_up, owner = socket.getaddrinfo, os.getpid()
    checked, switched = False, None

    def check_first(host: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal checked, switched
        hub: Any = sys.modules.get("huggingface_hub.constants")
        is_hub = hub and host == urllib.parse.urlsplit(hub.ENDPOINT).hostname
        if is_hub and not checked and not hub.HF_HUB_OFFLINE and os.getpid() == owner:
            checked = True
            if not is_reachable(hub.ENDPOINT):
                hub.HF_HUB_OFFLINE, switched = True, hub
                raise socket.gaierror(socket.EAI_FAIL, f"{hub.ENDPOINT} is out of reach")
        return look_up(host, *arguments, **options)

    socket.getaddrinfo = check_first
    try:
        yield
    finally:
        checked = True  # for a library that has kept our function
        if socket.getaddrinfo is check_first:
            socket.getaddrinfo = look_up
        if switched:
            switched.HF_HUB_OFFLINE = False
