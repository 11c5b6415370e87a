"""The Python that runs an unchanged script: ours, another one, or an image's. It needs nothing of ours."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from multinode.cluster.watch import probe
from multinode.errors import InputError
from multinode.files import shipped

STARTUP = Path(probe.__file__).with_name("startup")  # its sitecustomize.py starts the probe
VERSIONS = """
import sys
sys.path = [folder for folder in sys.path if folder]
if sys.version_info < (3, 9):
    sys.exit("it is Python %d.%d, and the script needs 3.9 or later to be watched" % sys.version_info[:2])
import contextlib, importlib.metadata, json, platform
found = {"python": platform.python_version()}
for name in sys.argv[1:]:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found[name] = importlib.metadata.version(name)
print(json.dumps(found))
"""


class Python(NamedTuple):
    path: str  # in an image, "" stands for the one on its PATH
    image: str = ""
    script: str = ""  # the file whose folder an image must see

    def __str__(self) -> str:
        return f"{self.path or 'the Python'} in {self.image}" if self.image else self.path

    @property
    def is_ours(self) -> bool:
        return self.path == sys.executable and not self.image

    def command(
        self, arguments: Sequence[str], variables: Mapping[str, str] = {}, probed: bool = False
    ) -> tuple[list[str], dict[str, str]]:
        """The command and the environment that run `python ARGUMENTS` with these further variables."""
        env = {**os.environ, **variables}
        if self.image:
            # An image may set any variable as it starts, so ours are set again inside it.
            lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
            lines += [f"export PYTHONPATH={shlex.quote(str(STARTUP))}${{PYTHONPATH:+:$PYTHONPATH}}"] * probed
            python = shlex.quote(self.path) if self.path else '"$(command -v python || echo python3)"'
            inside = ["sh", "-c", "\n".join([*lines, f'exec {python} "$@"']), "python", *arguments]
            folders = [STARTUP.parent, *[Path(self.script).absolute().parent] * os.path.isfile(self.script)]
            binds = [f"--bind={folder}" for folder in folders]
            return ["bash", str(shipped() / "configs/container.sh"), *binds, *inside], env
        if probed:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), env.get("PYTHONPATH")]))
        if not self.is_ours and (folder := os.path.dirname(self.path)) not in ("/usr/bin", "/bin"):
            env["PATH"] = folder + os.pathsep + env.get("PATH", os.defpath)  # for the programs that it starts
        return [self.path, *arguments], env

    def ask(self, code: str, *arguments: str) -> dict[str, str]:
        """Run code whose last line of output is JSON. A ValueError has its last line of errors."""
        command, env = self.command(["-c", code, *arguments])
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        except OSError as error:
            raise ValueError(error.strerror) from None
        answer = done.stdout.strip().rpartition("\n")[2]
        if done.returncode or not answer.startswith("{"):
            problem = done.stderr.strip().rpartition("\n")[2].removeprefix("multinode: ").rstrip(".")
            raise ValueError(problem or "it does not answer as a Python would")
        return dict(json.loads(answer))

    def versions(self, packages: Sequence[str]) -> dict[str, str]:
        try:
            return self.ask(VERSIONS, *packages)
        except ValueError as error:
            raise InputError(f"cannot run {self} on {socket.gethostname()}: {error}.") from None


def find(given: str | None, script: str) -> Python:
    if os.environ.get("MULTINODE_IMAGE") and "MULTINODE_RELAY" not in os.environ:  # not yet inside that image
        return Python(given or "", os.environ["MULTINODE_IMAGE"], script)
    if given is None:
        return Python(sys.executable)
    if not (path := shutil.which(os.path.expanduser(given))):
        raise InputError(
            f"--python={given} is no program on {socket.gethostname()}. Name the Python itself, as in "
            "--python=path/to/env/bin/python."
        )
    return Python(os.path.abspath(path))  # a virtual environment's Python is a link, which must be kept
