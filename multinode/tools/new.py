"""multinode new: hand out the repository's own files as a starting point."""

import shlex
import sys
from importlib.metadata import version
from pathlib import Path

from multinode.errors import InputError
from multinode.files import shipped

SCRIPTS = ("vanilla.py", "lightning_train.py", "vanilla.sh", "lightning.sh", "submit.sh")
PIN = "constraints.txt"
ABOUT_THE_PIN = f"# These scripts were written for this version. To hold pip to it: pip install -c {PIN} ..."
SHARED_BY_STANDALONE = ("data.py", "flags.py", "job.py", "model.py", "run.py")


def main(folder: Path, standalone: str | None = None, submit: bool = False) -> None:
    if submit:
        template = Path(__file__).with_name("submit.sh").read_text()
        files = {"submit.sh": template.replace("exec PYTHON", f"exec {shlex.quote(sys.executable)}")}
        commands = ["sbatch submit.sh train.py --your=flags"]
    elif standalone is None:
        files = project_files() | {PIN: f"{ABOUT_THE_PIN}\nmultinode=={version('multinode')}\n"}
        commands = ["python vanilla.py --task=task.py", "sbatch vanilla.sh --task=task.py"]
        commands.append("sbatch submit.sh train.py    # for a script that you have")
    else:
        files = standalone_files(standalone)
        commands = [f"python {standalone}.py"]
        if f"{standalone}.sh" in files:
            commands.append(f"sbatch {standalone}.sh")

    for name, text in files.items():
        if make_room(folder / name):
            (folder / name).touch(0o777 if text.startswith("#!") else 0o666)
            (folder / name).write_text(text, "utf-8")
            print(f"Wrote {folder / name}.")
    print("To train:", f"cd {shlex.quote(str(folder))}", *commands, sep="\n  ")


def make_room(target: Path) -> bool:
    """Make the file's folder, and say whether the file may be written. Nothing is ever overwritten."""
    if target.exists() or target.is_symlink():
        print(f"Kept your {target}.")
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    return True


def project_files() -> dict[str, str]:
    ours = shipped()
    configs = sorted(path for path in (ours / "configs").rglob("*") if path.is_file())
    sources = {str(path.relative_to(ours)): path for path in [*(ours / name for name in SCRIPTS), *configs]}
    sources["task.py"] = ours / "examples/task.py"
    return {name: path.read_text("utf-8") for name, path in sources.items()}


def standalone_files(script: str) -> dict[str, str]:
    ours = shipped() / "standalone"
    known = ["single", *sorted(path.stem for path in ours.glob("*.sh"))]
    if script not in known:
        raise InputError(f"--standalone={script} must be one of: {', '.join(known)}")
    names = [f"{script}.py", *SHARED_BY_STANDALONE]
    if script != "single":
        names.append(f"{script}.sh")
    if script.startswith("lightning"):
        names.append("lightning_module.py")
    return {name: (ours / name).read_text("utf-8") for name in names}
