"""Run any script with a fault on one rank: FAULT=kind:rank:step python struck.py script [arguments]

It strikes once, and leaves the file `struck`. `mid_save` kills a rank once it has written its files.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

from multinode.checkpoint import manifest
from multinode.cluster import signals
from multinode.cluster.steps import Steps

KIND, RANK, STEP = os.environ["FAULT"].split(":")
STRUCK, begin_step, fingerprint = Path("struck"), Steps.begin, manifest.fingerprint


def strikes(step):
    if (os.environ["RANK"], str(step)) != (RANK, STEP) or STRUCK.exists():
        return False
    STRUCK.touch()
    return True


def begin_and_strike(steps, step, slow=False):
    if KIND != "mid_save" and strikes(step):
        if KIND == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
        if KIND == "exception":
            raise ValueError("a sample is wrong")
        while not signals.received:
            time.sleep(0.05)
    begin_step(steps, step, slow)


def die_or_fingerprint(file):
    if KIND == "mid_save" and f".step_{STEP}.partial" in file.parts and strikes(STEP):
        os.kill(os.getpid(), signal.SIGKILL)
    return fingerprint(file)


Steps.begin, manifest.fingerprint = begin_and_strike, die_or_fingerprint
del sys.argv[0]
sys.argv[0] = sys.argv[0].removeprefix("--script=")
runpy.run_path(sys.argv[0], run_name="__main__")
