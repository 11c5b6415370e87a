"""What a job says about itself before it trains."""

import difflib
from collections import Counter
from pathlib import Path

from torch import nn

from multinode.cluster.job import Job
from multinode.console import table
from multinode.recipe.flags import AXES, ONE_LAUNCH
from multinode.recipe.launch import Launch
from multinode.recipe.planner import count_parameters
from multinode.recipe.settings import Settings
from multinode.strategies.layout import Layout
from multinode.tasks.hooks import OwnSchedule


def describe(
    launch: Launch,
    job: Job,
    net: nn.Module,
    samples: list[int | None],
    folder: Path,
    layout: Layout,
    has_work: bool,
) -> str:
    flags, world_size, total = launch.flags, len(launch.hosts), launch.flags.global_batch_size or 0
    hosts = [f"{host} x {count}" for host, count in Counter(launch.hosts).items()]
    devices = ", ".join(dict.fromkeys(info.name for info in job.device_infos))
    accumulation = total // (flags.batch_size * layout.data)
    (train, val), warmup = samples, flags.warmup_steps
    epochs = f" ({(flags.max_steps or 0) * total / train:.3g} epochs)" if train else ""
    validated = f"{min(flags.eval_samples or val, val):,} of {val:,}" if val else "the start of a stream"
    data = f"{train:,} samples" if train else "a stream"
    if has_work:
        data += f"; validating on {validated}"
    strategy = [f"{flags.strategy} (hybrid)" if flags.hybrid_shard else flags.strategy, flags.precision]
    if flags.compile:
        strategy.append("compiled")
    strategy += [f"{name.replace('_', ' ')} {size}" for name in AXES if (size := getattr(flags, name)) > 1]
    shape = f"{warmup} of warm-up, {flags.schedule}"
    if isinstance(launch.task, OwnSchedule):
        shape = "the task's own"
    ranks = "data ranks" if layout.splits_model else "ranks"
    trained, frozen = count_parameters(net)
    rows = [
        ("run", folder),
        ("strategy", ", ".join(strategy)),
        ("ranks", f"{world_size}: {', '.join(hosts[:16])}{', ...' if len(hosts) > 16 else ''}"),
        ("devices", f"{devices}; {job.backend} over {job.interface}; {job.workers} loader workers per rank"),
        ("model", f"{flags.task}: {trained + frozen:,} parameters, {trained:,} of them trained"),
        ("data", data),
        ("batch", f"{flags.batch_size} x {layout.data} {ranks} x {accumulation} accumulated = {total}"),
        ("schedule", f"{flags.max_steps} steps{epochs}, {shape}, lr {flags.lr:g}"),
    ]
    if flags.eval_only:
        rows[-2:] = [("batch", f"{flags.batch_size} per rank; nothing is trained")]
    return "\n".join([table(rows), *changes(launch.settings), *dict.fromkeys(launch.settings.notes)])


def changes(settings: Settings) -> list[str]:
    return [
        f"Changed: --{name} was {settings.stored[name]}, and is now {value}."
        for name, value in settings.values().items()
        if name not in ONE_LAUNCH and settings.stored.get(name, value) != value
    ]


def no_such_run(path: Path) -> str:
    """A first launch may have --resume too, so this is no error. It may also be a typing mistake."""
    names = [flags.parent.name for flags in path.parent.glob("*/flags.json")]
    nearest = difflib.get_close_matches(path.name, names, n=1, cutoff=0)
    advice = f" The nearest is --run_name={nearest[0]}." if nearest else ""
    return (
        f"WARNING: there is no run {path}, and so no checkpoint to resume. A NEW run starts from step 0, "
        f"with the default for every flag that you left out.{advice}"
    )
