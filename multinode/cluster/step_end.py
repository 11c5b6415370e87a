"""Whether to save and to stop at the end of a step. Every loop and callback uses this pure function."""

from typing import NamedTuple


class Vote(NamedTuple):
    """What the ranks have agreed on."""

    reason: str | None = None  # "stop" for TERM or Ctrl-C, and "requeue" for USR1 or the time limit
    late: bool = False  # whether the time limit is near
    save_due: bool = False  # by rank 0's clock


class StepEnd(NamedTuple):
    save: bool
    is_last: bool  # by the count, or by a signal
    interrupted: bool  # by a signal, or by the time limit
    cut_short: bool  # interrupted, with steps left to train
    out_of_time: bool  # whether to abandon long work too, such as a validation


def save_is_due(vote: Vote) -> bool:
    """A reason to save that is added here holds for every loop, and for `checkpoints.due`."""
    return vote.save_due


def decide(step: int, last: float, vote: Vote, every: int = 0, before: int | None = None) -> StepEnd:
    """A save is due at each multiple of `every` since `before`, which is the step that ended last.

    With several optimizers, Lightning counts several steps at a time, and so may pass over a multiple.
    """
    interrupted = vote.reason is not None
    is_last, cut_short = interrupted or step >= last, interrupted and step < last
    on_interval = every > 0 and step // every > (step - 1 if before is None else before) // every
    # After TERM, Slurm kills within seconds. After USR1 at the last step, there is still time to validate.
    out_of_time = vote.reason == "stop" or vote.late or cut_short
    return StepEnd(is_last or save_is_due(vote) or on_interval, is_last, interrupted, cut_short, out_of_time)
