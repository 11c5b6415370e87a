"""A Lightning project with Autosave does what it would in one unbroken run of plain Lightning."""

import re

import pytest
from harness import SUPPORT, Forked, beyond, need_strategy, steps_saved

CASES = ["validation", "no validation", "frequent validation", "early stop", "accumulation"]


@pytest.fixture
def project(tmp_path):
    return lambda ranks=1, **flags: Forked(tmp_path, SUPPORT / "project.py", ranks, flags).wait()


def assert_same(log, unbroken):
    """What was done again after a crash must be the same as the first time, too."""
    ours, theirs = (re.findall(r"^note (\w+) (.*)", text, re.MULTILINE) for text in (log, unbroken))
    ours = list(dict.fromkeys(ours))
    assert [kind for kind, _ in ours] == [kind for kind, _ in theirs], log
    for (_, found), (_, expected) in zip(ours, theirs, strict=True):
        assert list(map(float, found.split())) == pytest.approx(list(map(float, expected.split()))), log
    assert set(re.findall(r"^best .*", log, re.MULTILINE)) == {re.search(r"^best .*", unbroken, re.M)[0]}, log


SAMPLE = [("no validation", "TERM", None), ("early stop", "error", "ddp"), ("validation", "TERM", "ddp")]
EVERY = [(case, fault, ours) for case in CASES for fault in ("TERM", "error") for ours in (None, "ddp")]


@pytest.mark.parametrize("case, fault, strategy", [one if one in SAMPLE else beyond(*one) for one in EVERY])
def test_a_stop_after_every_step_changes_nothing(project, case, fault, strategy):
    unbroken, log = project(case=case, plain=1).ok().log, ""
    last = int(re.search(r"after (\d+)", unbroken)[1])
    for step in range(1, last):
        log += project(case=case, strategy=strategy, fault=f"{fault}:{step + (fault == 'error')}").log
    log += project(case=case, strategy=strategy).ok().log
    again = project(case=case, strategy=strategy).ok().log
    assert "note" not in again and f"Finished at step {last}" in again, again
    assert_same(log + again, unbroken)


def test_a_hook_that_stacks_the_epochs_outputs_does_not_prevent_a_resume(project):
    project(case="outputs", epochs=1).ok()
    log = project(case="outputs").ok().log
    assert log.count("Warning: Module.on_train_epoch_end() is left out") == 1 and "Finished at step 9" in log


def test_the_learning_rate_finders_steps_are_not_saved(project, run):
    assert "Finished at step 9" in project(case="finder").ok().log and steps_saved(run) == [8, 9]


@pytest.mark.parametrize("case", ["validation", beyond("no validation")])
def test_a_finished_run_goes_on_with_more_epochs_on_more_ranks(project, case):
    log = re.sub(r"best .*", "", project(case=case, epochs=2).ok().log) + project(2, case=case).ok().log
    assert_same(log, project(case=case, plain=1).ok().log)


@pytest.mark.parametrize(
    "case, strategy, message",
    [
        ("unfreezing", "ddp", "BackboneFinetuning adds parameter groups"),
        ("averaging", "fsdp", "EMAWeightAveraging copies the model"),
        beyond("averaging", "deepspeed_stage_3", "EMAWeightAveraging copies the model"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_training(project, case, strategy, message):
    need_strategy(strategy)
    assert "note" not in project(2, case=case, strategy=strategy).refused(message).log
