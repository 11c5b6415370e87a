"""On a node with no internet, let a task's from_pretrained() use the cache without minutes of retries."""

import logging
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

RETRIES = "huggingface_hub.utils._http"  # the logger that warns of a request which the Hub will try again


def is_reachable(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)  # even an error from the server is an answer
    return True


@contextmanager
def offline_if_unreachable() -> Iterator[None]:
    """If a request to the Hub fails in this block, and ours does too, its client is offline until the end.

    A task that never calls the Hub is not affected, and neither is a stream that meets an outage later on.
    """
    switched: list[Any] = []

    def on_warning(record: logging.LogRecord) -> bool:
        constants: Any = sys.modules["huggingface_hub.constants"]
        is_new = record.levelno == logging.WARNING and not constants.HF_HUB_OFFLINE
        if is_new and not is_reachable(constants.ENDPOINT):
            constants.HF_HUB_OFFLINE = True
            switched.append(constants)
        return not switched

    logging.getLogger(RETRIES).addFilter(on_warning)
    try:
        yield
    finally:
        logging.getLogger(RETRIES).removeFilter(on_warning)
        for constants in switched:
            constants.HF_HUB_OFFLINE = False
