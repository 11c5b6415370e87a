"""Ranks that run the same layers in another order follow the curve, or are stopped before a save."""

import json

import bare
import pytest
from harness import EVERY, TASKS, beyond, column, only, steps_saved

FLAGS = {"task": TASKS / "ordered.py", "global_batch_size": 12, "max_steps": 6, "warmup_steps": 2, "lr": 0.01}
FLAGS |= {"grad_clip": 0.2, "log_every": 1, "accelerator": "cpu"}
IN_STEP_3 = {"FROM_PASS": 5}
UNAFFECTED = ("ddp", "horovod", "deepspeed_stage_1")
# FSDP and ZeRO-2 would train on, and ZeRO-3 and FairScale would hang.
CHOSEN = [("lightning", "fsdp"), ("vanilla", "deepspeed"), ("vanilla", "deepspeed_stage_1")]
CHOSEN += [("vanilla", "deepspeed_stage_3"), ("lightning", "fairscale")]


def stopped(result, run, way_out="--strategy=ddp"):
    result.refused("step 3", ".layers.0", ".layers.1", way_out)
    assert steps_saved(run) == [1, 2] and len(column(run, "loss")) == 2


def zero_file(folder, **settings):
    (folder / "zero.json").write_text(json.dumps({"zero_optimization": settings}))
    return {"strategy": "deepspeed", "deepspeed_config": folder / "zero.json"}


@pytest.mark.parametrize("script, strategy", only(CHOSEN, EVERY))
@pytest.mark.newest
def test_another_order_on_one_rank(train, run, script, strategy):
    result = train(script, 2, FLAGS, IN_STEP_3, strategy=strategy, checkpoint_every=1)
    if strategy in UNAFFECTED:
        result.ok()
        bare.follows(run, FLAGS)
    else:
        stopped(result, run)


@pytest.mark.parametrize(
    "ranks, more, way_out",
    [
        (2, {"twist": "frozen", "strategy": "fsdp"}, "--strategy=ddp"),
        (2, {"twist": "norms", "strategy": "ddp"}, "--sync_batchnorm=false"),
        beyond(2, {"twist": "frozen", "strategy": "deepspeed_stage_3"}, "--strategy=ddp"),
        beyond(2, {"twist": "unequal", "strategy": "deepspeed"}, "--strategy=ddp"),
        beyond(3, {"strategy": "fairscale"}, "--strategy=ddp"),
    ],
    ids=str,
)
def test_other_layers_that_communicate(train, run, ranks, more, way_out):
    stopped(train("vanilla", ranks, FLAGS, IN_STEP_3, checkpoint_every=1, **more), run, way_out)


@pytest.mark.matrix
def test_stage_1_is_affected_if_it_sends_during_the_backward_pass(train, run, tmp_path):
    flags = FLAGS | zero_file(tmp_path, stage=1, overlap_comm=True)
    stopped(train("vanilla", 2, flags, IN_STEP_3, checkpoint_every=1), run)


@pytest.mark.parametrize("script", ["vanilla", beyond("lightning")])
def test_a_validation_in_another_order_is_not_logged(train, run, script):
    train(script, 2, FLAGS, strategy="fsdp", twist="validation").refused(".layers.0", ".layers.1")
    assert not column(run, "val_loss")


@pytest.mark.parametrize("twist", ["all_ranks", "one_block", beyond("leaf")])
def test_an_order_that_does_no_harm_is_left_alone(train, run, tmp_path, twist):
    more = {"strategy": "fsdp"}
    if twist == "leaf":
        more = zero_file(tmp_path, stage=3, leaf_module={"classes": ["Pair"]})
    train("vanilla", 2, FLAGS, IN_STEP_3, twist=twist, **more).ok()
    bare.follows(run, FLAGS)


@pytest.mark.parametrize(
    "script, strategy", only([("vanilla", "fsdp")], [pair for pair in EVERY if "stage_3" not in pair[1]])
)
def test_a_parameter_that_one_rank_first_leaves_out_in_step_3(train, run, script, strategy):
    result = train(script, 2, FLAGS, IN_STEP_3, strategy=strategy, twist="late_unused", checkpoint_every=1)
    result.refused("on 2 of", "unused_parameters")
    assert 3 not in steps_saved(run)
