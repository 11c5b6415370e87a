"""End a run whose loss or gradient has gone wrong before that state is saved, or report a skipped step."""

import json
import math
from pathlib import Path

from multinode.checkpoint import Checkpoints
from multinode.checkpoint.state import State
from multinode.cluster.job import Job, parts_of
from multinode.data import Batches
from multinode.errors import JobError
from multinode.files import writing
from multinode.metrics import Metrics
from multinode.optim.scaler import Scaler

MOST_ZEROS = 10  # steps in a row with no gradient at all
MOST_SHOWN = 64  # samples; skipped.jsonl has all


class DivergenceCheck:
    """Metrics calls this for each step. Every rank sees the same means, and so reaches the same verdict."""

    def __init__(self, job: Job, scaler: Scaler, tolerate: int, batches: Batches, run: Path) -> None:
        self.job, self.scaler, self.tolerate, self.batches, self.run = job, scaler, tolerate, batches, run
        self.stalled = 0  # the steps in a row whose gradient was zero
        self.bad = 0  # the steps in a row that were not finite

    def __call__(self, step: int, means: dict[str, float], own: dict[str, float]) -> None:
        self.stalled = self.stalled + 1 if means["grad_norm"] == 0 else 0
        if self.stalled >= MOST_ZEROS:
            raise JobError(
                f"the gradient norm has been exactly zero for {self.stalled} steps, up to step {step}. "
                "Check that the loss depends on the weights, and try --hybrid_shard=false."
            )
        if math.isfinite(means["loss"] + means["grad_norm"]):
            self.bad = 0
        elif step not in self.scaler.overflows:
            self.bad += 1
            self.report(step, means, own)

    def report(self, step: int, means: dict[str, float], own: dict[str, float]) -> None:
        job = self.job
        losses, samples = zip(*job.gather((own["loss"], self.batches.indices_of(step))), strict=True)
        problem = f"the gradient norm is not finite at step {step}: {means['grad_norm']}"
        if broken := [rank for rank, loss in enumerate(losses) if not math.isfinite(loss)]:
            where = parts_of(job).group.ranks.name(broken)
            problem = f"the loss is not finite at step {step}: {sum(losses)} on {where}"
        if self.bad > self.tolerate:
            more = f"That makes {self.bad} in a row. " if self.tolerate else ""
            advice = "" if self.tolerate else ", or pass --skip_bad_steps"
            raise JobError(
                f"{problem}. {more}That state was not saved. Try a lower --lr or --precision=fp32, "
                f"and check the data{advice}."
            )
        every = sorted({index for indices in samples for index in indices or []})
        suspects = sorted({index for rank in broken for index in samples[rank] or []})
        which = "A stream's samples have no numbers."
        if named := suspects or every:
            shown = ", ".join(map(str, named[:MOST_SHOWN])) + (", ..." if len(named) > MOST_SHOWN else "")
            which = f"{'Those ranks' if suspects else 'The step'} had the samples {shown}."
        job.say(f"Skipped a step: {problem}. {which}")
        if job.rank == 0:
            entry = {"step": step, "ranks": broken, "suspects": suspects, "samples": every}
            with writing(path := self.run / "skipped.jsonl"), path.open("a") as file:
                print(json.dumps(entry), file=file)


class HealthyCheckpoints(Checkpoints):
    """Checkpoints that keep a diverged run, or one with zero gradients, from replacing good saves."""

    def guard_with(self, metrics: Metrics, health: DivergenceCheck) -> None:
        self.metrics, self.health = metrics, health

    def save(self, step: int, state: State, *, prune: bool = True) -> None:
        with self.metrics.paused():  # this reads the latest losses, which ends a run that has diverged
            if self.job.stopping or not self.health.stalled:
                super().save(step, state, prune=prune and not self.health.stalled)
