"""A dry run's estimate of memory against real runs, and what --strategy=auto makes of it."""

import json
import re

import bare
import pytest
from harness import ROOT, SUPPORT, TASKS, beyond

UNITS = {"MB": 1e6, "GB": 1e9}
PLAIN_FSDP = {"strategy": "fsdp", "reshard_every": "block"}


@pytest.fixture
def sized(tiny):
    model = {
        "architecture": "llama",
        "layers": 4,
        "heads": 4,
        "width": 256,
        "seq_len": 128,
        "vocab_size": 2048,
    }
    return (
        tiny
        | model
        | {
            "max_steps": 2,
            "warmup_steps": 1,
            "global_batch_size": 16,
            "batch_size": 4,
            "eval_every": 0,
            "eval_samples": 4,
        }
    )


@pytest.fixture
def plan(train):
    return lambda flags, **more: train(SUPPORT / "alone.py", 1, flags, dry_run=True, **more).ok().log


def peaks(log):
    return [
        float(size) * UNITS[unit] for size, unit in re.findall(r"activations included: ([\d.]+) (\w+)", log)
    ]


@pytest.mark.parametrize(
    "ranks, layout",
    [
        beyond(1, {"strategy": "ddp"}),
        beyond(2, {"strategy": "ddp"}),
        (2, PLAIN_FSDP),
        beyond(2, PLAIN_FSDP | {"activation_checkpointing": True}),
        beyond(2, {"strategy": "fsdp", "reshard_every": "step"}),
        beyond(2, PLAIN_FSDP | {"precision": "bf16"}),
        beyond(2, {"tensor_parallel": 2}),
        beyond(2, {"context_parallel": 2}),
        (2, {"pipeline_parallel": 2}),
        beyond(4, {"tensor_parallel": 2, "pipeline_parallel": 2}),
    ],
    ids=str,
)
def test_the_estimate_is_within_15_percent_of_a_real_run(train, plan, sized, tmp_path, ranks, layout):
    estimates = peaks(plan(sized | layout, devices=ranks))
    train(ROOT / "benchmarks/peak.py", ranks, sized | layout).ok()
    measured = [
        json.loads((tmp_path / f"peak_{rank}.json").read_text())
        for rank in range(0, ranks, ranks // len(estimates))
    ]
    print(layout, [f"{a / 1e6:.1f} for {b / 1e6:.1f} MB" for a, b in zip(estimates, measured, strict=True)])
    assert estimates == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("recompute", [beyond(False), True])
def test_attention_with_dropout_is_fused_on_a_gpu(plan, tiny, recompute):
    flags = tiny | {"seq_len": 512, "batch_size": 24, "gpu": "A100", "activation_checkpointing": recompute}
    (plain,), (dropping,) = (peaks(plan(flags, dropout=dropout, devices=1)) for dropout in (0, 0.1))
    assert plain < dropping < 1.5 * plain  # the masks of the other dropouts remain


def test_a_job_that_does_not_fit_is_told_flags_that_do(plan, sized):
    flags = sized | {"nodes": 2, "devices": 2, "strategy": "ddp", "gpu": "50MB", "precision": "fp32"}
    advice = re.search(r"does not fit .* with which it does: (.*)", plan(flags))[1]
    changes = {
        name: int(value) if value.isdecimal() else value or True
        for name, value in re.findall(r"--(\w+)=?(\S*)", advice)
    }
    assert "The job fits" in plan(flags | changes)


def test_auto_takes_the_least_traffic_that_fits(plan, sized):
    flags = sized | {"nodes": 2, "devices": 2, "batch_size": 1, "precision": "fp32", "layers": 12}
    chosen = [re.search(r"auto is (.*?):", plan(flags, gpu=f"{size}MB"))[1] for size in (400, 160, 110)]
    assert chosen == ["ddp", "fsdp --hybrid_shard", "fsdp"]


@pytest.mark.parametrize("gpu, precision", [("V100", "fp16"), beyond("A100-80GB", "bf16")])
def test_auto_is_fp16_on_a_gpu_without_bf16(plan, tiny, gpu, precision):
    assert f"ddp, {precision}" in plan(tiny, gpu=gpu)


@pytest.mark.parametrize("script", ["vanilla", beyond("lightning")])
def test_a_resumed_run_keeps_what_auto_chose(train, sized, script):
    first = train(script, 2, sized, gpu="90MB", stop_after=1, precision="fp32").ok().log
    assert (
        "auto is fsdp" in first
        and "strategy  fsdp" in train(script, 2, {"resume": True, "accelerator": "cpu"}).ok().log
    )


def test_fsdp_keeps_whole_weights_only_with_a_wide_margin(plan, sized):
    flags = sized | {"devices": 2, "strategy": "fsdp", "precision": "fp32"}  # whose peak is then 120 MB
    assert "takes --reshard_every=step" in plan(flags, gpu="220MB")
    assert "shards as far as it can" in plan(flags, gpu="180MB")


def test_a_model_that_cannot_be_traced_is_sharded_as_far_as_it_can_be(plan, tiny, tmp_path):
    (tmp_path / "task.py").write_text(
        "from multinode.tasks.gpt import GPTTask\nclass Mine(GPTTask):\n    def loss(self, model, batch):\n"
        "        loss = super().loss(model, batch)\n        return loss if loss > 0 else -loss"
    )
    log = plan(tiny, task="task.py", devices=2, batch_size=6, strategy="fsdp", gpu="10MB", precision="fp32")
    assert "shards as far as it can: the model does not run on fake tensors" in log


def test_out_of_memory_names_the_flag_that_goes_back_and_the_run_keeps_it(train, short, run):
    flags = short | {"task": TASKS / "faulty.py", "strategy": "fsdp", "checkpoint_every": 1}
    result = train("vanilla", 2, flags, env={"FAULT": "memory:1:5"})
    result.failed("Out of memory.", "first try --strategy=fsdp --reshard_every=block")
    again = {"resume": True, "accelerator": "cpu"}
    train("vanilla", 2, again, reshard_every="block", stop_after=5).ok()
    assert "--reshard_every" not in train("lightning", 2, again).ok().log
    bare.follows(run, short)
