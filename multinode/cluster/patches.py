"""Patches that rely on torch's private API. test_patches.py and test_watchdog.py cover them."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d
from torch.utils.data._utils import signal_handling

from multinode.cluster import signals


def let_loader_workers_ignore_signals() -> None:
    """Replace the handlers that torch installs in each loader worker, which let Slurm's TERM kill it."""
    signal_handling._set_worker_signal_handlers = signals.ignore_signals


def set_default_timeout(timeout: timedelta) -> None:
    """Set the default timeout of every process group, including those that FSDP and DeepSpeed create."""
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout


def flight_recorder(path: Path) -> Callable[[], None]:
    """Return a function that dumps this rank's last collectives. torch dumps only on its own timeout."""
    name = "_dump_nccl_trace" if "nccl" in dist.get_backend() else "_dump_fr_trace"

    def dump() -> None:
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(getattr(torch._C._distributed_c10d, name)())

    return dump
