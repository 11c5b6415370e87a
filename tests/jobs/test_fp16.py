"""fp16 with dynamic loss scaling, and steps that are skipped."""

import json

import bare
import pytest
from harness import HALF, OTHER_HALF, PAIRS, SCRIPTS, TASKS, beyond, only, rows, sample

EVERY = PAIRS + [
    (script, f"deepspeed_stage_{stage}") for script in SCRIPTS for stage in ("1", "3", "2_offload")
]


@pytest.fixture
def short(tiny):
    return tiny | {"max_steps": 8, "warmup_steps": 2, "task": TASKS / "faulty.py"}


def trained(run, name):
    return [row[name] for row in rows(run) if "loss" in row]


@pytest.mark.parametrize("script, strategy", only(HALF, EVERY))
def test_fp16_computes_in_fp16_near_the_curve(train, short, run, tmp_path, script, strategy):
    flags = short | {"task": TASKS / "observed.py"}
    train(script, 2, flags, strategy=strategy, precision="fp16").ok()
    assert json.loads((tmp_path / "seen_0.json").read_text())["dtypes"] == ["torch.float16"]
    assert trained(run, "loss_scale") == [2**16] * 8
    bare.follows(run, short, loss=2e-3, norm=2e-2)


@pytest.mark.parametrize("script, strategy", only(OTHER_HALF, EVERY))
def test_an_overflow_on_one_rank_skips_the_step_and_the_scale_survives(train, short, run, script, strategy):
    flags = short | {"precision": "fp16"}
    train(script, 2, flags, strategy=strategy, stop_after=5, env={"FAULT": "nan_gradient:1:5"}).ok()
    other = "ddp" if strategy != "ddp" else "deepspeed"
    train("vanilla", 3, {"resume": True, "accelerator": "cpu"}, strategy=other).ok()
    assert trained(run, "loss_scale") == [2**16] * 2 + [2**15] * 6
    assert trained(run, "skipped") == [0] * 2 + [1] * 6
    assert trained(run, "loss") == pytest.approx(bare.curve(short, skip=3).losses, abs=2e-3)


@pytest.mark.parametrize("axis", ["pipeline", beyond("tensor"), beyond("context")])
def test_fp16_goes_with_a_split_model(train, short, run, axis):
    flags = short | {"task": None}
    train("vanilla", 2, flags | {f"{axis}_parallel": 2}, precision="fp16").ok()
    bare.follows(run, flags, loss=2e-3, norm=2e-2)


@pytest.mark.parametrize(
    "script, strategy",
    sample(EVERY, lambda *pair: pair in [("vanilla", "deepspeed_stage_3"), ("lightning", "ddp")]),
)
def test_a_bad_step_is_skipped_on_all_ranks_and_names_its_samples(train, short, run, script, strategy):
    log = train(script, 2, short, strategy=strategy, skip_bad_steps=1, env={"FAULT": "nan:1:5"}).ok().log
    losses, expected = trained(run, "loss"), bare.curve(short, skip=3)
    assert losses.pop(2) is None and losses == pytest.approx(
        expected.losses[:2] + expected.losses[3:], abs=1e-5
    )
    skipped = json.loads((run / "skipped.jsonl").read_text())
    assert skipped["samples"] == sorted(set(expected.samples[2])) and skipped["ranks"] == [1]
    assert f"had the samples {skipped['suspects'][0]}, " in log and trained(run, "skipped")[-1] == 1


def test_too_many_bad_steps_in_a_row_end_the_job(train, short):
    result = train("vanilla", 2, short, skip_bad_steps=2, env={"FAULT": "always_nan:1:5"})
    result.failed("not finite at step 5", "3 in a row")
