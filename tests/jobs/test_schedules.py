"""Schedules, extending a run, and branching from one."""

import pytest
from harness import beyond, column, steps_saved

from multinode import Task
from multinode.recipe.flags import Flags
from multinode.recipe.schedule import lr_factor

AGAIN = {"resume": True, "accelerator": "cpu"}


@pytest.mark.quick
@pytest.mark.parametrize(
    "schedule, factors",
    [
        ("cosine", [0.5, 1, 0.8828, 0.6, 0.3172, 0.2]),
        ("linear", [0.5, 1, 0.8, 0.6, 0.4, 0.2]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("wsd", [0.5, 1, 1, 1, 0.6, 0.2]),
    ],
)
def test_the_schedules(schedule, factors):
    flags = Flags(schedule=schedule, max_steps=6, warmup_steps=2, min_lr_ratio=0.2, decay_steps=2)
    assert [lr_factor(step, flags, Task()) for step in range(1, 7)] == pytest.approx(factors, abs=1e-4)


@pytest.mark.parametrize("script", ["vanilla", beyond("lightning")])
def test_a_branch_cools_down_as_a_run_of_that_length_would(train, short, run, script):
    flags = short | {"schedule": "wsd", "checkpoint_every": 2, "keep_checkpoints": 0}
    train(script, 1, flags, decay_steps=0).ok()
    train(script, 1, flags, run_name="whole", max_steps=7, decay_steps=3).ok()
    source = {"branch_from": run / "checkpoints/step_4", "accelerator": "cpu"}
    assert "jumps" not in train(script, 2, source, run_name="cool", max_steps=7, strategy="fsdp").ok().log
    for name in ("loss", "lr"):
        assert column(run.parent / "cool", name) == pytest.approx(
            column(run.parent / "whole", name), abs=1e-5
        )
    assert steps_saved(run) == [2, 4, 6, 8]


@pytest.mark.parametrize("script", [beyond("vanilla"), "lightning"])
def test_a_finished_run_is_extended_and_a_jump_is_announced(train, short, run, script):
    train(script, 1, short).ok()
    assert (
        "the learning rate jumps from 3.00e-04 to 1.65e-03" in train(script, 1, AGAIN, max_steps=16).ok().log
    )
    assert len(column(run, "loss")) == 16
