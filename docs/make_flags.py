"""Print docs/flags.md from the flags' definition: make docs"""

from multinode.recipe.flags import FIND_THE_TASK, FIXED, GROUPS, ONE_LAUNCH, STRATEGY_OPTIONS, Flags, parsing
from multinode.tasks import loading


def main() -> None:
    print(f"""# Flags

<!-- Made by `make docs`. Change multinode/recipe/flags/ or docs/make_flags.py, not this file. -->

Both scripts take the same flags. Text stays exactly as typed. A boolean is `--compile`, `--compile=false` or
`--nocompile`. A bad flag or bad input exits with status 2 and one message, before anything is written. A job
that finishes, or stops on request, exits with 0.

The command line beats `--config`, which beats a resumed run's own flags, which beat the defaults. A config
file has one `name: value` per line, like those in `configs/runs/`. Relative paths start at the working
folder. A config file larger than 1 MB is refused.

A task's field wins over a flag of ours with the same name. Ours then keeps its default, and the plan says so.
Only these names are refused: {names(FIND_THE_TASK)}.

| When a run is resumed | Flags |
|---|---|
| Refused if they differ | {names(FIXED)}. A path that is gone may be replaced. |
| Changed only with `--new_data` | The task's flags, but for those of a built-in task's model |
| Not remembered | {names(ONE_LAUNCH)} |
| Forgotten if the strategy changes | {names(STRATEGY_OPTIONS)} |
| Remembered; a change is applied and announced | All others |""")
    section("", Flags)
    for task in loading.BUILT_IN:
        section(f"`--task={task}`", loading.load(task))


def names(flags: set[str]) -> str:
    return ", ".join(f"`--{name}`" for name in sorted(flags))


def section(title: str, owner: type) -> None:
    for place, option in enumerate(parsing.options(owner).values()):
        if heading := GROUPS.get(option.name) if owner is Flags else title * (place == 0):
            print(f"\n## {heading}\n\n| Flag | Default | Meaning |\n|---|---|---|")
        print(f"| `--{option.name}` | {'' if option.default is None else option.default} | {option.help} |")


if __name__ == "__main__":
    main()
