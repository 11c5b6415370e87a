"""BatchNorm keeps one curve: its statistics cover the samples of all data ranks."""

import json

import bare
import pytest
import torch
from harness import HALF, SUPPORT, TASKS, Forked, beyond, column, only

from multinode.checkpoint import load
from multinode.recipe.flags import precedence

FLAGS = {"task": TASKS / "normalized.py", "global_batch_size": 12, "max_steps": 6, "warmup_steps": 2}
FLAGS |= {"lr": 1e-2, "grad_clip": 0.5, "log_every": 1, "eval_every": 3, "accelerator": "cpu"}


def same_state(run, weights, tolerance=1e-5):
    """The same names, weights, running statistics and counts of batches."""
    saved = load.read_weights(run / "checkpoints/step_6")
    torch.testing.assert_close(saved, dict(weights), atol=tolerance, rtol=0)


def is_one_process(run):
    bare.follows(run, FLAGS)
    same_state(run, bare.curve(FLAGS).weights)


def test_a_layer_computes_what_torchs_does_on_the_whole_batch(tmp_path):
    Forked(tmp_path, SUPPORT / "batchnorm_ranks.py", 2, {}).wait().ok()


@pytest.mark.parametrize("script, strategy", only(HALF))
def test_every_strategy_follows_one_process(train, run, script, strategy):
    log = train(script, 2, FLAGS, strategy=strategy, batch_size=6).ok().log
    assert "BatchNorm's statistics cover all 12 samples of a step." in log
    is_one_process(run)


@pytest.mark.vision
@pytest.mark.matrix
def test_timms_layer_keeps_its_activation(train, run):
    train("vanilla", 2, FLAGS, twist="timm", batch_size=6).ok()
    is_one_process(run)


def test_recomputation_counts_a_batch_once_on_any_number_of_ranks(train, run):
    train("vanilla", 1, FLAGS, batch_size=12, activation_checkpointing=True, stop_after=3).ok()
    train("vanilla", 3, FLAGS, batch_size=4, strategy="fsdp", resume=True).ok()
    is_one_process(run)


@pytest.mark.matrix
@pytest.mark.parametrize("ranks, recompute", [(2, False), (2, True), (1, True)])
def test_compiled(start, run, ranks, recompute):
    flags = FLAGS | {"batch_size": 12 // ranks, "compile": True, "activation_checkpointing": recompute}
    start("vanilla", ranks, flags).wait(400).ok()
    is_one_process(run)


@pytest.mark.parametrize(
    "script, strategy",
    [("vanilla", "fsdp"), beyond("lightning", "ddp"), beyond("vanilla", "deepspeed_stage_3")],
)
def test_bf16(train, run, script, strategy):
    train(script, 2, FLAGS, strategy=strategy, batch_size=6, precision="bf16").ok()
    bare.follows(run, FLAGS, loss=3e-2, norm=1e-1)


@pytest.mark.parametrize(
    "ranks, more",
    [
        (4, {"tensor_parallel": 2}),
        beyond(2, {"twist": "unused"}),
        beyond(2, {"strategy": "fsdp"}),
    ],
    ids=str,
)
def test_equal_passes_give_one_curve_under_accumulation_and_in_any_layout(train, tmp_path, ranks, more):
    train("vanilla", 1, FLAGS, batch_size=6, run_name="alone").ok()
    log = train("vanilla", ranks, FLAGS, batch_size=3, **more).ok().log
    assert "statistics cover 6 of a step's 12 samples, because of accumulation." in log
    alone, run = tmp_path / "runs/alone", tmp_path / "runs/run"
    for name in ("loss", "val_loss"):
        assert column(run, name) == pytest.approx(column(alone, name), abs=1e-5, rel=0)
    same_state(run, load.read_weights(alone / "checkpoints/step_6"))


def test_a_run_from_before_the_flag_keeps_each_ranks_own_statistics(train, run, tmp_path):
    train("vanilla", 1, FLAGS, batch_size=6, run_name="halves").ok()  # whose passes are the two ranks'
    train("vanilla", 2, FLAGS, batch_size=6, sync_batchnorm=False, stop_after=3).ok()
    stored = json.loads((run / "flags.json").read_text())
    del stored["sync_batchnorm"]
    (run / "flags.json").write_text(json.dumps(stored))
    assert "because of --sync_batchnorm=false." in train("vanilla", 2, {"resume": True}).ok().log
    assert column(run, "loss") == pytest.approx(column(tmp_path / "runs/halves", "loss"), abs=1e-5, rel=0)
    assert column(run, "loss") != pytest.approx(bare.curve(FLAGS).losses, abs=1e-3)


@pytest.mark.parametrize(
    "twist, words",
    [
        ("branches", "different branches"),
        ("penalty", "create_graph"),
        beyond("scripted", "2.2 is TorchScript"),
        beyond("converted", "torch's SyncBatchNorm"),
    ],
)
def test_what_cannot_be_synchronized_is_refused(train, twist, words):
    train("vanilla", 2, FLAGS, twist=twist).refused(words, "--sync_batchnorm")


@pytest.mark.quick
def test_a_stored_task_with_a_field_of_the_flags_name_keeps_its_statistics_too():
    fields = dict.fromkeys(["sync_batchnorm"])
    stored = {"task": "task.py", "sync_batchnorm": True}
    assert precedence.shadowed(stored, fields) == {"sync_batchnorm": False}
    assert precedence.shadowed(stored | {"multinode.sync_batchnorm": True}, fields) == {
        "sync_batchnorm": True
    }
    assert precedence.shadowed({}, fields) == {}
