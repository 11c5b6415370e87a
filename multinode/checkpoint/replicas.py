"""Keep replicas equal: ranks that hold the same weights must have the same values."""

import zlib
from collections import Counter

import torch
import torch.distributed as dist
from torch import Tensor, nn

from multinode.checkpoint.state import Chunk, Weights, layout
from multinode.cluster.job import Job
from multinode.errors import JobError

# As a share of a tensor's norm. Two kinds of CPU may round the same random draws differently.
TOLERANCE = 1e-5


def compare(job: Job, weights: list[Chunk]) -> None:
    """End the job, and name the ranks, if replicas differ. No strategy would notice by itself."""
    if job.world_size == 1:
        return
    blank = torch.zeros(3, dtype=torch.float64, device=job.device)  # a rank may hold no chunk at all
    sums = torch.stack([*(checksum(chunk.tensor).to(job.device) for chunk in weights), blank]).cpu()
    layouts, hashes = zip(*job.gather((layout(weights), zlib.crc32(sums.numpy().tobytes()))), strict=True)
    counts = Counter(zip(layouts, hashes, strict=True))
    if len(counts) == len(set(layouts)):
        return
    everyones = job.gather(sums)  # only now, since this grows with the model and with the job
    replicas = [rank for rank in range(job.world_size) if layouts[rank] == layouts[job.rank]]
    usual = max(replicas, key=lambda rank: counts[layouts[rank], hashes[rank]])
    apart = ((sums - everyones[usual]).abs() > TOLERANCE * everyones[usual][:, :1]).any(1)
    apart |= (sums.isnan() != everyones[usual].isnan()).any(1)
    verdicts = job.gather((usual, weights[int(apart.int().argmax())].key) if apart.any() else None)
    if odd := [rank for rank, verdict in enumerate(verdicts) if verdict]:
        usual, key = next(filter(None, verdicts))
        raise JobError(
            f"{job.ranks.name(odd)} would start from other weights than "
            f"{job.ranks.name([usual])}, first in {key}. The ranks would train different models. "
            "Draw initial weights from the global generators of torch, numpy or random, which are seeded."
        )


def checksum(values: Tensor) -> Tensor:
    """The norm and two sums. The second sum also notices values that have changed places."""
    pieces = (piece.double() for piece in values.reshape(-1).split(3 * 2**22))  # a whole copy might not fit
    sums = torch.stack([torch.stack([piece.norm(), piece.sum(), piece[::3].sum()]) for piece in pieces])
    return torch.cat([sums[:, :1].norm(dim=0), sums[:, 1:].sum(0)])


def copy_buffers_from_rank_0(job: Job, model: nn.Module) -> None:
    """BatchNorm's statistics may differ between ranks. Validation must use rank 0's, which are saved."""
    if job.world_size > 1:
        broadcast(job, list(Weights(model).buffers.values()))


def broadcast(job: Job, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        values = tensor.detach().cpu().contiguous()
        as_bytes = values.view(-1).view(torch.uint8)  # gloo lacks some dtypes
        dist.broadcast(as_bytes, src=0, group=job.group.open())
        tensor.detach().copy_(values)
