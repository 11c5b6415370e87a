"""Optimizers other than our AdamW, where each rank holds a slice of every weight."""

import bare
import pytest
from harness import SCRIPTS, TASKS, sample

CASES = [
    (script, strategy, kind)
    for script in SCRIPTS
    for strategy in ("fsdp", "deepspeed", "deepspeed_stage_3")
    for kind in ("Shrinking", "Adagrad", "ASGD")
]
CHOSEN = [("vanilla", "fsdp", "Adagrad"), ("lightning", "fsdp", "Shrinking")]


@pytest.mark.parametrize("script, strategy, kind", sample(CASES, lambda *case: case in CHOSEN))
def test_an_elementwise_optimizer_resumes_on_the_curve(train, short, run, script, strategy, kind):
    flags = short | {"task": TASKS / "optimizers.py", "kind": kind}
    train(script, 2, flags, strategy=strategy, stop_after=3).ok()
    train(script, 3, flags, resume=True).ok()
    bare.follows(run, flags)
