"""Numbered samples from a stream. Each rank writes down those that it trains on."""

import io
import math
import os
import random
import signal
import tarfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from multinode import Task, TensorParallel
from multinode.cluster.steps import Steps
from multinode.data import replay

SHARDS = [range(31), range(31, 40), range(40, 48)]


class Plain(IterableDataset):
    """It knows nothing of ranks, workers or resuming, and shuffles by the global generator."""

    def __iter__(self):
        return iter(random.sample(range(48), 48))


class Unequal(IterableDataset):
    def __iter__(self):
        return (number for shard in SHARDS[dist.get_rank() :: dist.get_world_size()] for number in shard)


class Streaming(Task, TensorParallel):
    kind: str = "plain"
    buffer: int = 0  # samples that are shuffled together
    shards: str = "{0..2}.tar"

    def prepare(self):
        for index, shard in enumerate(SHARDS):
            with tarfile.open(f"{index}.tar", "w") as tar:
                for number in shard:
                    entry = tarfile.TarInfo(f"{number}.cls")
                    entry.size = len(str(number))
                    tar.addfile(entry, io.BytesIO(str(number).encode()))
            Path(f"{index}.jsonl").write_text("".join(f'{{"number": {number}}}\n' for number in shard))

    def datasets(self):
        # These stand in for a replay that is too long for the job.
        if os.environ.get("LATE"):  # on rank 1 alone, which the others must follow
            Steps.seconds_left = lambda steps: 0 if steps.group.rank == 1 else math.inf
        if name := os.environ.get("SIGNAL"):
            replay.AFTER_SIGNAL = 0
            os.kill(os.getpid(), signal.Signals[name])
        if self.kind == "webdataset":
            import webdataset as wds

            shards = wds.WebDataset(self.shards, shardshuffle=False, nodesplitter=wds.split_by_node)
            return shards.shuffle(self.buffer).map(lambda row: int(row["cls"])), Plain()
        if self.kind == "datasets":
            import datasets

            rows = datasets.load_dataset("json", data_files="[0-2].jsonl", streaming=True)["train"]
            return rows.shuffle(seed=0, buffer_size=self.buffer) if self.buffer else rows, Plain()
        return (Plain(), Plain()) if self.kind == "plain" else (Unequal(), Unequal())

    def collate(self, samples):
        return torch.tensor([one["number"] if isinstance(one, dict) else one for one in samples])

    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(1, 2))

    def tensor_plan(self, model):
        return {"0": "colwise_gather_output"}

    def loss(self, model, batch):
        loss = (model(batch[:, None] / 48) - (batch[:, None] / 8).sin()).square().mean()
        if model.training:  # padding has no weight, and so no gradient

            def note(weight):
                with open(f"seen_{dist.get_rank()}", "a") as seen:
                    print(*batch.tolist() * bool(weight), file=seen)

            loss.register_hook(note)
        return loss

    def metrics(self, model, batch):
        return {"number": batch.float().mean()}
