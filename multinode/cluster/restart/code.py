"""Keep a copy of the code that a job started with, so that its restarts and requeues run the same.

`python -m multinode.cluster.restart.code ARGUMENTS` is `python ARGUMENTS`, but runs the copy if there is one.
docs/checkpoints.md describes the folder.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from multinode.cluster import records, slurm
from multinode.cluster.restart import imports
from multinode.files import KEPT_CODE, cache_folder, replacing, writing

LARGEST_FILE, LARGEST_COPY = 2**20, 20 * 2**20  # bytes; a larger Python file is taken to be data
MOST_COPIES = 10  # per run folder
SECRET_NAME = re.compile(r"secrets|credential|password|api_?key", re.IGNORECASE)
SECRET_HINT = re.compile(rb"begin |hf_|ghp_|sk-|akia|wandb_v1_|://|key|secret|token|passw")
SECRET_TEXT = re.compile(
    rb"BEGIN [A-Z ]*PRIVATE KEY|\b(hf_|ghp_|sk-(\w+-)*|AKIA|wandb_v1_)[A-Za-z0-9]{16}|://\w+:[^\s/@{$]+@"
    rb"|(?i:key|secret|token)\W{0,4}([=:,] *[\"']|: +(?=\S+\s*$))[\w+/-]*?(?=[A-Za-z]*\d)[A-Za-z0-9]{20}"
    rb"|(?i:passw(or)?d)\W{0,4}[=:] *[\"'][^\"'\s]",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Snapshot:
    """The files as they were when the job started, in memory."""

    script: Path | None  # the script that the command line names
    wrapped: Path | None  # the inner script, if `script` is a wrapper such as a profiler
    modules: dict[str, Path]
    contents: dict[Path, bytes]  # the script and the task first
    commit: str | None
    folders: set[str]  # sys.path at the time of the snapshot; the script may add to it later


def take(files: Iterable[Path]) -> Snapshot:
    scripts = running_scripts()
    named = [file.absolute() for file in [*scripts, Path(sys.argv[0]), *files] if file.is_file()]
    loaded = imports.loaded()  # imported modules come first, in case the size limit leaves some files out
    # A package that pip has installed as editable need not be in a folder of sys.path.
    homes = [
        str(file.parents[1]) for name, file in loaded.items() if "." not in name and file.stem == "__init__"
    ]
    modules = loaded | imports.importable([*sys.path, *homes]) | loaded
    commit = git_commit(named[0].parent) if named else None
    script, wrapped = scripts[0] if scripts else None, scripts[-1] if scripts[1:] else None
    return Snapshot(script, wrapped, modules, read([*named, *modules.values()]), commit, set(sys.path))


def running_scripts() -> list[Path]:
    """The files that run as __main__, the outermost first. `python -c` has none."""
    scopes = [frame.f_globals for frame, _ in traceback.walk_stack(None)][::-1] + [
        vars(sys.modules["__main__"])
    ]
    files = [
        scope.get("__file__") for scope in scopes if scope.get("__name__") in ("__main__", "__mp_main__")
    ]
    return list(dict.fromkeys(Path(file).absolute() for file in files if file))


def read(files: Iterable[Path]) -> dict[Path, bytes]:
    contents = {}
    for file in files:
        with contextlib.suppress(OSError):
            contents[file] = file.read_bytes()
    return contents


def git_commit(folder: Path) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            ["git", "rev-parse", "HEAD"], cwd=folder, text=True, stderr=subprocess.DEVNULL, timeout=10
        ).strip()
    return None


def keep(source: Snapshot, run: Path, agents: Iterable[str]) -> list[str]:
    """Write the copy, unless the run has the same already. Returns what to tell the user."""
    if KEPT_CODE in os.environ:
        return [f"Running the code that this job started with, from {os.environ[KEPT_CODE]}."]
    later = imports.importable(set(sys.path) - source.folders) | imports.loaded()
    contents = source.contents | read(set(later.values()) - source.contents.keys())
    source = replace(source, modules=source.modules | later, contents=contents)
    record = describe(source)
    numbers = sorted(int(path.name) for path in run.glob("code/*") if path.name.isdecimal())
    folder = run / "code" / str(max(numbers, default=0))
    before = read_record(folder)
    notes = differences(before, record, folder) if before else []
    if record != before:
        folder = folder.with_name(str(int(folder.name) + 1))
        write(source, record, folder)
        for number in numbers[1 : -(MOST_COPIES - 2)]:  # the run's first copy is never deleted
            shutil.rmtree(folder.with_name(str(number)), ignore_errors=True)
        if left_out := [file for file, about in record["files"].items() if not about["copy"]]:
            notes.append(
                f"The run keeps no copy of {imports.listed(left_out)}, for its size or since it may hold a "
                "secret. If that changes and the script uses it, this job cannot restart or requeue."
            )
    try:
        for starter in starters(agents, restarted_only=False):
            remember(pointer(starter, sys.orig_argv[1:]), folder)
    except OSError as error:
        notes.append(
            f"Warning: a restart or a requeue would run today's files and not the copy, since "
            f"{error.filename} cannot be written. Set MULTINODE_CACHE to a folder that can."
        )
    return notes


def describe(source: Snapshot) -> dict[str, Any]:
    """The contents of code.json. A file that is not copied is recorded only by its checksum."""
    root = Path(os.path.commonpath([file.parent for file in source.contents] or [Path("/")]))
    files, room = {}, LARGEST_COPY
    for file, content in source.contents.items():
        fits = len(content) <= min(LARGEST_FILE, room)
        copied = fits and not SECRET_NAME.search(file.name) and not holds_secret(content)
        room -= len(content) * copied
        # The leading / keeps ".." from leading out of the folder.
        name = os.path.normpath(f"/{os.path.relpath(file, root)}")
        files[str(file)] = {"sha256": checksum(content), "copy": f"files{name}" if copied else None}
    modules = {name: str(file) for name, file in sorted(source.modules.items()) if file in source.contents}
    return {
        "commit": source.commit,
        "script": source.script and str(source.script),
        "wrapped": source.wrapped and str(source.wrapped),
        "modules": modules,
        "files": files,
    }


def holds_secret(content: bytes) -> bool:
    """The whole pattern is slow, so it is tried only at the words that could begin a match."""
    hints = SECRET_HINT.finditer(content.lower())
    return any(SECRET_TEXT.match(content, hint.start()) for hint in hints)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_record(folder: Path) -> dict[str, Any]:
    # The copy may belong to a colleague who began the run, and be unreadable.
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((folder / "code.json").read_text()))
    return {}


def write(source: Snapshot, record: dict[str, Any], folder: Path) -> None:
    partial = folder.with_name(".partial")
    with writing(folder):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(mode=0o700, parents=True)  # the run folder may be open to more people than the code is
        for file, content in source.contents.items():
            if name := record["files"][str(file)]["copy"]:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(content)
        shutil.copyfile(Path(__file__).with_name("replay.py"), partial / "__main__.py")
        (partial / "code.json").write_text(json.dumps(record, indent=1))
        partial.rename(folder)


def differences(before: dict[str, Any], now: dict[str, Any], folder: Path) -> list[str]:
    def by_name(record: dict[str, Any]) -> dict[str, tuple[str, str]]:
        """Key the files by module name and not by path, since the project may have moved."""
        names = {file: name for name, file in record["modules"].items()}
        return {
            names.get(file, Path(file).name): (file, about["sha256"])
            for file, about in record["files"].items()
        }

    old = by_name(before)
    changed = [
        file for name, (file, digest) in by_name(now).items() if name in old and old[name][1] != digest
    ]
    if not changed:
        return []
    commit = f", at commit {before['commit'][:12]}" if before["commit"] else ""
    return [
        f"Changed: the code differs from the last job's in {imports.listed(changed)}. "
        f"That job's is in {folder}{commit}."
    ]


def pointer(starter: str, arguments: list[str]) -> Path:
    """The file that holds the path of a command's copy. `starter` is one of the names from starters()."""
    folder = Path(os.environ[records.FOLDER]) if starter == "supervisor" else cache_folder() / "started"
    return folder / f"code_{checksum(repr([starter, os.getcwd(), arguments]).encode())[:32]}"


def starters(agents: Iterable[str], restarted_only: bool) -> list[str]:
    """Names for whatever may restart this command: torchrun, the Slurm job or multinode's restart loop.

    A batch job may run the same command twice, and the second run is not a restart. So with `restarted_only`,
    the job and the loop are left out until a restart has really happened.
    """
    names = [agent for agent in agents if agent and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))]
    if restarted_only and not slurm.restarted() and not records.count():
        return names
    if slurm.in_batch_job():
        return [*names, f"{os.environ.get('SLURM_CLUSTER_NAME')} {slurm.this_job()}"]
    return [*names, "supervisor"] if records.supervised() else names


def remember(file: Path, copy: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as partial:
        partial.write_bytes(os.fsencode(copy.absolute()))
    for old in file.parent.glob("code_*"):
        with contextlib.suppress(FileNotFoundError):  # another job may be clearing up too
            if time.time() - old.stat().st_mtime > 365 * 86400:
                old.unlink()


def find_copy(arguments: list[str]) -> Path | None:
    """The copy that this same command made, before it was restarted or requeued."""
    for starter in starters([records.torchrun_agent()], restarted_only=True):
        if os.path.exists(file := pointer(starter, arguments)):
            copy = Path(os.fsdecode(file.read_bytes()))
            return copy if read_record(copy).get("script") else None
    return None


def arguments_as_started(arguments: list[str]) -> list[str]:
    """Python's arguments, with the copy in place of the script or of `-m module`, if there is one."""
    if not (copy := find_copy(arguments)):
        return arguments
    place = 0
    while arguments[place].startswith("-") and arguments[place] not in ("-m", "-c", "-"):
        place += 2 if arguments[place] in ("-W", "-X") else 1
    return (
        arguments if arguments[place] in ("-c", "-") else [*arguments[:place], str(copy), *arguments[place:]]
    )


def run_as_started() -> None:
    """Re-execute from the copy if the files have changed. Only multinode's launchers start from the copy."""
    arguments = sys.orig_argv[1:]
    if KEPT_CODE in os.environ or not (copy := find_copy(arguments)):
        return
    files = read_record(copy)["files"]
    today = {str(file): checksum(content) for file, content in read(map(Path, files)).items()}
    again = arguments_as_started(arguments)
    if again != arguments and today != {file: about["sha256"] for file, about in files.items()}:
        sys.stdout.flush()
        os.execv(sys.executable, [sys.executable, *again])


if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, *arguments_as_started(sys.argv[1:])])
