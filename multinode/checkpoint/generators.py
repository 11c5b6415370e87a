"""The state of this process's global random generators, in a form that loads with weights_only=True."""

import random
from typing import Any

import numpy as np
import torch


def capture(device: torch.device) -> dict[str, Any]:
    name, keys, *position = np.random.get_state()
    state = {"random": random.getstate(), "numpy": (name, np.asarray(keys).tolist(), *position)}
    state["torch"] = torch.get_rng_state()  # type: ignore[assignment]
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def restore(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["random"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].cpu(), device)
