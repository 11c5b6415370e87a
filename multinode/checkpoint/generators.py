"""The state of this process's global random generators, in a form that loads with weights_only=True."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def capture(device: torch.device) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    name, keys, *position = np.random.get_state()
    state: dict[str, Any] = {
        "random": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": (name, torch.from_numpy(np.asarray(keys, np.int64)), *position),
        "torch": torch.get_rng_state(),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def restore(state: dict[str, Any], device: torch.device) -> None:
    version, words, gauss = state["random"]
    random.setstate((version, tuple(words.tolist()), gauss))
    name, keys, *position = state["numpy"]
    np.random.set_state((name, keys.tolist(), *position))
    torch.set_rng_state(state["torch"].cpu())
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].cpu(), device)


@contextlib.contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Restore the generators of the CPU and `device` on exit, so that the block changes no later draw."""
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)
