"""A run's checkpoints: restore the newest, and save more. All ranks make each call together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from multinode.checkpoint import draws, extras, generators, load, lock, replicas
from multinode.checkpoint.folder import CheckpointFolder
from multinode.checkpoint.save import Saver
from multinode.checkpoint.state import (
    PerRank,
    Sharded,
    State,
    TrainedOnly,
    Weights,
    prefixed,
    sharded_entries,
    trained_chunks,
    weights_of,
)
from multinode.cluster.job import Job, Saved
from multinode.cluster.watch.state import WAITING_TO_SAVE
from multinode.errors import InputError
from multinode.files import writing


class Checkpoints:
    def __init__(self, job: Job, run: Path | str, *, keep: int = 2, minutes: float | None = None) -> None:
        """They go to <run>/checkpoints. Only the newest `keep` stay, or all if that is 0.

        A save is due every `minutes`. By default, that follows from what the last save has cost.
        """
        if min(keep, minutes or 0) < 0:
            raise InputError(f"keep={keep}, minutes={minutes}: expected 0 or more")
        if minutes is None and keep == 0:  # frequent saves that all stay would fill the disk
            minutes = 30
        self.job, self.folder, self.keep, self.minutes = job, CheckpointFolder(Path(run)), keep, minutes
        self.saver: Saver | None = None
        self.searched = False
        self.found: int | None = None  # the step of the newest whole checkpoint from before this job
        self.last_saved: int | None = None  # the step that was restored, or whose save has begun
        self.keeps_draws = False  # in a user's own loop; our scripts and Autosave have other means
        self.saved_draws: dict[str, Any] = {}  # the random generators, as they were at the last save
        self.final_draws: dict[int, dict[str, Any]] = {}  # by the step at which a loop has ended
        if job.own_script:
            job.around_steps(self.restore_draws, self.update_draws)

    def open(self) -> Saver:
        """Lock the run folder, and see that it is the same one on every node. Later calls do nothing."""
        if self.saver:
            return self.saver
        job, run = self.job, self.folder.run
        lock.hold(job, run)
        job.once(self.folder.remove_partial)
        self.saver = Saver(self.folder, job)
        job.keep_records_in(run, self.minutes)
        job.watchdog.complete_before_failing(self.saver.wait)
        job.on_finish(self.saver.wait)
        return self.saver

    def find(self) -> int | None:
        """The step of the newest whole checkpoint from before this job. Damaged ones are set aside."""
        if self.searched:
            return self.found
        job, folder = self.job, self.folder
        with job.phase("checking the checkpoint", slow=True):
            self.open()
            step, damaged = load.newest(folder, job)
            if step is None and job.once(folder.marker.exists):
                raise folder.gone()
            if job.rank == 0:
                for bad, problem in damaged.items():
                    aside = folder.set_aside(bad).name
                    job.say(f"Warning: {folder.at(bad)} is damaged: {problem}. It is set aside as {aside}.")
            job.note_resumed(folder.run, None if step is None else Saved(step, folder.at(step)))
        self.searched, self.found = True, step
        return step

    @property
    def due(self) -> bool:
        """Whether it is time to save. It is the same on all ranks within a step."""
        verdict = self.job.stop.verdict()
        return verdict.save_due and not verdict.reason

    def latest(self) -> Path | None:
        """The newest checkpoint that is whole."""
        self.find()
        self.open().wait()
        return self.job.saved.path if self.job.saved else None

    def restore(self, state: State, *, param_groups: bool = True) -> int:
        """Load the newest checkpoint into the state, if there is one. Returns the steps that are done.

        With param_groups=False, optimizers keep the learning rates and other settings that they have now.
        """
        job, entries = self.job, sharded_entries(state)
        for entry, value in state.items():
            extras.refuse_copies(entry, value)
        if job.rank == 0:  # what cannot be saved is refused now, and not at the first save
            extras.files({key: v for key, v in state.items() if not isinstance(v, PerRank)}, entries, 0)
        path, self.keeps_draws = self.latest(), job.own_script
        job.stop.move_to(job.saved.step if job.saved else 0)
        job.mark("loading the checkpoint", job.step, slow=True)
        if path:
            self.read_into(state, entries, path, param_groups)
            self.note_restored(job.step)
            job.say(f"Resuming from step {job.step}.")
            # Before a loop over job.steps(), the script may still draw a split from its own seed.
            if self.keeps_draws and (saved := draws.read(path)) and not saved["between_steps"]:
                draws.restore(job, saved["ranks"], job.step)
        replicas.compare(job, trained_chunks(entries))
        self.reserve(lambda: state)
        return job.step

    def read_into(
        self, state: State, entries: dict[str, Sharded], path: Path, param_groups: bool = True
    ) -> None:
        load.read_entries(entries, path)
        extras.restore(state, entries, path, self.job.rank, self.job.world_size, param_groups)

    def note_restored(self, step: int) -> None:
        """This step needs no save."""
        self.last_saved = step

    def reserve(self, state: Callable[[], State]) -> None:
        """After one step, when the optimizer has its state, get the memory that a save copies into."""
        second = self.job.step + 2
        self.job.on_step(lambda step: self.open().reserve(state()) if step == second else None)

    def restore_draws(self, step: int) -> None:
        self.keeps_draws = True
        if step - 1 == self.found and (saved := draws.read(self.folder.at(step - 1))):
            draws.restore(self.job, saved["ranks"], step - 1)

    def update_draws(self, step: int) -> None:
        job = self.job
        if job.stopping:  # a save after the loop must not have what an evaluation draws in between
            self.final_draws = {step: generators.capture(job.device)}
        if step == self.last_saved and self.saved_draws:
            now = generators.capture(job.device)
            changed = job.group.max_over_ranks(draws.checksum(now) != draws.checksum(self.saved_draws))[0]
            if changed and (data := draws.dump(job, now)):
                self.open().add_file(step, draws.AT_STEP_END, data)

    def files_of_draws(self, step: int) -> dict[str, bytes]:
        if not self.keeps_draws:
            return {}
        self.saved_draws = self.final_draws.get(step) or generators.capture(self.job.device)
        data = draws.dump(self.job, self.saved_draws)
        return {draws.AT_SAVE: data} if data else {}

    def load_weights(self, model: nn.Module | Weights | TrainedOnly, source: Path | str) -> None:
        """Take only the weights, from a safetensors file or the entry "model" of a run or checkpoint."""
        self.job.mark("loading the weights", slow=True)
        weights = weights_of(model)
        load.load_weights(weights, load.locate_weights(Path(source), self.job))
        chunks = [chunk for name in weights.parameters for chunk in weights.parameter_chunks(name)]
        replicas.compare(self.job, prefixed("model", chunks))

    def save(self, step: int, state: State, *, prune: bool = True) -> None:
        """Copy the state, and write it in the background. A step that is saved already is left as it is."""
        if step != self.last_saved:
            with self.saving(step) as saver:
                saver.save(step, state, self.keep if prune else 0, self.files_of_draws(step))
                if self.job.stopping:  # no training is left to overlap with, and the script may soon exit
                    saver.wait()

    @contextmanager
    def writing(self, step: int, *, prune: bool = True) -> Iterator[Path]:
        """A folder for files of your own. Once all ranks are done, it gets checksums and becomes step_<n>."""
        job, partial = self.job, self.folder.partial(step)
        with self.saving(step) as saver:
            with writing(partial):
                job.once(lambda: partial.mkdir(parents=True, exist_ok=True))
                yield partial
                for name, data in self.files_of_draws(step).items():
                    (partial / name).write_bytes(data)
            job.barrier()
            files = job.once(lambda: sorted(path for path in partial.rglob("*") if path.is_file()))
            ours, keep = files[job.rank :: job.world_size], self.keep if prune else 0
            saver.guard(step, lambda _: saver.commit(step, ours, keep, {}))

    @contextmanager
    def saving(self, step: int) -> Iterator[Saver]:
        with self.job.phase("saving", slow=True):
            with self.job.phase(WAITING_TO_SAVE):
                saver = self.open()
            saver.begin()
            newest = self.find() if self.last_saved is None else self.last_saved
            if newest is not None and step <= newest:  # pruning would take the new one for the oldest
                raise InputError(
                    f"cannot save step {step}, since {self.folder.path} has step {newest} already. "
                    "Resume from that, or choose another run folder."
                )
            yield saver
            self.last_saved = step
