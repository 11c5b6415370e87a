"""The gpt task, which writes down what it sees inside each rank."""

import gc
import json
import warnings
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from multinode.checkpoint.save import Saver
from multinode.cluster.job import Job
from multinode.tasks.gpt import GPTTask

gc.freeze()  # the libraries' own objects, which would take seconds to go through
SEEN = {"dtypes": [], "block_runs": 0, "held_while_built": 0}


def bytes_held():
    """All the memory behind any tensor that Python can reach."""
    with warnings.catch_warnings(action="ignore"):
        gc.collect()
        tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    local = [tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in tensors]
    storages = [tensor.untyped_storage() for tensor in local if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def note(**values):
    SEEN.update(values)
    Path(f"seen_{torch.distributed.get_rank()}.json").write_text(json.dumps(SEEN))


def gathered_from(weight):
    """The ranks whose shards make up this weight for a backward pass."""
    if isinstance(weight, DTensor):
        return torch.distributed.get_process_group_ranks(weight.device_mesh.get_group("shard"))
    group = getattr(weight, "ds_zero_param_process_group", None)
    return group and torch.distributed.get_process_group_ranks(group)


def weigh_and_mark(job, phase, *more, mark=Job.mark, **options):
    if phase in ("forward", "optimizer"):  # the last "forward" is between two accumulated passes
        note(**{f"held_at_{phase}": bytes_held()})
    mark(job, phase, *more, **options)


class Observed(GPTTask):
    weigh: bool = False

    def build_model(self):
        model = super().build_model()

        def after(module, inputs, output):
            dtypes = sorted({*SEEN["dtypes"], str(output.dtype)})
            note(dtypes=dtypes, block_runs=SEEN["block_runs"] + module.training)

        model.blocks[0].qkv.register_forward_hook(after)
        model.register_forward_pre_hook(
            lambda *_: note(gathered_from=gathered_from(model.blocks[1].qkv.weight))
        )
        if self.weigh:
            Job.mark = weigh_and_mark
            Saver.reserve = lambda *_: None  # that memory is the host's, also in a job with GPUs
        return model

    def initialize(self, name, module):
        super().initialize(name, module)
        if self.weigh and name.endswith("mlp_out"):
            note(held_while_built=max(SEEN["held_while_built"], bytes_held()))
