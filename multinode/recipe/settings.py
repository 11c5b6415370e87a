"""Decide each flag's value: the command line, then --config, then a resumed run's own, then the default."""

import dataclasses
import glob
import os
import re
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from multinode.cluster import slurm
from multinode.console import table
from multinode.errors import InputError
from multinode.recipe import branching, parsing
from multinode.recipe.flags import COMMON, FIXED, GROUPS, ONE_LAUNCH, RESERVED, STRATEGY_OPTIONS, Flags
from multinode.recipe.folder import SECTIONS, RunFolder
from multinode.tasks import Task, loading

OURS = "multinode."  # goes in front of a flag whose name the task uses too


@dataclass
class Settings:
    flags: Flags
    task: Task
    given: set[str]  # those of our flags that the user set for this launch
    stored: dict[str, Any]  # flags.json of the run that is being resumed, else empty
    started: bool  # whether that run has a checkpoint
    automatic: list[str]  # the flags left at "auto", which the next launch should decide afresh
    notes: list[str] = field(default_factory=list)  # shown with the plan
    chosen: list[str] = field(default_factory=list)  # the flags that --strategy=auto has set besides

    def values(self) -> dict[str, Any]:
        """All flags, the task's too, ready for JSON."""
        fields = {name: getattr(self.task, name) for name in parsing.options(type(self.task))}
        ours = {spelled(name, fields): value for name, value in vars(self.flags).items()}
        return {name: plain(value) for name, value in (ours | fields).items()}

    def refuse_change(self, name: str, value: Any) -> None:
        if self.started and name in self.stored and differs(self.stored[name], value):
            raise changed(name, self.stored[name], value)

    def fit_batch(self, ranks: int, stages: int = 1) -> None:
        """Decide the batch sizes for so many data ranks. A pipeline needs a batch for each of its stages."""
        flags = self.flags
        total = flags.global_batch_size = flags.global_batch_size or flags.batch_size * ranks * stages
        self.refuse_change("global_batch_size", total)
        share, left = divmod(total, ranks)
        if left:
            raise InputError(f"--global_batch_size={total} does not divide among {ranks} processes")
        sizes = [size for size in range(1, min(flags.batch_size, share // stages) + 1) if share % size == 0]
        if sizes and (self.started or stages > 1 or flags.eval_only) and "batch_size" not in self.given:
            flags.batch_size = sizes[-1]
        if share % flags.batch_size:
            raise InputError(
                f"--global_batch_size={total} is not a multiple of --batch_size={flags.batch_size} x "
                f"{ranks} processes = {flags.batch_size * ranks}"
            )
        if flags.batch_size not in sizes:
            nearest = f"--batch_size={sizes[-1]}" if sizes else f"--global_batch_size={ranks * stages}"
            raise InputError(
                f"--pipeline_parallel={stages} needs at least {stages} batches in a step, "
                "and these sizes give "
                f"{share // flags.batch_size}. The nearest that works is {nearest}."
            )


def read(argv: list[str]) -> Settings:
    typed = parsing.read_command_line([word for word in argv if word not in ("--help", "-h")])
    known = {name: option for name, option in parsing.options(Flags).items() if name in RESERVED}
    index = os.environ.get("MULTINODE_ARRAY_INDEX")
    if "config" in typed:
        config = parsing.read_config(known["config"].parse(with_index(typed["config"], index)))
        typed = overlay(config, typed)
    indexed = any("%a" in (typed[name].text or "") for name in ("run_name", "out_dir") if name in typed)
    typed = {name: with_index(value, index) for name, value in typed.items()}
    if {"--help", "-h"} & set(argv):
        show_help(parsing.parse({"task": typed.get("task", parsing.Typed("gpt"))}, known)["task"])
    given = parsing.parse(typed, known)
    if given.keys() >= {"max_steps", "epochs"}:
        raise InputError("--max_steps and --epochs both set the length of the schedule: give one")
    if "task" in given:
        given["task"] = loading.locate(given["task"])

    if index and "run_name" in given and not indexed:
        given["run_name"] = element_name(given, index)

    launch: dict[str, Any] = {"run_name": slurm.default_run_name()} | given
    launch |= origin_flags(typed, launch)
    if again := branching.restarted_run(Flags(**launch)):  # its ranks may be fewer now
        given |= {"out_dir": again.parent, "run_name": again.name, "resume": True, "nodes": None}
        launch |= given
    stored, started, changes = find_origin(Flags(**launch))
    task_name = given.get("task", stored.get("task", Flags.task))
    if started and differs(stored["task"], task_name):
        raise changed("task", stored["task"], task_name)
    task_class = loading.load(task_name)
    fields = parsing.options(task_class)
    if clashes := sorted(fields.keys() & (RESERVED | SECTIONS)):
        raise InputError(f"{task_name}: the field '{clashes[0]}' has a name that is taken. Rename it.")
    known = run_options(fields)
    typed = {name if name in known else name.removeprefix(OURS): value for name, value in typed.items()}
    parsing.refuse_unknown(typed, known | fields)
    later = {name: option for name, option in (known | fields).items() if name not in RESERVED}
    given = parsing.parse(typed, later) | given | changes
    launch = {name: value for name, value in launch.items() if name in RESERVED}

    values = overlay(remembered(stored, started, given, known | fields), launch | given)
    flags = Flags(**{name.removeprefix(OURS): value for name, value in values.items() if name in known})
    stored = {} if flags.eval_only else stored  # an evaluation borrows a run's flags, and is a run of its own
    flags.resume |= bool(stored)
    for name, option in fields.items():
        if option.default is dataclasses.MISSING and name not in values:
            raise InputError(f"the task {task_name} needs --{name}")
    automatic = [name for name in ("strategy", "precision") if getattr(flags, name) == "auto"]
    with loading.blame(task_class):
        task = task_class(**{name: value for name, value in values.items() if name in fields})
    settings = Settings(
        flags,
        task,
        {name.removeprefix(OURS) for name in given if name not in fields},
        stored,
        started,
        automatic,
    )
    if "config" in typed and not config:
        settings.notes.append(f"Warning: {flags.config} sets no flags.")
    settings.given -= {"batch_size"} if again else set()
    for name in (FIXED | fields.keys()) & given.keys():
        settings.refuse_change(name, settings.values()[name])
    return settings


def spelled(name: str, fields: Container[str]) -> str:
    """The name of one of our flags beside a task with these fields."""
    return OURS + name if name in fields else name


def run_options(fields: dict[str, parsing.Option]) -> dict[str, parsing.Option]:
    """Our flags, by the names that they have beside a task with these fields."""
    names = {spelled(name, fields): option for name, option in parsing.options(Flags).items()}
    return {name: option._replace(name=name) for name, option in names.items()}


def origin_flags(typed: dict[str, parsing.Typed], launch: dict[str, Any]) -> dict[str, Any]:
    """The two flags that decide which stored run is read, unless a task has taken their names."""
    if not any(name.endswith(("eval_only", "branch_from")) for name in typed):
        return {}
    folder = RunFolder(launch.get("out_dir", Flags.out_dir) / str(launch["run_name"]))
    task = launch.get("task") or (folder.read()["task"] if folder.exists() else Flags.task)
    known = run_options(parsing.options(loading.load(task)))
    typed = {name if name in known else name.removeprefix(OURS): value for name, value in typed.items()}
    wanted = {name: option for name, option in known.items() if name.endswith(("eval_only", "branch_from"))}
    return {name.removeprefix(OURS): value for name, value in parsing.parse(typed, wanted).items()}


def find_origin(flags: Flags) -> tuple[dict[str, Any], bool, dict[str, Any]]:
    """The stored flags to start from, whether a checkpoint comes with them, and the flags that this sets."""
    if flags.branch_from and (flags.init_from or flags.eval_only or flags.dev):
        raise InputError("--branch_from cannot go with --init_from, --eval_only or --dev")
    if flags.eval_only and flags.dev:
        raise InputError("--dev trains five steps and --eval_only none: give one")
    if flags.eval_only:
        folder = RunFolder(flags.out_dir / str(flags.run_name))
        if flags.run_name and folder.exists():
            where = {"out_dir": folder.path / "evaluations", "run_name": None, "resume": False}
            return (
                folder.read(),
                False,
                where | {"init_from": flags.init_from or folder.path, "wandb": "disabled"},
            )
        if not flags.init_from:
            raise InputError("--eval_only needs the --run_name of a run that exists, or --init_from")
    stored, started = find_stored(flags)
    if flags.branch_from and not started:
        return branching.stored_flags(flags.branch_from), True, {}
    return stored, started, {}


def with_index(typed: parsing.Typed, index: str | None) -> parsing.Typed:
    """In a job array, %a stands for the element's index, as it does in sbatch's --output."""
    return typed._replace(text=typed.text.replace("%a", index)) if index and typed.text else typed


def element_name(given: dict[str, Any], index: str) -> str:
    """Each element of an array has a run of its own, unless it continues one by its whole name."""
    name, out_dir = given["run_name"], given.get("out_dir", Flags.out_dir)
    whole = given.get("resume") and not os.path.exists(out_dir / f"{name}_{index}")
    return name if whole and os.path.exists(out_dir / name) else f"{name}_{index}"


def find_stored(flags: Flags) -> tuple[dict[str, Any], bool]:
    """The flags of the run to resume, if there is one, and whether it has a checkpoint."""
    if flags.run_name is None:
        if flags.resume:
            raise InputError("--resume needs the --run_name of the run to continue")
        return {}, False
    if re.search(r"[/\\\x00-\x1f]", flags.run_name) or flags.run_name.strip() in ("", ".", ".."):
        raise InputError(f"--run_name={flags.run_name!r} must be the name of one folder inside --out_dir")
    if len(os.fsencode(flags.run_name)) > 200:
        raise InputError("--run_name is longer than 200 bytes")
    folder = RunFolder(flags.out_dir / flags.run_name)
    if not folder.exists() or (flags.dev and not flags.resume):
        return {}, False
    # A job that Slurm started again has its old command line, with no --resume on it.
    if not flags.resume and not (slurm.restarted() and folder.read()["layout"]["job"] == slurm.job_id()):
        raise folder.taken()
    if not flags.dev and folder.lost_checkpoints():
        raise folder.checkpoints.gone()
    return folder.read(), bool(folder.checkpoints.steps()) and not flags.dev


def remembered(
    stored: dict[str, Any], started: bool, given: dict[str, Any], known: dict[str, parsing.Option]
) -> dict[str, Any]:
    # A run that died before its first checkpoint must not start again from random weights.
    forgotten = ONE_LAUNCH - (set() if started else {"init_from"})
    if given.get("strategy", stored.get("strategy")) != stored.get("strategy"):
        forgotten |= STRATEGY_OPTIONS
    values = {name: value for name, value in stored_values(stored, known).items() if name not in forgotten}
    automatic = set(stored["run"]["automatic"] if stored else [])
    if started and not (given.get("hybrid_shard") or given.get("deepspeed_config")):
        automatic.discard("strategy")  # a run keeps what "auto" chose, unless these flags need another
    if "strategy" in automatic:  # these came with that choice
        values = {name: v for name, v in values.items() if name not in stored["run"].get("chosen", [])}
    return values | dict.fromkeys(automatic, "auto")


def stored_values(stored: dict[str, Any], known: dict[str, parsing.Option]) -> dict[str, Any]:
    """Those flags of a flags.json that are known, in their own types."""
    values = {name: one.about["before"] for name, one in known.items() if stored and "before" in one.about}
    values |= {name: value for name, value in stored.items() if name in known}
    return {
        name: Path(value) if known[name].kind is Path and value else value for name, value in values.items()
    }


def overlay(weaker: dict[str, Any], stronger: dict[str, Any]) -> dict[str, Any]:
    length = {"max_steps", "epochs"}  # two ways to say one thing, so either replaces both
    dropped = length if length & stronger.keys() else set()
    return {name: value for name, value in weaker.items() if name not in dropped} | stronger


def differs(old: Any, new: Any) -> bool:
    # A path that is gone may be replaced, or a run could never move to another disk or cluster.
    paths = all(isinstance(path, str) and os.path.isabs(path) for path in (old, new))
    return old != new and not (paths and not os.path.exists(old) and not glob.glob(re.split("[,:]", old)[0]))


def changed(name: str, old: Any, new: Any) -> InputError:
    return InputError(
        f"--{name}={new} would change the model or the data of this run, which has --{name}={old}. "
        "Leave it out, or start a new run (--init_from takes the weights along)."
    )


def plain(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def show_help(task: str) -> None:
    fields = parsing.options(loading.load(loading.locate(task)))
    print(f"Usage: python {Path(sys.argv[0]).name} [--flag=value ...]\n\nThe common flags:")
    print(table([("", *entry) for entry in COMMON.items()]))
    print("\nAll flags follow, with their defaults.")
    print(parsing.describe(run_options(fields).values(), GROUPS))
    print(f"\nFlags of the task {task}:\n{parsing.describe(fields.values(), {})}")
    sys.exit(0)
