"""The logic about GPUs that needs no GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

from multinode import InputError
from multinode.cluster.start import affinity, devices
from multinode.recipe.flags.gpus import parse as parse_gpu
from multinode.tools import allocation, doctor

pytestmark = pytest.mark.quick


def gpus(*uuids, visible):
    return [devices.DeviceInfo("gcn1", "A100", 1, uuid, visible) for uuid in uuids]


def test_gpus_shared_bound_and_idle():
    with pytest.raises(InputError, match="ranks 0 and 2 on gcn1 would share one GPU"):
        devices.check(gpus("a", "b", "a", visible=2))
    assert "bound each rank" in devices.check(gpus("a", "b", visible=1))[0]
    assert "2 GPUs on gcn1 are idle" in devices.check(gpus("a", "b", visible=4))[0]
    assert devices.check(gpus("a", "b", visible=2)) == []


def test_workers_follow_the_cpus_that_slurm_gave():
    def workers(cpus, **env):
        return devices.split_cpus(None, True, 4, {"SLURM_CPUS_PER_TASK": str(cpus)} | env)[0]

    assert (workers(1), workers(4), workers(16), workers(16, LOCAL_RANK="0")) == (0, 3, 8, 3)


def test_bf16_follows_the_architecture():
    assert [devices.has_bf16(major, None) for major in (7, 8, 9)] == [False, True, True]
    assert devices.has_bf16(9, "gfx90a:sramecc+:xnack-") and not devices.has_bf16(9, "gfx906")


def test_the_doctor_knows_amd(monkeypatch, capsys):
    monkeypatch.setattr(doctor.os.path, "exists", lambda path: path == "/dev/kfd")
    monkeypatch.setattr(doctor, "first_match", lambda *_: None)
    assert "built without ROCm" in doctor.installation("auto", imports=False)[0]
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    assert doctor.installation("auto", imports=False) == []
    assert "torch: 7.2.0; driver: loaded" in capsys.readouterr().out


def test_the_doctor_compares_cuda_versions():
    assert doctor.cuda_problems("12.6", "12.4", "12.2") == doctor.cuda_problems(None, "13.0", None) == []
    driver, nvcc = doctor.cuda_problems("13.0", "12.4", "12.8")
    assert "driver has 12.8" in driver and "nvcc is 12.4" in nvcc
    assert allocation.transport("gcn1:7:7 [0] NCCL INFO Using network Socket\n") == "NCCL over Socket"


@pytest.mark.parametrize("text", ["80", "80GB", "a100-80", "A100 80 GiB", "RTX-4090-80GB", "80000MB"])
def test_a_gpus_memory_as_people_write_it(text):
    assert parse_gpu(text) == (80e9, True)


@pytest.mark.parametrize("text", ["RTX-4090", "RTX 3090", "4090", "Radeon 780"])
def test_a_gpus_model_number_is_not_its_memory(text):
    with pytest.raises(InputError, match="expected its memory"):
        parse_gpu(text)


@pytest.mark.parametrize(
    "near, allowed, wanted, bound",
    [
        ([range(36)] * 2 + [range(36, 72)] * 2, range(72), 18, range(36, 72)),  # two sockets
        ([range(36)] * 2 + [range(36, 72)] * 2, range(28, 46), 18, None),  # Slurm has bound the task
        ([range(36)] * 4, range(72), 18, None),  # half of the cores would be idle
        ([range(36)] * 4, range(72), 4, range(36)),  # and here nobody has asked for them
        ([None] * 4, range(72), 1, None),
        ([range(36)], range(72), 1, None),  # the launcher shows each rank one GPU
    ],
)
def test_a_rank_is_bound_near_its_gpu_if_it_loses_no_core(
    monkeypatch, tmp_path, near, allowed, wanted, bound
):
    cards = [SimpleNamespace(pci_domain_id=0, pci_bus_id=0xCA + n, pci_device_id=0) for n in range(len(near))]
    for card, cores in zip(cards, near, strict=True):
        if cores:
            (folder := tmp_path / f"0000:{card.pci_bus_id:x}:00.0").mkdir()
            mask = f"{sum(1 << core for core in cores):018x}"
            (folder / "local_cpus").write_text(f"{mask[:2]},{mask[2:10]},{mask[10:]}\n")
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: calls.append(cores))
    affinity.bind(len(cards) - 1, 4, wanted, tmp_path)
    assert calls == ([set(bound)] if bound else [])
