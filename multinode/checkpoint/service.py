"""A run's checkpoints: restore the newest, and save more. All ranks make each call together."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from multinode.checkpoint import extras, load, lock, replicas
from multinode.checkpoint.folder import CheckpointFolder
from multinode.checkpoint.save import Saver
from multinode.checkpoint.state import PerRank, State, Weights, prefixed, sharded_entries, trained_chunks
from multinode.cluster import diagnosis, requeue, restarts
from multinode.cluster.clock import Clock
from multinode.cluster.job import Job
from multinode.cluster.timeline import Timeline
from multinode.errors import InputError
from multinode.files import writing


class Checkpoints:
    def __init__(self, job: Job, run: Path | str, *, keep: int = 2, minutes: float = 30) -> None:
        """They go to <run>/checkpoints. Only the newest `keep` stay, or all if that is 0."""
        if min(keep, minutes) < 0:
            raise InputError(f"keep={keep}, minutes={minutes}: expected 0 or more")
        self.minutes = minutes
        self.clock: Clock | None = None  # on rank 0
        self.job, self.folder, self.keep = job, CheckpointFolder(Path(run)), keep
        self.last_saved: int | None = None  # the step that was restored, or whose save has begun
        self.stalls = 0
        job.saved = 0, None

    @functools.cached_property
    def saver(self) -> Saver:
        """On first use, lock the run folder, and see that it is the same one on every node."""
        job, run = self.job, self.folder.run

        def take() -> str:
            try:
                run.mkdir(parents=True, exist_ok=True)
                held = lock.Lock(run)
            except OSError as error:
                raise InputError(f"cannot write to {run}: {error.strerror}") from None
            job.services.callback(held.release)
            self.folder.remove_partial()
            return held.token

        token = job.once(take)
        seen = job.gather(job.rank == 0 or lock.visible(run, token, job.watchdog.timeout))
        if blind := [rank for rank, sees in enumerate(seen) if not sees]:
            raise InputError(
                f"{diagnosis.name(blind, job.hosts)} cannot see the run folder {run}. "
                "It must be on a file system that all nodes share."
            )
        saver = Saver(self.folder, job)
        if job.rank == 0:
            timeline = Timeline(job, run)
            job.clock = self.clock = Clock(timeline, self.minutes)
            saver.on_saved = lambda seconds: timeline.facts.update(save_seconds=seconds)
            restarts.tell(run=str(run.absolute()))
        job.watchdog.before_failing = saver.wait
        job.services.callback(saver.wait)
        job.record_hangs_in(run / "flight_recorder")
        return saver

    @functools.cached_property
    def found(self) -> int | None:
        """The step of the newest whole checkpoint that was there before this job."""
        job, folder = self.job, self.folder
        job.mark("checking the checkpoint", slow=True)
        self.saver.wait()
        step, damaged = load.newest(folder, job)
        if step is None and job.once(folder.marker.exists):
            raise folder.gone()
        if job.rank == 0:
            for bad, problem in damaged.items():
                aside = folder.set_aside(bad).name
                job.say(f"Warning: {folder.at(bad)} is damaged: {problem}. It is set aside as {aside}.")
        self.stalls = job.once(lambda: requeue.count_stalls(folder.run / ".restarts", step or 0))
        if step is not None:
            job.saved = step, folder.at(step)
        return step

    @property
    def due(self) -> bool:
        """Whether the last save is `minutes` ago. It is the same on all ranks within a step."""
        return not self.job.interrupted and self.job.save_due

    def latest(self) -> Path | None:
        """The newest checkpoint that is whole. Damaged ones are set aside."""
        if self.found is None and self.last_saved is None:
            return None
        self.saver.wait()
        return self.job.saved and self.job.saved[1]

    def restore(self, state: State, *, param_groups: bool = True) -> int:
        """Load the newest checkpoint into the state, if there is one. Returns the steps that are done.

        With param_groups=False, optimizers keep the learning rates and other settings that they have now.
        """
        job, entries = self.job, sharded_entries(state)
        for entry, value in state.items():
            extras.refuse_copies(entry, value)
        if job.rank == 0:  # what cannot be saved is refused now, and not at the first save
            extras.files({key: v for key, v in state.items() if not isinstance(v, PerRank)}, entries, 0)
        path = self.latest()
        self.last_saved = job.step = job.saved[0] if path and job.saved else 0
        job.mark("loading the checkpoint", job.step, slow=True)
        if path:
            load.read_entries(entries, path)
            extras.restore(state, entries, path, job.rank, job.world_size, param_groups)
            job.say(f"Resuming from step {job.step}.")
        else:
            self.last_saved = None
        replicas.compare(job, trained_chunks(entries))
        self.reserve(lambda: state)
        return job.step

    def reserve(self, state: Callable[[], State]) -> None:
        """After one step, when the optimizer has its state, get the memory that a save copies into."""
        job, start = self.job, self.job.step

        def after_first_step(phase: str, step: int) -> None:
            if phase == "training" and step > start + 1:
                job.listeners.remove(after_first_step)
                self.saver.reserve(state())

        job.listeners.append(after_first_step)

    def load_weights(self, model: nn.Module | Weights, source: Path | str) -> None:
        """Take only the weights, from a safetensors file or the entry "model" of a run or checkpoint."""
        self.job.mark("loading the weights", slow=True)
        weights = model if isinstance(model, Weights) else Weights(model)
        load.load_weights(weights, load.locate_weights(Path(source), self.job))
        chunks = [chunk for name in weights.parameters for chunk in weights.parameter_chunks(name)]
        replicas.compare(self.job, prefixed("model", chunks))

    def save(self, step: int, state: State, *, prune: bool = True) -> None:
        """Copy the state, and write it in the background. A step that is saved already is left as it is."""
        if step != self.last_saved:
            with self.saving(step):
                self.saver.save(step, state, self.keep if prune else 0)
                if self.job.stopping:  # no training is left to overlap with, and the script may soon exit
                    self.saver.wait()

    @contextmanager
    def writing(self, step: int, *, prune: bool = True) -> Iterator[Path]:
        """A folder for files of your own. Once all ranks are done, it gets checksums and becomes step_<n>."""
        job, partial = self.job, self.folder.partial(step)
        with self.saving(step):
            with writing(partial):
                job.once(lambda: partial.mkdir(parents=True, exist_ok=True))
                yield partial
            job.barrier()
            files = job.once(lambda: sorted(path for path in partial.rglob("*") if path.is_file()))
            ours, keep = files[job.rank :: job.world_size], self.keep if prune else 0
            self.saver.guard(step, lambda _: self.saver.commit(step, ours, keep, {}, version=2))

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        before = self.job.watchdog.status
        newest = self.found if self.last_saved is None else self.last_saved
        if newest is not None and step <= newest:  # pruning would take the new one for the oldest
            raise InputError(
                f"cannot save step {step}, since {self.folder.path} has step {newest} already. "
                "Resume from that, or choose another run folder."
            )
        self.job.mark("saving", slow=True)
        self.saver.wait()
        self.saver.began = time.monotonic()
        if self.clock:
            self.clock.saved = self.saver.began
        yield
        self.last_saved = step
        self.job.mark(before.phase, slow=before.slow)
