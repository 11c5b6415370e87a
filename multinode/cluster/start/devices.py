"""Which GPU, and how many CPUs, belong to this rank."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import psutil
import torch

from multinode.cluster import slurm
from multinode.errors import InputError


class DeviceInfo(NamedTuple):
    """What a rank reports about its device."""

    host: str
    name: str  # "cpu", or the GPU's model
    memory: int
    uuid: str = ""
    visible: int = 0  # GPUs that the rank can see
    bf16: bool = False


class Hardware(NamedTuple):
    """What this rank trains with."""

    device: torch.device
    info: DeviceInfo
    backend: str
    workers: int  # the number of DataLoader workers
    interface: str  # the network interface


def pick(accelerator: str, host: str, local_rank: int, ranks_here: int) -> tuple[torch.device, DeviceInfo]:
    visible = torch.cuda.device_count() if accelerator != "cpu" and torch.cuda.is_available() else 0
    if visible:
        device = torch.device("cuda", local_rank % visible)  # a launcher that binds GPUs shows us just one
        torch.cuda.set_device(device)
        gpu = torch.cuda.get_device_properties(device)
        bf16 = has_bf16(gpu.major, gpu.gcnArchName if torch.version.hip else None)
        return device, DeviceInfo(host, gpu.name, gpu.total_memory, str(gpu.uuid), visible, bf16)
    if accelerator == "cuda" or (accelerator == "auto" and slurm.gpus_allocated(os.environ)):
        reason = f"torch {torch.__version__} is a build without CUDA or ROCm"
        if torch.version.cuda or torch.version.hip:
            built = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
            reason = f"no GPU is visible, or the driver is too old for torch's {built}"
        raise InputError(
            f"GPUs were asked for, but {host} cannot use one: {reason}. `multinode doctor` tells more. "
            "To train on CPUs, pass --accelerator=cpu, or accelerator='cpu' to join()."
        )
    return torch.device("cpu"), DeviceInfo(host, "cpu", psutil.virtual_memory().total // ranks_here)


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def has_bf16(major: int, amd_architecture: str | None) -> bool:
    """Whether the GPU has native bf16. torch's is_bf16_supported() also counts emulation and any AMD GPU."""
    if amd_architecture:
        return not amd_architecture.startswith(("gfx8", "gfx900", "gfx906", "gfx10"))
    return major >= 8


def check(infos: list[DeviceInfo]) -> list[str]:
    """Refuse ranks that share a GPU or lack one. Returns the warnings."""
    if not any(info.uuid for info in infos):
        return []
    owners: dict[tuple[str, str], int] = {}
    for rank, info in enumerate(infos):
        if not info.uuid:
            raise InputError(f"rank {rank} on {info.host} has no GPU, and other ranks have one")
        if (owner := owners.setdefault((info.host, info.uuid), rank)) != rank:
            raise InputError(
                f"ranks {owner} and {rank} on {info.host} would share one GPU. Start one process per GPU: "
                "--ntasks-per-node (or --devices) must not exceed --gpus-per-node."
            )
    warnings = []
    for host in dict.fromkeys(info.host for info in infos):
        here = [info for info in infos if info.host == host]
        if here[0].visible < len(here):
            warnings.append(
                f"Warning: the launcher bound each rank on {host} to its own GPU, which can keep NCCL from "
                "using NVLink or make it fail. Use --gpus-per-node, without --gpus-per-task or --gpu-bind."
            )
        elif here[0].visible > len(here):
            warnings.append(f"Warning: {here[0].visible - len(here)} GPUs on {host} are idle.")
    return warnings


def split_cpus(workers: int | None, on_gpu: bool, ranks_here: int, env: Mapping[str, str]) -> tuple[int, int]:
    """This rank's loader workers and compute threads."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    bound = allowed < machine and "SLURM_CPUS_PER_TASK" in env and "LOCAL_RANK" not in env
    real = max(1, allowed if bound else allowed // ranks_here)
    # One Slurm task may hold several ranks, as under `srun torchrun`.
    in_task = int(env.get("LOCAL_WORLD_SIZE", ranks_here)) if "LOCAL_RANK" in env else 1
    given = int(env.get("SLURM_CPUS_PER_TASK", 0)) // in_task or real
    if workers is None:  # without a GPU, the cores are needed for the model
        workers = min(8, given - 1) if on_gpu else min(2, given // 4)
    return workers, max(1, min(real, given - workers))
