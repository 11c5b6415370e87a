"""The flags, which are the same for every script. To add one, add a field."""

import dataclasses
import functools
import json
import math
import os
import sys
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, get_args

import fire


@dataclasses.dataclass(kw_only=True)
class Flags:
    """Train a small GPT. flags.py explains each flag."""

    data: str = ""  # a text file; by default Python's own source
    layers: int = 4
    heads: int = 4
    width: int = 128
    seq_len: int = 128
    seed: int = 42  # fixes the initial weights and the order of the samples

    lr: float = 1e-4  # the peak learning rate
    max_steps: int = 1000  # optimizer steps in the schedule
    warmup_steps: int = 50  # by default a twentieth of max_steps
    grad_clip: float = 1.0  # the largest norm of the whole gradient; 0 turns clipping off
    batch_size: int = 32  # samples for each rank in one forward pass
    global_batch_size: int = 32  # samples in one optimizer step; by default batch_size x ranks
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is bf16 on a GPU that has it
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"

    out_dir: str = "runs"  # all nodes must see this folder
    run_name: str = ""  # by default the Slurm job's id, or "run"
    resume: Literal["false", "true", "auto"] = "false"  # auto starts the run if it does not exist
    stop_after: int = 0  # save and exit at this step, with the schedule unchanged
    log_every: int = 10
    eval_every: int = 250  # 0 for only at the end
    checkpoint_every: int = 500  # 0 for only at the end
    wandb: Literal["disabled", "offline", "online"] = "disabled"

    @property
    def run(self) -> Path:
        return Path(self.out_dir, self.run_name)

    @property
    def last_step(self) -> int:
        return min(self.stop_after or self.max_steps, self.max_steps)


AnyFlags = TypeVar("AnyFlags", bound=Flags)
MAY_BE_ZERO = ("seed", "lr", "warmup_steps", "grad_clip", "stop_after", "eval_every", "checkpoint_every")
# A resumed run remembers its flags, except for these.
FORGOTTEN = ("accelerator", "out_dir", "run_name", "resume", "stop_after")
# With another value for one of these, the checkpoint or the place in the data would no longer fit.
FIXED = ("data", "layers", "heads", "width", "seq_len", "seed", "global_batch_size", "stage")


def refuse(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)


def read_flags(kind: type[AnyFlags], world_size: int = 1) -> AnyFlags:
    given = command_line(kind)
    given.setdefault("run_name", os.environ.get("SLURM_JOB_ID", "run"))
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)):  # Slurm starts a requeued job with the same command
        given["resume"] = "auto"
    given = remembered(kind(**given), given) | given
    flags = kind(**given)
    if "warmup_steps" not in given:
        flags.warmup_steps = flags.max_steps // 20
    if "global_batch_size" not in given:
        flags.global_batch_size = flags.batch_size * world_size

    if flags.global_batch_size % (flags.batch_size * world_size):
        refuse(
            f"--global_batch_size={flags.global_batch_size} must be a multiple of "
            f"--batch_size={flags.batch_size} times the number of ranks, which is {world_size}"
        )
    if flags.width % flags.heads:
        refuse(f"--width={flags.width} must be a multiple of --heads={flags.heads}")
    return flags


def command_line(kind: type[Flags]) -> dict[str, Any]:
    typed: dict[str, str] = {}

    # fire calls its function first, and complains of a mistyped flag afterwards. So this one does not train.
    @fire.decorators.SetParseFn(str)  # or fire would guess, and turn --run_name=1e3 into 1000.0
    @functools.wraps(kind, updated=())
    def collect(**flags: str) -> None:
        typed.update(flags)

    fire.Fire(collect)
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    return {name: convert(name, text, types[name]) for name, text in typed.items()}


def convert(name: str, text: str, kind: Any) -> Any:
    if choices := {str(choice): choice for choice in get_args(kind)}:
        if text.lower() not in choices:
            refuse(f"--{name}={text} must be one of: {', '.join(choices)}")
        return choices[text.lower()]
    try:
        value = kind(text)
    except ValueError:
        refuse(f"--{name}={text} must be of type {kind.__name__}")
    if kind is not str and not (0 < value < math.inf or (value == 0 and name in MAY_BE_ZERO)):
        refuse(f"--{name}={text} must be a positive number")
    return value


def remembered(flags: Flags, given: dict[str, Any]) -> dict[str, Any]:
    """The flags of the run that is being resumed."""
    file = flags.run / "flags.json"
    if not file.exists():
        if flags.resume == "true":
            refuse(f"there is no run to resume in {flags.run}")
        return {}
    if flags.resume == "false":
        refuse(f"{flags.run} exists already. Pass --resume, or another --run_name.")
    saved = json.loads(file.read_text())
    for name in FIXED:
        if name in given and name in saved and given[name] != saved[name]:
            refuse(f"{flags.run} was started with --{name}={saved[name]}, which cannot change")
    return {name: value for name, value in saved.items() if hasattr(flags, name) and name not in FORGOTTEN}
