"""--deepspeed_config takes the file that a user has already."""

import json

import bare
import pytest
from harness import ROOT, need_strategy, rows

from multinode import InputError
from multinode.recipe.flags import checks, deepspeed_json, precedence

HUGGING_FACE = {
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def adopt(tmp_path, text, *argv):
    need_strategy("deepspeed")
    (tmp_path / "zero.json").write_text(text)
    chosen = precedence.read([f"--deepspeed_config={tmp_path / 'zero.json'}", *argv])
    chosen = checks.fit_to_ranks(chosen, 2)
    return chosen.flags


def test_a_file_from_hugging_face_saved_on_windows_trains_and_resumes(train, tiny, run, tmp_path):
    path = tmp_path / "ZERO.JSON"
    path.write_text(json.dumps(HUGGING_FACE, indent=2), encoding="utf-8-sig", newline="\r\n")
    train("vanilla", 2, tiny, strategy="deepspeed", deepspeed_config=path, stop_after=7).ok()
    train("lightning", 2, tiny, resume=True).ok()
    bare.follows(run, tiny)


@pytest.mark.quick
def test_its_values_become_flags(tmp_path):
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 5,
        "bf16": {"enabled": True},
    }
    flags = adopt(tmp_path, json.dumps(config | {"optimizer": {"params": {"lr": 3e-5, "betas": [0.8, 0.9]}}}))
    assert (flags.strategy, flags.batch_size, flags.global_batch_size) == ("deepspeed", 3, 30)
    assert (flags.lr, flags.beta1, flags.beta2, flags.precision) == (3e-5, 0.8, 0.9, "bf16")


@pytest.mark.quick
@pytest.mark.parametrize(
    "text, flag, message",
    [
        ('{"gradient_clipping": 2}', "--grad_clip=1", "gradient_clipping=2 contradicts --grad_clip=1"),
        ('{"bf16": {"enabled": true}}', "--precision=fp32", "bf16.enabled=true contradicts --precision=fp32"),
        ('{"zero_optimization": {"stage": 1}}', "--strategy=deepspeed_stage_3", "stage=1 contradicts"),
        ('{"zero_optimization": {"stage": 2}}', "--hybrid_shard", "needs stage 3"),
        ('{"fp16": {"enabled": true}}', "--precision=bf16", "fp16.enabled=true contradicts"),
        ('{\n"train_batch_size": 8\n"steps_per_print": 1}', "--seed=1", "zero.json:3: not valid JSON"),
        ("{}", "--strategy=fsdp", "does not apply"),
    ],
)
def test_a_contradiction_names_both_sides(tmp_path, text, flag, message):
    with pytest.raises(InputError, match=message):
        adopt(tmp_path, text, flag)


def test_a_file_with_fp16_and_stage_0_is_taken(train, tiny, run, tmp_path):
    config = {"fp16": {"enabled": True, "initial_scale_power": 10}, "zero_optimization": {"stage": 0}}
    (tmp_path / "zero.json").write_text(json.dumps(config))
    assert "deepspeed, fp16" in train("vanilla", 2, tiny, deepspeed_config="zero.json").ok().log
    assert rows(run)[0]["loss_scale"] == 2**10
    bare.follows(run, tiny, loss=2e-3, norm=2e-2)


@pytest.mark.quick
@pytest.mark.parametrize("preset", sorted((ROOT / "configs/deepspeed").iterdir()), ids=lambda path: path.stem)
def test_a_plan_knows_what_a_users_file_offloads(tmp_path, preset):
    assert deepspeed_json.like_preset(adopt(tmp_path, preset.read_text())) == f"deepspeed_{preset.stem}"
