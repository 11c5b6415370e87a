"""multinode new: hand out the repository's own files as a starting point."""

import shlex
import shutil
from importlib.metadata import version
from pathlib import Path

from multinode.files import PIN, shipped

SCRIPTS = ("vanilla.py", "lightning_train.py", "vanilla.sh", "lightning.sh", "submit.sh")
ABOUT_THE_PIN = f"# These scripts were written for this version. To hold pip to it: pip install -c {PIN} ..."


def main(folder: Path) -> None:
    ours = shipped()
    configs = sorted(path for path in (ours / "configs").rglob("*") if path.is_file())
    sources = {str(path.relative_to(ours)): path for path in [*(ours / name for name in SCRIPTS), *configs]}
    sources["task.py"] = ours / "examples/task.py"
    for name in [*sources, PIN]:
        target = folder / name
        if target.exists() or target.is_symlink():
            print(f"Kept your {target}.")
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if name == PIN:
            target.write_text(f"{ABOUT_THE_PIN}\nmultinode=={version('multinode')}\n")
        else:
            shutil.copy(sources[name], target)
    print(f"To train:\n  cd {shlex.quote(str(folder))}")
    print("  python vanilla.py --task=task.py\n  sbatch vanilla.sh --task=task.py")
