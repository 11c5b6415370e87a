"""Stop a job whose ranks run their layers in different orders.

A collective has no name: each rank's first is paired with the others' first. So if one rank gathers layer 0
while another gathers layer 1, both get a mixture of the two, and the job trains on wrong numbers or hangs.
Each rank therefore lists the layers that communicate, and the ranks compare their lists on the CPU.
"""

import contextlib
import itertools
import json
import threading
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from multinode.cluster.job import Job, parts_of
from multinode.errors import InputError
from multinode.strategies.layout import Layout
from multinode.tasks import batchnorm

STALLED = 2.0  # seconds without reaching a layer, after which a rank compares its list with a neighbour's


class LayerOrder:
    def __init__(self, job: Job) -> None:
        self.job, self.ending, self.fail = job, parts_of(job).ending, parts_of(job).watchdog.fail
        self.reached: list[str] = []  # the layers that this rank has run since the last comparison
        self.compared = 0  # how many comparisons there have been
        self.group: Any = None  # the process group of the data ranks, or None if nothing is checked

    def watch(self, net: nn.Module, layout: Layout, gradients: bool, norms: bool, may_branch: bool) -> None:
        """Call this once the model is sharded, on all ranks.

        `gradients` says that each gradient is sent as soon as it is ready, and `norms` that BatchNorm is
        synchronized. With `may_branch`, the ranks are likely to differ, so they compare before each layer.
        """
        synchronized = set(batchnorm.layers(net).values()) if norms else set()
        if layout.data == 1 or not (gradients or synchronized):
            return
        self.group = dist.new_subgroups_by_enumeration(layout.groups("data"), backend="gloo")[0]
        self.ranks = dist.get_process_group_ranks(self.group)
        self.way_out = ["--strategy=ddp"] * gradients + ["--sync_batchnorm=false"] * bool(synchronized)

        @torch.compiler.disable
        def reach(name: str, communicates: bool = True) -> None:
            if communicates:
                self.reached.append(name)
                if may_branch:
                    self.compare()

        for name, layer in net.named_modules():
            if gathers_weights(layer):
                layer.register_forward_pre_hook(lambda *_, name=name: reach(name), prepend=True)
            elif layer in synchronized:
                layer.register_forward_pre_hook(lambda layer, _, name=name: reach(name, layer.training))
        for name, weight in net.named_parameters() if gradients else []:
            if weight.requires_grad and not hasattr(weight, "ds_z3_leaf_module"):
                entry = f"the gradient of {name}"
                weight.register_post_accumulate_grad_hook(lambda _, entry=entry: self.reached.append(entry))

        self.ending.on_finish((finished := threading.Event()).set)
        threading.Thread(target=self.compare_when_stalled, args=[finished], daemon=True).start()

    def compare(self) -> None:
        """Raise an error if the ranks have run different layers. This never waits for the GPU.

        Call it on all ranks, before a checkpoint is saved or the result of a validation is used.
        """
        if self.group is None:
            return
        checksum = zlib.crc32("\n".join(self.reached).encode())
        extremes = torch.tensor([checksum, -checksum], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.sum():
            lists: list[Any] = [None] * len(self.ranks)
            dist.all_gather_object(lists, self.reached, self.group)
            other = next(place for place, reached in enumerate(lists) if reached != lists[0])
            pairs = itertools.zip_longest(lists[0], lists[other], fillvalue="no further layer")
            raise self.error(self.ranks[0], self.ranks[other], *next(p for p in pairs if p[0] != p[1]))
        self.reached, self.compared = [], self.compared + 1

    def compare_when_stalled(self, finished: threading.Event) -> None:
        """Ranks that hang in each other's collectives never get to compare(), so this thread does it."""
        store, rank, before = self.group.get_group_store(), self.job.rank, None
        neighbour = self.ranks[self.ranks.index(rank) - 1]
        while not finished.wait(STALLED):
            now = self.compared, list(self.reached)
            if now == before and now[1]:
                with contextlib.suppress(RuntimeError):  # if rank 0 has gone, the watchdog says so
                    store.set(f"order/{rank}", json.dumps(now))
                    if not store.check([f"order/{neighbour}"]):
                        continue
                    compared, theirs = json.loads(store.get(f"order/{neighbour}"))
                    for pair in zip(now[1], theirs if compared == now[0] else [], strict=False):
                        if pair[0] != pair[1]:
                            self.fail(self.error(rank, neighbour, *pair))
            before = now

    def error(self, rank: int, other: int, layer: str, other_layer: str) -> InputError:
        return InputError(
            f"the ranks take different branches at step {self.job.step}: rank {rank} reached {layer} where "
            f"rank {other} reached {other_layer}. That mixes up the numbers of the two, so the job stops. "
            f"Run the layers in one order on all ranks, or pass {' and '.join(self.way_out)}."
        )


def gathers_weights(layer: nn.Module) -> bool:
    """Whether running the layer gathers weights. ZeRO-3 gathers all those of a "leaf module" at once."""
    leaves = {getattr(weight, "ds_z3_leaf_module", None) for weight in layer.parameters()}
    own = [weight for weight in layer.parameters(recurse=False) if hasattr(weight, "ds_id")]
    return isinstance(layer, FSDPModule) or layer in leaves or (bool(own) and None in leaves)
