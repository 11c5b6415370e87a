"""The callback that gives transformers' Trainer crash-safe checkpoints, the watchdog and the requeue.

The Trainer writes checkpoint-<n> in place, and deletes older ones before all ranks have written. So once all
ranks are done, we copy its files into a checkpoint of ours. A hard link would not do, since a later Trainer
with the same output_dir would overwrite the shared file.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from multinode.checkpoint import Checkpoints, extras
from multinode.cluster.job import parts_of
from multinode.errors import InputError
from multinode.files import replacing, writing

REFUSED = {
    "save_only_model": "leaves out the optimizer, so the job could not resume",
    "save_on_each_node": "has several nodes write the same files",
    "enable_jit_checkpoint": "lets each rank save at another step. Autosave saves after a signal already",
}


class Autosave(TrainerCallback):
    """Save when it is due, and at the end. After a signal: save, requeue if it was USR1, and exit."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints, self.job = checkpoints, checkpoints.job
        self.steps, self.phases = parts_of(self.job).steps, parts_of(self.job).phases
        self.first = True  # whether the next step is this job's first, which may compile
        self.postponed = False  # whether the Trainer wanted to save after the last step of this epoch
        self.added = False  # whether Autosave, and not the Trainer, asked for the next save
        self.last_added: Path | None = None
        self.evaluated = 0  # batches

    def latest(self) -> str | None:
        """The newest checkpoint, to pass to train() as resume_from_checkpoint."""
        path = self.checkpoints.latest()
        return str(path) if path else None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        job, done = self.job, state.global_step
        self.check(args, state)
        job.mark("setting up", done, slow=True)
        job.once(lambda: break_links(Path(args.output_dir)))
        if done and done == self.checkpoints.newest_step:
            self.checkpoints.note_restored(done)
            job.say(f"Resuming from step {done}.")
        self.first = True
        self.steps.move_to(done, state.max_steps)
        self.steps.begin_loop()

    def check(self, args: TrainingArguments, state: TrainerState) -> None:
        job, folder = self.job, self.checkpoints.folder
        if args.world_size != job.world_size:
            raise InputError(
                f"the Trainer counts {args.world_size} ranks, and the job has {job.world_size}, so each "
                "would train alone. Call join() before you make the TrainingArguments."
            )
        for name, harm in REFUSED.items():
            if getattr(args, name, False):
                raise InputError(f"Autosave cannot work with {name}, which {harm}.")
        if state.is_hyper_param_search:
            raise InputError("Autosave follows one run, so it cannot work with hyperparameter_search().")
        if args.push_to_hub and folder.run.resolve().is_relative_to(Path(args.output_dir).resolve()):
            raise InputError(
                f"push_to_hub would upload {folder.run}, with its checkpoints and its copy of your code. "
                "Give Checkpoints a folder outside output_dir."
            )
        if self.latest() and self.checkpoints.newest_step > state.global_step:
            raise InputError(
                f"{folder.path} has step {self.checkpoints.newest_step} already. Pass "
                "resume_from_checkpoint=autosave.latest() to train(), or choose another run folder."
            )

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.job.mark("loading data", slow=True)  # workers start, and a resumed job finds its place

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self.steps.begin(state.global_step + 1, slow=self.first)
        self.first = False

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.job.mark("training")

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, *_: Any, optimizer: Any, **__: Any
    ) -> None:
        # The Trainer looks at max_steps only after a step, so it makes one more if it resumes a finished
        # run. That step must change no weight, and must not count.
        if state.global_step >= state.max_steps:
            optimizer.zero_grad(set_to_none=True)
            state.global_step -= 1

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # A resumed Trainer does not go back to an epoch whose steps are done. So an epoch's last step is
        # saved only after the epoch's evaluation.
        if state.epoch.is_integer() or control.should_training_stop:
            self.postponed, control.should_save = control.should_save, False
        else:
            self.ask_to_save(state, control)
        self.mark_what_follows(control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        control.should_save |= self.postponed
        self.postponed = False
        if control.should_training_stop:  # by the count, or by a callback such as early stopping
            self.steps.move_to(last=state.global_step)
        self.ask_to_save(state, control)
        self.mark_what_follows(control)
        self.phases.allow_slow_work()  # after the last epoch, the Trainer may load its best model

    def ask_to_save(self, state: TrainerState, control: TrainerControl) -> None:
        if state.global_step == self.checkpoints.last_saved:  # the Trainer has saved this step already
            if control.should_save:
                self.last_added = None
            control.should_save = False
        else:
            self.added = not control.should_save
            control.should_save |= self.steps.end_of_step().save

    def mark_what_follows(self, control: TrainerControl) -> None:
        if control.should_evaluate:
            self.job.mark("validating", slow=True)
        elif control.should_save:
            self.job.mark("saving", slow=True)
        else:
            self.job.mark("loading data")

    def on_prediction_step(self, *_: Any, eval_dataloader: Any = None, **__: Any) -> None:
        self.evaluated += 1
        more = has_length(eval_dataloader) and self.evaluated < len(eval_dataloader)
        self.job.mark("validating", slow=not more)  # compute_metrics() follows the last batch

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.evaluated = 0
        if args.save_strategy == "best":  # the Trainer now decides anew whether to save, by the metric alone
            self.added = False
        if control.should_save:
            self.job.mark("saving", slow=True)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        job, step = self.job, state.global_step
        written = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")
        if step != self.checkpoints.last_saved:
            self.keep(written, step)
        if self.added and not args.save_total_limit:  # the Trainer would keep every save that we add
            best = Path(state.best_model_checkpoint or "")
            if job.rank == 0 and self.last_added and self.last_added != best:
                shutil.rmtree(self.last_added, ignore_errors=True)
            self.last_added = written
        if self.steps.end_of_step().cut_short:
            # This exits, since should_training_stop would let the script export a half-trained model.
            job.finish()
            sys.exit(0)
        job.mark("loading data", slow=True)

    def keep(self, written: Path, step: int) -> None:
        job = self.job
        with self.checkpoints.writing(step) as folder:  # entering is a barrier, so all ranks have written
            files = job.once(lambda: files_of_all_ranks(written, job.world_size))
            for file in files[job.rank :: job.world_size]:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(written / file, folder / file)
        for file in (self.checkpoints.folder.at(step) / name for name in ("optimizer.pt", "scheduler.pt")):
            if culprit := job.once(lambda: extras.unloadable(file, weights_only=True)):  # noqa: B023
                raise InputError(
                    f"{file} holds {culprit}, which the Trainer would refuse to load when the job resumes. "
                    "Use plain numbers there, or allow it with torch.serialization.add_safe_globals()."
                )

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self.steps.move_to(state.global_step, last=state.global_step)
        self.job.mark("finishing")
        self.steps.end_loop()


def files_of_all_ranks(written: Path, world_size: int) -> list[Path]:
    """List the Trainer's files. Each rank writes an rng_state file, which shows that the disk is shared."""
    if len(list(written.glob("rng_state*.pth"))) < world_size:
        raise InputError(
            f"{written} lacks the files of some ranks. The Trainer's output_dir must be on a file system "
            "that all nodes share."
        )
    return sorted(file.relative_to(written) for file in written.rglob("*") if file.is_file())


def break_links(output_dir: Path) -> None:
    """Break hard links from checkpoints of older multinode versions, or the Trainer could overwrite them."""
    for file in list(output_dir.glob(f"{PREFIX_CHECKPOINT_DIR}-*/**/*")):
        if file.is_file() and file.stat().st_nlink > 1:
            with writing(file), replacing(file) as partial:
                shutil.copy2(file, partial)
