"""`make gpu`: run every GPU test and benchmark that this machine can, and write one report.

It needs no network and installs nothing. A package that is missing is taken from the wheels that
`make gpu-wheels` has fetched. Each part ends within ten minutes, and the most valuable comes first.
A rehearsal runs the same on the CPU, for as long as that takes.
"""

import argparse
import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
WHEELS = ROOT / ".gpu-wheels"
LIMIT = 550  # seconds for a part
LAST_START = 420  # seconds into a part, after which a test is skipped and not begun
DOCTOR_LIMIT = 120

LIBRARIES, COMPILED = "tests/gpu/test_gpu_libraries.py", "tests/gpu/test_gpu_compiled.py"
STANDALONE, RANKS = "tests/gpu/test_gpu_standalone.py", "tests/gpu/test_gpu_ranks.py"
PYTEST = ["pytest", "-m", "gpu", "--verbose", "--tb=short", "--no-fold-skipped", "-p", "no:cacheprovider"]
# Each part is the arguments of `python -m`. A new file in tests/gpu/ belongs to the first.
PARTS = {
    "tests": [
        *PYTEST,
        "tests/gpu",
        *(f"--ignore={file}" for file in (LIBRARIES, COMPILED, STANDALONE, RANKS)),
    ],
    "ranks": [*PYTEST, RANKS],
    "speed": ["benchmarks.gpu", "--models=124M"],
    "libraries": [*PYTEST, LIBRARIES],
    "compiled": [*PYTEST, COMPILED],
    "standalone": [*PYTEST, STANDALONE],
    "overhead": ["benchmarks.overhead"],
    "speed-large": ["benchmarks.gpu", "--models=1.3B"],
}
NEEDED = ["torch", "fire", "numpy", "psutil", "pyyaml", "safetensors", "tqdm"]
NEEDED_BY_TESTS = ["pytest", "hypothesis"]
OPTIONAL = ["lightning", "transformers", "peft", "scikit-learn", "deepspeed", "fairscale", "horovod"]


class Report:
    """The screen and a file. Each line is written at once, so a part that is cut off keeps its results."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a") as file:
            print(text, file=file)


def main(parts: list[str], rehearse: bool, report: Report, scratch: Path) -> bool:
    """Returns whether every part ran and passed."""
    unpack_missing(WHEELS, scratch)
    sys.path.append(str(scratch))
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{scratch}", "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    env |= {"GPU_REHEARSAL": "1", "CUDA_VISIBLE_DEVICES": ""} if rehearse else {}
    env.pop("CI", None)  # under which a test fails where it would skip

    report.write(f"# make gpu{', rehearsed on the CPU' if rehearse else ''}, {time.ctime()}")
    report.write(", ".join(f"{name} {version(name) or 'missing'}" for name in NEEDED + OPTIONAL))
    if missing := [name for name in NEEDED if not version(name)]:
        report.write(
            f"Skipped everything: {sys.executable} has no {', '.join(missing)}. Run `make install`, or run "
            f"`make gpu-wheels` where there is a network and bring {WHEELS.name}/ along."
        )
        return False
    gpus = count_gpus(env)
    if not gpus and not rehearse:
        report.write("Skipped everything: torch sees no GPU. `make gpu REHEARSE=1` runs it all on the CPU.")
        run(["multinode", "doctor"], env, report, DOCTOR_LIMIT)
        return False
    if gpus < 2:
        report.write(
            "There is one GPU. The part `ranks` shares it over NCCL, and the other jobs have one rank."
        )

    outcomes = {part: run_part(part, rehearse, env, report) for part in parts}
    report.write("\n## Summary")
    for part in PARTS:
        report.write(f"{part}: {outcomes.get(part, 'not asked for')}")
    return all(outcome.startswith("passed") for outcome in outcomes.values())


def run_part(part: str, rehearse: bool, env: dict[str, str], report: Report) -> str:
    report.write(f"\n## {part}")
    command, started = PARTS[part], time.time()
    if command[0] != "pytest":
        command = command + ["--rehearse"] * rehearse
    elif missing := [name for name in NEEDED_BY_TESTS if not version(name)]:
        return f"skipped, for want of {' and '.join(missing)}"
    elif version("pytest-xdist"):  # the models are tiny, so several jobs share a GPU while they start up
        command = [*command, f"--numprocesses={min(8, len(os.sched_getaffinity(0)) // 2)}"]
    if part == next(iter(PARTS)):
        run(["multinode", "doctor"], env, report, DOCTOR_LIMIT)
    if not rehearse:
        env = env | {"GPU_DEADLINE": str(started + LAST_START)}
    status, last_line = run(command, env, report, None if rehearse else started + LIMIT - time.time())
    outcome = "passed" if status == 0 else "KILLED" if status == -signal.SIGKILL else "FAILED"
    return f"{outcome} after {time.time() - started:.0f} s ({last_line.strip('= ')})"


def run(arguments: list[str], env: dict[str, str], report: Report, seconds: float | None) -> tuple[int, str]:
    """Run a module for at most so many seconds. Returns its exit status and its last line."""
    command, line = [sys.executable, "-m", *arguments], ""
    with subprocess.Popen(
        command, cwd=ROOT, env=env, errors="replace", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        timer = threading.Timer(seconds or threading.TIMEOUT_MAX, kill_tree, [process.pid])
        timer.daemon = True
        timer.start()
        for line in process.stdout or []:
            report.write(line := line.rstrip())
        timer.cancel()
    return process.returncode, line


def kill_tree(pid: int) -> None:
    import psutil  # which may have come from the wheels

    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def count_gpus(env: dict[str, str]) -> int:
    code = "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"
    return int(subprocess.check_output([sys.executable, "-c", code], env=env))


def unpack_missing(wheels: Path, target: Path) -> None:
    """A wheel is a zip file, so this needs no pip. What the machine has stays in use."""
    for wheel in wheels.glob("*.whl"):
        if not version(wheel.name.partition("-")[0]):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with tiny benchmarks")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu_report.txt")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"there is no part '{unknown[0]}'. Choose from {', '.join(PARTS)}.")
    if not args.parts:  # single parts add to the report, and a whole run begins it again
        args.report.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        passed = main(args.parts or list(PARTS), args.rehearse, Report(args.report), Path(folder))
    print(f"All this is also in {args.report}.")
    sys.exit(not passed)
