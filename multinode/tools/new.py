"""multinode new: hand out the repository's own files as a starting point."""

import shlex
import shutil
from importlib.metadata import version
from pathlib import Path

from multinode.errors import InputError
from multinode.files import shipped

SCRIPTS = ("vanilla.py", "lightning_train.py", "vanilla.sh", "lightning.sh", "submit.sh")
PIN = "constraints.txt"
ABOUT_THE_PIN = f"# These scripts were written for this version. To hold pip to it: pip install -c {PIN} ..."
SHARED_BY_STANDALONE = ("data.py", "flags.py", "job.py", "model.py", "run.py")


def main(folder: Path, standalone: str | None = None) -> None:
    if standalone is None:
        sources = project_files()
        commands = ["python vanilla.py --task=task.py", "sbatch vanilla.sh --task=task.py"]
    else:
        sources = standalone_files(standalone)
        commands = [f"python {standalone}.py"]
        if f"{standalone}.sh" in sources:
            commands.append(f"sbatch {standalone}.sh")

    for name, source in sources.items():
        if make_room(folder / name):
            shutil.copy(source, folder / name)
    if standalone is None and make_room(folder / PIN):
        (folder / PIN).write_text(f"{ABOUT_THE_PIN}\nmultinode=={version('multinode')}\n")
    print("To train:", f"cd {shlex.quote(str(folder))}", *commands, sep="\n  ")


def make_room(target: Path) -> bool:
    """Make the file's folder, and say whether the file may be written. Nothing is ever overwritten."""
    if target.exists() or target.is_symlink():
        print(f"Kept your {target}.")
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    return True


def project_files() -> dict[str, Path]:
    ours = shipped()
    configs = sorted(path for path in (ours / "configs").rglob("*") if path.is_file())
    sources = {str(path.relative_to(ours)): path for path in [*(ours / name for name in SCRIPTS), *configs]}
    return sources | {"task.py": ours / "examples/task.py"}


def standalone_files(script: str) -> dict[str, Path]:
    ours = shipped() / "standalone"
    known = ["single", *sorted(path.stem for path in ours.glob("*.sh"))]
    if script not in known:
        raise InputError(f"--standalone={script} must be one of: {', '.join(known)}")
    names = [f"{script}.py", *SHARED_BY_STANDALONE]
    if script != "single":
        names.append(f"{script}.sh")
    if script.startswith("lightning"):
        names.append("lightning_module.py")
    return {name: ours / name for name in names}
