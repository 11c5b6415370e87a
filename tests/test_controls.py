"""The everyday controls: schedules, branches, the best checkpoint, EMA, metrics and sampling."""

import os
import sys

import bare
import pytest
import torch
from harness import PAIRS, SCRIPTS, TASKS, beyond, rows, sample, steps_saved
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from multinode import Task
from multinode.errors import InputError
from multinode.recipe import settings
from multinode.recipe.flags import COMMON, Flags
from multinode.recipe.schedule import lr_factor
from multinode.tools import export, generate

AGAIN = {"resume": True, "accelerator": "cpu"}


@pytest.fixture
def short(tiny):
    return tiny | {"max_steps": 8, "warmup_steps": 2, "eval_every": 4}


@pytest.fixture
def pairs(short):
    kept = {
        name: short[name] for name in short if name not in ("data", "layers", "heads", "width", "seq_len")
    }
    return kept | {"task": TASKS / "contrastive.py", "grad_clip": 0.01, "warmup_steps": None}


def column(run, name):
    return [row[name] for row in rows(run) if name in row]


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


@pytest.mark.parametrize("script", ["vanilla", "lightning"])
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


@pytest.mark.parametrize(
    "script, strategy", sample(PAIRS, lambda *pair: pair in [("vanilla", "deepspeed"), ("lightning", "fsdp")])
)
def test_a_tasks_hooks_give_one_curve_and_exact_metrics(train, pairs, run, script, strategy):
    train("vanilla", 1, pairs, run_name="alone", batch_size=24).ok()
    train(script, 3, pairs, strategy=strategy, batch_size=8).ok()
    for name in ("loss", "grad_norm", "lr", "length", "val_loss", "val_f1", "val_auroc"):
        assert column(run, name) == pytest.approx(column(run.parent / "alone", name), abs=1e-5) != []
    assert column(run, "lr")[:2] == pytest.approx([3e-3, 1.5e-3])

    from sklearn.metrics import f1_score, roc_auc_score

    export.main(run, run / "weights.safetensors", merge=False)
    task = settings.read([f"--task={pairs['task']}"]).task
    (model := task.build_model()).load_state_dict(load_file(run / "weights.safetensors"))
    scores, labels = task.predictions(model, task.collate(task.datasets()[1]))
    expected = f1_score(labels, scores > 0.5), roc_auc_score(labels, scores.detach())
    assert (column(run, "val_f1")[-1], column(run, "val_auroc")[-1]) == pytest.approx(expected)
    assert not model["frozen_by_its_rate"].weight.ne(1).any()


def test_a_loss_over_the_global_batch_refuses_accumulation(train, pairs):
    train("vanilla", 2, pairs, batch_size=6).refused("cannot accumulate", "--batch_size=12")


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


def test_the_tools_serve_a_model_of_bytes_without_the_extras(train, shell, tiny, run):
    train("vanilla", 1, tiny, max_steps=5).ok()
    code = f"""if True:
        import importlib, pkgutil, sys
        extras = "transformers peft datasets pyarrow torchdata matplotlib PIL sklearn deepspeed fairscale"
        sys.modules.update(dict.fromkeys(extras.split()))
        from multinode import tools
        for tool in pkgutil.iter_modules(tools.__path__):
            importlib.import_module("multinode.tools." + tool.name)
        sys.argv[1:] = ["generate", {str(run)!r}, "--prompt=the queue", "--tokens=3"]
        tools.main()
    """
    assert shell(sys.executable, "-c", code).wait().ok().log.startswith("the queue")


def test_generate_continues_what_the_model_has_learnt(train, tiny, run, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("one two three. " * 200)
    train("vanilla", 1, tiny, data="text.txt", max_steps=200, lr=1e-2, weight_decay=0, eval_every=0).ok()
    options = {"top_k": 0, "seed": 0, "chat": False, "tokenizer": None}
    generate.main(run, "one tw", tokens=24, temperature=0, **options)
    assert capsys.readouterr().out == "one two three. one two three. \n"
    with pytest.raises(InputError, match="chat template"):
        generate.main(run, "one", tokens=1, temperature=1, **options | {"chat": True})

    before = os.umask(0o027)
    export.main(run, tmp_path / "weights.safetensors", merge=False)
    os.umask(before)
    assert (tmp_path / "weights.safetensors").stat().st_mode & 0o777 == 0o640


@pytest.mark.quick
def test_the_common_flags_fit_the_first_screen_of_help(python):
    lines = python("vanilla", {}, "--help").wait().ok().log.splitlines()
    assert all(flag in "\n".join(lines[:24]) for flag in COMMON) and max(map(len, lines[:20])) <= 80
    assert {"What to train:", "Where and how:"} <= set(lines)


@pytest.mark.quick
@pytest.mark.parametrize(
    "flags, phrase",
    [
        ({"decay_steps": 2}, "only to --schedule=wsd"),
        ({"keep_best": "val_score"}, "which way is better"),
        ({"keep_best": "val_accuracy"}, "there is no val_accuracy"),
        ({"eval_only": True}, "--eval_only needs"),
        ({"branch_from": "nowhere"}, "neither a run folder"),
        ({"reshard_every": "step", "strategy": "ddp"}, "applies to fsdp"),
    ],
)
def test_a_control_that_cannot_work_is_refused_before_training(train, short, flags, phrase):
    assert "step 1/" not in train("vanilla", 1, short | flags).refused(phrase).log
