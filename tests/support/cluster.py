"""Drive tests/support/minicluster: a real Slurm whose nodes have networks and hostnames of their own."""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

import psutil
from harness import ROOT, SCRIPTS, Command, Job, need_strategy, wait_for, words

MINICLUSTER = Path(__file__).parent / "minicluster"
SBATCH_FILES = {"vanilla": ROOT / "vanilla.sh", "lightning": ROOT / "lightning.sh"}
ONE_EACH = "--gpus-per-node=1 --ntasks-per-node=1"  # one rank on each node


class Cluster:
    def __init__(self, folder, home):
        self.folder, self.home = folder, home

    def start(self, *command, on="login", env=None):
        return Command(
            self.folder, [MINICLUSTER, "on", on, *command], {"MINICLUSTER_DIR": self.home, **(env or {})}
        )

    def ask(self, *command, on="login"):
        return self.start(*command, on=on).wait().ok().log.strip()

    def crash(self, node):
        """Cut the node off, and kill all that runs on it but its slurmd."""
        self.ask("ip", "link", "set", "eno1np0", "down", on=node)
        slurmd = int((self.home / node / "pid").read_text())
        network = os.readlink(f"/proc/{slurmd}/ns/net")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if process.pid != slurmd and os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    process.kill()

    def with_header(self, script, *options):
        """A project in a path with spaces, whose sbatch script asks for its GPUs and tasks in this way."""
        project = self.folder / "my project"
        shutil.copytree(ROOT / "configs", project / "configs", dirs_exist_ok=True)
        shutil.copy(SCRIPTS[script], project)
        header = "".join(f"#SBATCH {option}\n" for option in options)
        text = re.sub(r"(#SBATCH --(nodes|\w+-per-\w+)=.*\n)+", header, SBATCH_FILES[script].read_text())
        (project / SBATCH_FILES[script].name).write_text(text)
        return project / SBATCH_FILES[script].name

    def drain(self, seconds=300):
        """Wait for every job. Returns all their logs."""
        wait_for(lambda: time.sleep(0.5) or not self.ask("squeue", "--noheader"), seconds)
        return "".join(path.read_text() for path in sorted(self.folder.glob("slurm-*.out")))

    def salloc(self, options, lines, env=None):
        return self.start("salloc", *options.split(), "bash", "-ec", lines, env=env)

    def sbatch(self, script, options, flags, env=None, program=None):
        need_strategy(flags.get("strategy", "auto"))
        arguments = [
            *options.split(),
            SBATCH_FILES.get(script, script),
            *filter(None, [program]),
            *words(flags),
        ]
        return Batch(self, arguments, env)


class Batch(Job):
    def __init__(self, cluster, arguments, env):
        submission = cluster.start("sbatch", "--parsable", *arguments, env=env)
        assert submission.process.wait() == 0, submission.log
        self.cluster, self.tag, self.id = cluster, submission.tag, submission.log.split()[-1]
        self.path, self.earlier = cluster.folder / f"slurm-{self.id}.out", submission.earlier

    @property
    def log(self):
        return super().log if self.path.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.cluster.ask("scontrol", "show", "job", self.id))[1]

    def status(self):
        completions = self.cluster.home / "jobcomp.log"
        ends = re.findall(
            rf"JobId={self.id} .*JobState=(\w+).* ExitCode=(\d+):(\d+)", completions.read_text()
        )
        if ends and ends[-1][0] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"):
            return int(ends[-1][1]) or int(ends[-1][2])
