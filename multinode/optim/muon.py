"""Muon: a matrix moves along its momentum, orthogonalized. It also runs AdamW for the other parameters.

torch.optim.Muon always orthogonalizes in bf16, which in an fp32 run would make the curve depend on the number
of ranks. It also repeats that work on every rank, whereas here each matrix goes to just one rank.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

AT_ONCE = 2**24  # elements that a rank orthogonalizes in one batch, unless a single matrix has more


class Muon(torch.optim.Optimizer):
    """Groups with "muon": True get Muon, with the first beta as its momentum, and the others AdamW.

    `dtype` is that of the orthogonalization. `replicated` says that all ranks hold the same whole weights and
    gradients, and can share the work. Under FSDP, each weight's device mesh gives that information.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        replicated: bool = False,
    ) -> None:
        # FairScale and Horovod build the optimizer again from its groups, so those carry every setting.
        settings = {"lr": lr, "betas": betas, "eps": eps, "dtype": dtype, "replicated": replicated}
        # "fused" tells a checkpoint that AdamW's count of steps belongs on the GPU.
        super().__init__(groups, settings | {"weight_decay": 0.0, "muon": False, "fused": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None  # Lightning runs the step's last backward pass here
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            (self.muon_step if group["muon"] else self.adamw_step)(weights, group)
        return loss

    def muon_step(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        if not weights:
            return
        shards, replicas = process_groups(weights[0], group["replicated"])
        for batch in of_one_shape(weights, size(shards) * size(replicas)):
            rows, columns = batch[0].size(0), math.prod(batch[0].shape[1:])  # kernels become matrices
            updates = torch.stack([self.nesterov(weight, group).flatten(1) for weight in batch])
            orthogonalize_once(updates, rows, shards, replicas)
            # This scale makes an update as large as a typical one of AdamW, so one learning rate suits both.
            rate = group["lr"] * 0.2 * math.sqrt(max(rows, columns))
            for weight, update in zip(map(local, batch), updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.view(weight.shape), alpha=rate)

    def nesterov(self, weight: Any, group: dict[str, Any]) -> Tensor:
        """Add the gradient to the momentum, and return this rank's rows of the direction to move in."""
        state, beta = self.state[weight], group["betas"][0]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        gradient, momentum = local(weight.grad), local(state["momentum_buffer"])
        momentum.lerp_(gradient, 1 - beta)
        return gradient.lerp(momentum, beta).to(group["dtype"])

    def adamw_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["step"] = torch.zeros((), device=weight.device)
                self.state[weight]["exp_avg"] = torch.zeros_like(weight)
                self.state[weight]["exp_avg_sq"] = torch.zeros_like(weight)
        adamw(
            weights,
            grads=[weight.grad for weight in weights],
            exp_avgs=[self.state[weight]["exp_avg"] for weight in weights],
            exp_avg_sqs=[self.state[weight]["exp_avg_sq"] for weight in weights],
            max_exp_avg_sqs=[],
            state_steps=[self.state[weight]["step"] for weight in weights],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            amsgrad=False,
            maximize=False,
            **{name: group[name] for name in ("lr", "weight_decay", "eps", "fused")},
        )


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by Keller Jordan's five Newton-Schulz iterations."""
    if matrices.size(1) > matrices.size(2):  # the products are smaller this way round
        return orthogonalize(matrices.mT).mT
    x = F.normalize(matrices, dim=(1, 2), eps=1e-7)  # type: ignore[arg-type]
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def orthogonalize_once(
    updates: Tensor, rows: int, shards: ProcessGroup | None, replicas: ProcessGroup | None
) -> None:
    """Orthogonalize in place. Each replica does some of the matrices, and broadcasts its results."""
    parts = updates.tensor_split(size(replicas))
    ours = parts[replicas.rank() if replicas else 0]
    if len(ours):
        ours.copy_(orthogonalize_shards(ours, rows, shards) if shards else orthogonalize(ours))
    if replicas:
        for owner, part in enumerate(parts[: len(updates)]):  # the parts after these are empty
            dist.broadcast(part, group=replicas, group_src=owner)


def orthogonalize_shards(updates: Tensor, rows: int, shards: ProcessGroup) -> Tensor:
    """Exchange shards so that each rank has some whole matrices, orthogonalize them, and exchange back."""
    ranks, (_, own_rows, columns) = shards.size(), updates.shape
    counts = [len(part) for part in updates.tensor_split(ranks)]  # of the matrices that each rank gets
    count, height = counts[shards.rank()], math.ceil(rows / ranks)
    # If the rows do not divide, the last ranks have fewer. Rows of zeros change nothing, and stay zeros.
    padded = F.pad(updates, (0, 0, 0, height - own_rows))
    pieces = updates.new_empty(ranks * count, height, columns)
    dist.all_to_all_single(pieces, padded, [count] * ranks, counts, shards)
    if count:
        by_matrix = pieces.view(ranks, count, height, columns).transpose(0, 1)
        by_matrix.copy_(orthogonalize(by_matrix.flatten(1, 2)).unflatten(1, (ranks, height)))
    dist.all_to_all_single(padded, pieces, counts, [count] * ranks, shards)
    return padded[:, :own_rows]


def of_one_shape(weights: list[Tensor], ranks: int) -> Iterator[list[Tensor]]:
    """Batches of weights of one shape. All ranks get the same, since a DTensor's shape is the global one."""
    for shape in dict.fromkeys(weight.shape for weight in weights):
        alike = [weight for weight in weights if weight.shape == shape]
        count = ranks * max(1, AT_ONCE // shape.numel())
        yield from (alike[first : first + count] for first in range(0, len(alike), count))


def process_groups(weight: Tensor, replicated: bool) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    """The ranks that hold the other rows of this weight, and those that hold the same rows."""
    if not isinstance(weight, DTensor):
        return None, dist.group.WORLD if replicated else None
    mesh = weight.device_mesh
    return mesh.get_group("shard"), mesh.get_group("replicate") if mesh.ndim > 1 else None


def size(group: ProcessGroup | None) -> int:
    return group.size() if group else 1


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
