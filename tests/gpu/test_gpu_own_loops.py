"""Other people's loops go on with the GPU's random numbers after a stop."""

import re
import sys

import pytest
from harness import ROOT, SUPPORT

pytestmark = pytest.mark.gpu
SCRIPTS = [ROOT / "examples/own_epochs.py", ROOT / "examples/own_accelerate.py", SUPPORT / "own_trainer.py"]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_dropout_goes_on_after_a_stop(shell, held, accelerator, script):
    def start(folder, step):
        flags = [f"--folder={folder}", f"--accelerator={accelerator}", "--devices=1"]
        return shell(sys.executable, SUPPORT / "struck.py", script, *flags, env={"FAULT": f"hold:0:{step}"})

    def losses(log):
        return [float(loss) for loss in re.findall(r"^(?:step|result) .*loss:? (\S+)", log, re.MULTILINE)]

    unbroken, stopped = start("unbroken", 0), start("stopped", 6)
    held()
    stopped.process.terminate()
    log = stopped.wait().ok().log
    assert "Stopped at step 6, saved" in log
    expected = losses(unbroken.wait().ok().log)
    assert expected and losses(log + start("stopped", 0).wait().ok().log) == pytest.approx(expected, abs=1e-5)
