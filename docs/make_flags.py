"""Print docs/flags.md from the flags' definition: make docs"""

from multinode.recipe.flags import FIND_THE_TASK, FIXED, GROUPS, ONE_LAUNCH, STRATEGY_OPTIONS, Flags, parsing
from multinode.tasks import loading


def main() -> None:
    print(f"""# Flags

<!-- Made by `make docs`. Change multinode/recipe/flags/ or docs/make_flags.py, not this file. -->

`vanilla.py` and `lightning_train.py` take the same flags, and `--help` lists them. With `sbatch`, they go
after the file's name. [Terms](terms.md) explains words such as rank and shard. A mistake stops the script
before anything is written:

```bash
python vanilla.py --max_step=100
```

```text
multinode: there is no flag --max_step. Did you mean --max_steps?
```

The exit status is then 2, as for any bad input. A job that finishes, or stops on request, exits with 0.

Write a boolean as `--compile`, `--compile=false` or `--nocompile`. Text stays exactly as typed, and relative
paths start at the working folder. To keep flags in a file, give `--config` one with a `name: value` on each
line, like those in `configs/runs/`, of up to 1 MB. The command line overrides that file, which overrides the
flags that a resumed run remembers, which override the defaults.

If your task has a field with the name of one of our flags, the value goes to your field. Our flag then keeps
its default, and the job says so. A field cannot have these names: {names(FIND_THE_TASK)}.

| When a run is resumed | Flags |
|---|---|
| Refused if they differ | {names(FIXED | {"optimizer"})}. A path that is gone may be replaced. |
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
