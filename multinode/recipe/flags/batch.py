"""Divide a step's samples among the ranks and their forward passes."""

from multinode.errors import InputError
from multinode.recipe.flags import Flags
from multinode.recipe.flags.settings import Settings
from multinode.tasks.hooks import GlobalBatch


def fit(settings: Settings, ranks: int, stages: int = 1) -> Settings:
    """Decide both batch sizes for this many data ranks. A pipeline needs a batch for each of its stages."""
    flags, size = settings.flags, settings.flags.batch_size
    total = flags.global_batch_size or size * ranks * stages
    settings.refuse_change("global_batch_size", total)
    share, left = divmod(total, ranks)
    if left:
        raise InputError(f"--global_batch_size={total} does not divide among {ranks} processes")
    sizes = [one for one in range(1, min(size, share // stages) + 1) if share % one == 0]
    if pairs := getattr(settings.task, "mixes_pairs", False) and not flags.eval_only:
        sizes = [one for one in sizes if one % 2 == 0]
    if sizes and (settings.started or stages > 1 or flags.eval_only) and "batch_size" not in settings.given:
        size = sizes[-1]
    if share % size:
        raise InputError(
            f"--global_batch_size={total} is not a multiple of --batch_size={size} x {ranks} processes = "
            f"{size * ranks}"
        )
    if pairs and size % 2:
        raise InputError(f"--mixup and --cutmix mix pairs of samples, so --batch_size={size} must be even")
    if size not in sizes:
        nearest = f"--batch_size={sizes[-1]}" if sizes else f"--global_batch_size={ranks * stages}"
        raise InputError(
            f"--pipeline_parallel={stages} needs at least {stages} batches in a step, and these sizes give "
            f"{share // size}. The nearest that works is {nearest}."
        )
    if isinstance(settings.task, GlobalBatch) and size != share:  # its loss needs all samples in one pass
        if "batch_size" in settings.given:
            raise InputError(
                f"this task's loss spans the global batch, so it cannot accumulate: pass --batch_size={share}"
            )
        size = share
    return settings.with_flags(batch_size=size, global_batch_size=total)


def global_size(flags: Flags) -> int:
    assert flags.global_batch_size, "fit() decides it"
    return flags.global_batch_size


def accumulation(flags: Flags, data_ranks: int) -> int:
    """The forward passes of each rank in a step."""
    return global_size(flags) // (flags.batch_size * data_ranks)
