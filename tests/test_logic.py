"""Properties of the pure logic, and the GPU logic that needs no GPU."""

import dataclasses
import gc
import math
import pickle
import threading
import weakref
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from multinode import InputError
from multinode.checkpoint import save
from multinode.checkpoint.state import Chunk, boxes, chunks_of
from multinode.cluster import devices, diagnosis, launcher, network, slurm, timeline
from multinode.data import batches, sampler
from multinode.metrics.meter import peak_flops
from multinode.recipe.gpus import parse as parse_gpu
from multinode.strategies import ddp
from multinode.tools import allocation, doctor

pytestmark = pytest.mark.quick


@given(st.integers(1, 600), st.integers(0, 2**63 - 1), st.integers(0, 5))
def test_an_epoch_has_each_sample_once(size, seed, epoch):
    assert sorted(sampler.sample_at(epoch * size + place, size, seed) for place in range(size)) == list(
        range(size)
    )


def test_the_order_never_changes_and_is_shuffled():
    # Stored runs resume by it.
    assert [sampler.sample_at(place, 1000, 42) for place in (0, 1, 2, 1000)] == [146, 538, 777, 671]
    shuffled = torch.tensor([sampler.sample_at(place, 5000, 1) for place in range(5000)]).float()
    assert abs(torch.corrcoef(torch.stack([shuffled[1:], shuffled[:-1]]))[0, 1]) < 0.05


@given(st.integers(1, 10**4), st.integers(0, 300))
def test_validation_samples_are_distinct_and_spread(size, count):
    chosen = sampler.evenly_spread(size, count)
    assert len(set(chosen)) == len(chosen) == min(count or size, size)
    assert size - 1 - math.ceil(size / len(chosen)) <= chosen[-1] < size


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_boxes_cover_a_range_exactly(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    end = data.draw(st.integers(start, whole.numel()))
    covered = []
    for corner, size in boxes(tuple(shape), start, end):
        covered += whole[tuple(slice(a, a + n) for a, n in zip(corner, size, strict=True))].flatten().tolist()
    assert covered == list(range(start, end))


def share_out(held):
    """What each rank writes, and what it sent to the others."""
    sent = []
    for rank, chunks in enumerate(held):
        save.share_out(chunks, rank, lambda value: sent.append(value) or [value] * len(held))
    return [save.share_out(chunks, rank, lambda _: sent) for rank, chunks in enumerate(held)], sent


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 8))
def test_replicas_share_the_writing_evenly(sizes, ranks):
    weights = [chunks_of(f"model.{number}", torch.empty(size))[0] for number, size in enumerate(sizes)]
    shards = [[Chunk("optimizer.0.mean", (ranks,), (rank,), torch.empty(1))] for rank in range(ranks)]
    written, _ = share_out([weights + shard for shard in shards])
    assert all(chunks[-1] is shard[0] for chunks, shard in zip(written, shards, strict=True))
    assert sorted(chunk.key for chunks in written for chunk in chunks[:-1]) == sorted(w.key for w in weights)
    loads = [sum(len(chunk.tensor) for chunk in chunks) for chunks in written]
    assert max(loads) - min(loads) <= max(sizes)


def test_what_ranks_exchange_before_a_save_does_not_grow_with_the_model():
    weights = [chunks_of(f"model.{number}", torch.empty(2))[0] for number in range(1200)]
    assert len(pickle.dumps(share_out([weights] * 2)[1][0])) < 200


def test_a_heartbeat_keeps_no_tensor_alive():
    def forward():
        logits = torch.zeros(1)
        heartbeat = threading.Thread(target=diagnosis.observe, args=(diagnosis.Status(), True))
        heartbeat.start()
        heartbeat.join()
        return weakref.ref(logits)

    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "pattern, chosen",
    [
        ("eno", "eno1 eno10"),
        ("=eno1", "eno1"),
        ("ib,lo", "lo ib0"),
        ("^lo,eno", "ib0"),
        ("^=eno1", "lo eno10 ib0"),
    ],
)
def test_nccl_interface_patterns(pattern, chosen):
    assert network.matching(pattern, ["lo", "eno1", "eno10", "ib0"]) == chosen.split()


@pytest.mark.parametrize("counts, hosts", [("2(x2),1", "aabbc"), ("3,1(x2)", "aaabc")])
def test_slurm_task_counts(counts, hosts):
    assert slurm.task_hosts({"SLURM_STEP_TASKS_PER_NODE": counts, "SLURM_STEP_NODELIST": "a,b,c"}) == list(
        hosts
    )


def test_a_batch_shell_is_not_a_rank():
    assert (
        launcher.detect({"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_JOB_ID": "1"}).launcher == "python"
    )


@given(st.integers(0, 2**32))
def test_the_port_is_below_the_ephemeral_range(job):
    assert 1024 < launcher.port({}, job) < 32768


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


@pytest.mark.parametrize(
    "gpu, peak",
    [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA A100-SXM4-40GB", 312e12), ("RTX A1000", None)]
    + [("AMD Instinct MI250X", 191.5e12), ("AMD Instinct MI250", 181e12), ("AMD Instinct MI300X", 1307.4e12)],
)
def test_mfu_needs_a_known_gpu(gpu, peak):
    assert peak_flops(gpu) == peak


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


@given(st.integers(1, 8), st.integers(1, 8))
def test_the_tasks_of_a_node_start_one_rank_per_gpu(tasks, gpus):
    env = {"SLURMD_NODENAME": "a", "SLURM_GPUS_ON_NODE": str(gpus)}
    place = launcher.Place(
        "srun", world_size=tasks + 1, expected_hosts=["a"] * tasks + ["b"], rank_per_gpu=True
    )
    ranks = launcher.ranks_on_node(place, None, env | {"SLURM_GPUS": "a100:16"}) or tasks
    shares = [launcher.share_of_task(ranks, place, env | {"SLURM_LOCALID": str(n)}) for n in range(tasks)]
    assert sum(shares) == gpus and shares[0] == max(shares) <= min(shares) + 1


def test_the_doctor_compares_cuda_versions():
    assert doctor.cuda_problems("12.6", "12.4", "12.2") == doctor.cuda_problems(None, "13.0", None) == []
    driver, nvcc = doctor.cuda_problems("13.0", "12.4", "12.8")
    assert "driver has 12.8" in driver and "nvcc is 12.4" in nvcc
    assert allocation.transport("gcn1:7:7 [0] NCCL INFO Using network Socket\n") == "NCCL over Socket"


@pytest.mark.parametrize(
    "trained, frozen, bucket", [(1, 0, 1), (40, 30_000, 5), (199, 0, 24), (200, 0, None)]
)
def test_few_trained_weights_still_fill_several_buckets(trained, frozen, bucket):
    """The sizes are in MB, and None leaves it to DDP."""
    model = torch.nn.ParameterList(torch.empty(size * 2**18, device="meta") for size in (trained, frozen))
    model[1].requires_grad = False
    assert ddp.options(model)["bucket_cap_mb"] == bucket


def test_a_slow_first_step_never_counts_as_the_length_of_a_step(monkeypatch, tmp_path):
    """The job would otherwise requeue itself long before its time limit."""
    job = SimpleNamespace(listeners=[], watchdog=SimpleNamespace(), services=ExitStack(), step=0, last=30)
    line, now, lengths = timeline.Timeline(job, tmp_path), 0, []
    line.over.set()
    monkeypatch.setattr(timeline, "time", SimpleNamespace(time=lambda: now))
    for job.step in range(1, 31):
        line("training", job.step)
        lengths.append(line.longest_step)
        now += 700 if job.step == 1 else 2
    assert lengths == [0, 0] + [2] * 28


@pytest.mark.parametrize("text", ["80", "80GB", "a100-80", "A100 80 GiB", "RTX-4090-80GB", "80000MB"])
def test_a_gpus_memory_as_people_write_it(text):
    assert parse_gpu(text) == (80e9, True)


@pytest.mark.parametrize("text", ["RTX-4090", "RTX 3090", "4090", "Radeon 780"])
def test_a_gpus_model_number_is_not_its_memory(text):
    with pytest.raises(InputError, match="expected its memory"):
        parse_gpu(text)


@pytest.mark.parametrize("options", [{}, {"slots": True}, {"frozen": True}, {"slots": True, "frozen": True}])
def test_a_batch_may_be_any_kind_of_dataclass(options):
    batch = dataclasses.make_dataclass("Pair", ["x", "name"], **options)(torch.ones(2), "a")
    moved = batches.to_device(batch, torch.device("meta"))
    assert moved.x.is_meta and moved.name == "a" and not batch.x.is_meta
