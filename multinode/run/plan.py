"""What a job says about itself before it trains."""

from collections import Counter
from pathlib import Path

from multinode.cluster.job import Job
from multinode.flags import ONE_LAUNCH
from multinode.launch import Launch
from multinode.run.data import Data
from multinode.run.screen import table
from multinode.settings import Settings
from multinode.tasks.model import Model


def describe(launch: Launch, job: Job, data: Data, model: Model, folder: Path) -> str:
    flags, world_size = launch.settings.flags, len(launch.hosts)
    hosts = [f"{host} x {count}" for host, count in Counter(launch.hosts).items()]
    cards = ", ".join(dict.fromkeys(card.name for card in job.cards))
    accumulation = data.global_batch_size // (flags.batch_size * world_size)
    epochs = (flags.max_steps or 0) * data.global_batch_size / data.sizes[0]
    form = f"{' (hybrid)' * flags.hybrid_shard}, {flags.precision}{', compiled' * flags.compile}"
    total, warmup = data.global_batch_size, flags.warmup_steps
    rows = [
        ("run", folder),
        ("strategy", flags.strategy + form),
        ("ranks", f"{world_size}: {', '.join(hosts[:16])}{', ...' * (len(hosts) > 16)}"),
        ("devices", f"{cards}; {job.backend} over {job.interface}; {job.workers} loader workers a rank"),
        ("model", f"{flags.task}: {model.size:,} parameters, {model.trainable:,} of them trained"),
        ("data", f"{data.sizes[0]:,} samples; validating on {len(data.val_indices):,} of {data.sizes[1]:,}"),
        ("batch", f"{flags.batch_size} x {world_size} ranks x {accumulation} accumulated = {total}"),
        ("schedule", f"{flags.max_steps} steps ({epochs:.3g} epochs), {warmup} of warm-up, lr {flags.lr:g}"),
    ]
    return "\n".join([table(rows), *job.warnings, *changes(launch.settings), *launch.settings.notes])


def changes(settings: Settings) -> list[str]:
    return [
        f"Changed: --{name} was {settings.stored[name]}, and is now {value}."
        for name, value in settings.values().items()
        if name not in ONE_LAUNCH and settings.stored.get(name, value) != value
    ]
