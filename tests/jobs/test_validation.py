"""What comes of a validation: the average weights, the best checkpoint, --eval_only and TensorBoard."""

import os

import bare
import pytest
import torch
from harness import PAIRS, SCRIPTS, beyond, column, rows, sample, steps_saved
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from multinode.tools import export

AGAIN = {"resume": True, "accelerator": "cpu"}


AVERAGED = PAIRS + [(script, "deepspeed_stage_3") for script in SCRIPTS]


@pytest.mark.parametrize(
    "script, strategy",
    sample(AVERAGED, lambda *pair: pair in [("vanilla", "fsdp"), ("lightning", "deepspeed_stage_3")]),
)
def test_the_average_is_validated_resumed_and_exported(train, short, run, tmp_path, script, strategy):
    train(script, 2, short, strategy=strategy, ema=0.7, stop_after=5).ok()
    train("vanilla", 3, AGAIN, strategy="deepspeed" if strategy == "ddp" else "ddp").ok()
    bare.follows(run, short)
    expected = bare.curve(short, ema=0.7)
    assert column(run, "val_ema_loss")[-1] == pytest.approx(expected.val_loss, abs=1e-5)
    export.main(run, tmp_path / "weights.safetensors", merge=False)
    torch.testing.assert_close(
        load_file(tmp_path / "weights_ema.safetensors"), expected.weights, atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_best_checkpoint_is_kept_across_a_resume(train, short, run, script):
    # The highest loss is that of the first validation, which no regular save meets.
    flags = short | {
        "keep_best": "val_loss:max",
        "eval_every": 3,
        "checkpoint_every": 2,
        "keep_checkpoints": 1,
    }
    train(script, 2, flags, stop_after=5).ok()
    train(script, 1, AGAIN).ok()
    assert steps_saved(run) == [3, 8] and os.readlink(run / "checkpoints/best") == "step_3"


@pytest.mark.parametrize("script", SCRIPTS)
def test_eval_only_scores_other_data_and_leaves_the_run(train, short, run, tmp_path, script):
    train("vanilla", 1, short, ema=0.5).ok()
    before, only = rows(run), {"eval_only": True, "accelerator": "cpu"}
    train(script, 2, only, strategy="fsdp").ok()
    (tmp_path / "other.txt").write_text("ZQ#" * 200)
    train(script, 1, only, val_data="other.txt").ok()
    same, other = sorted(
        (rows(folder)[0] for folder in run.glob("evaluations/*")), key=lambda row: row["val_loss"]
    )
    assert same == pytest.approx(before[-1], abs=1e-5) and other["val_loss"] > same["val_loss"] + 0.3
    assert (
        rows(run) == before and steps_saved(run) == [8] and not list(run.glob("evaluations/*/checkpoints/*"))
    )


@pytest.mark.parametrize("script", [beyond("vanilla"), "lightning"])
def test_tensorboard_has_the_same_curve(train, short, run, script):
    train(script, 1, short, tensorboard=True).ok()
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column(run, "loss"))
