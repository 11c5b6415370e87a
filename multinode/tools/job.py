"""multinode job: the last line of the submit.sh that `multinode new --submit` writes."""

import os
import sys
from typing import NoReturn

from multinode.files import shipped


def main(file: str, words: list[str]) -> NoReturn:
    env = os.environ | {"MULTINODE_LAUNCHER": sys.executable, "MULTINODE_SBATCH_FILE": file}
    os.execvpe("bash", ["bash", str(shipped() / "submit.sh"), *words], env)
