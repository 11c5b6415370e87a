"""Keep a rank and its loader workers on the cores near its GPU, so that no batch crosses between sockets."""

import os
from pathlib import Path
from typing import Any

import torch

PCI_DEVICES = Path("/sys/bus/pci/devices")


def bind(gpu: int, ranks_here: int, wanted: int, pci_devices: Path = PCI_DEVICES) -> None:
    """Bind this rank to the cores near its GPU, if every rank that shares them still gets `wanted` cores.

    So nothing changes for a task that Slurm has already bound, or on a node whose GPUs are all attached to
    one socket.
    """
    used = range(min(ranks_here, torch.cuda.device_count()))
    if len(used) < ranks_here:  # this rank cannot see the others' GPUs, so the launcher has placed it
        return
    near = [cores_near(index, pci_devices) & os.sched_getaffinity(0) for index in used]
    neighbours = sum(1 for cores in near if cores & near[gpu])
    if near[gpu] and len(near[gpu]) >= neighbours * wanted:
        os.sched_setaffinity(0, near[gpu])


def cores_near(gpu: int, pci_devices: Path) -> set[int]:
    card: Any = torch.cuda.get_device_properties(gpu)  # torch's type stubs lack the PCI address
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    try:
        mask = int((pci_devices / address / "local_cpus").read_text().replace(",", ""), 16)
    except OSError:  # a container may not show its PCI devices
        return set()
    return {core for core in range(mask.bit_length()) if mask >> core & 1}
