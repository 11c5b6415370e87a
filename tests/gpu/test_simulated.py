"""Both scripts on a simulated GPU, which fails on what a CPU forgives."""

import re

import bare
import pytest
from harness import (
    BUILT_IN,
    EVERY,
    FIVE,
    HALF,
    OTHER_HALF,
    SCRIPTS,
    SUPPORT,
    TASKS,
    beyond,
    only,
    rows,
    sample,
    steps_saved,
)

# An optimizer that is offloaded runs on the host, which must wait for the gradients in every step.
ON_THE_DEVICE = [pair for pair in EVERY if not pair[1].endswith("offload")]
STAGE_3 = "vanilla", "deepspeed_stage_3"  # which gathers the weights on a side stream


@pytest.fixture
def short(tiny):
    return tiny | {"max_steps": 6, "warmup_steps": 2, "eval_every": 3}


@pytest.fixture
def simulate(train):
    def simulate(script, flags, env=None, **more):
        flags = flags | {"accelerator": "cuda", "precision": "fp32"} | more
        env = {"SCRIPT": SCRIPTS.get(script, script)} | (env or {})
        return train(SUPPORT / "simulated_cuda.py", 2, flags, env)

    return simulate


@pytest.fixture
def careless(simulate, short):
    def careless(script, *mistakes, **more):
        return simulate(script, short, {"MISTAKES": ",".join(mistakes)}, task=TASKS / "careless.py", **more)

    return careless


@pytest.mark.parametrize("script, strategy", only(OTHER_HALF))
def test_a_strategy_validates_saves_and_resumes_on_the_curve(simulate, short, run, script, strategy):
    first = simulate(script, short, strategy=strategy, stop_after=3).ok()
    assert "devices   simulated" in first.log and steps_saved(run) == [3]
    simulate(script, {"resume": True}, strategy=strategy).ok()
    bare.follows(run, short)


@pytest.mark.parametrize(
    "script, strategy",
    only([*HALF, STAGE_3], ON_THE_DEVICE),
)
def test_a_step_that_does_not_log_does_not_wait(simulate, short, script, strategy):
    log = simulate(script, short, strategy=strategy, max_steps=7, log_every=4, eval_every=4).ok().log
    # Were the loss read in every step, none would be judged.
    assert sorted(re.findall(r"Step (\d) did not wait", log)) == sorted("2356" * 2)


# Not tensor parallel: in a CPU build, autograd aborts on its tensors that claim to be on CUDA.
OPTIONS = [{"pipeline_parallel": 2}, {"ema": 0.9, "strategy": "fsdp"}]
OPTIONS += map(beyond, [{"context_parallel": 2}, {"reshard_every": "step"}, {"vocab_size": 4096}])
OPTIONS += [
    {"optimizer": "muon", "strategy": "fsdp", "reshard_every": "block"},
    beyond({"optimizer": "muon"}),
]


@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_an_option_stays_on_the_device_and_does_not_wait(simulate, short, option):
    log = simulate("vanilla", short | option, max_steps=7, log_every=4, eval_every=4).ok().log
    assert sorted(re.findall(r"Step (\d) did not wait", log)) == sorted("2356" * 2)


@pytest.mark.parametrize("script", [beyond("vanilla"), "lightning"])
def test_ddp_is_not_built_on_a_side_stream(simulate, short, script):
    assert "side stream" not in simulate(script, short, strategy="ddp", stop_after=1).ok().log


def test_a_block_with_keyword_inputs_is_recomputed_with_the_same_dropout(simulate, short, run):
    flags = short | {"task": TASKS / "keywords.py", "dropout": 0.3, "strategy": "ddp"}
    simulate("vanilla", flags, run_name="kept").ok()
    simulate("vanilla", flags, activation_checkpointing=True).ok()
    norms = [[row["grad_norm"] for row in rows(one) if "loss" in row] for one in (run, run.with_name("kept"))]
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)


WRAPPED = [(script, strategy) for script in SCRIPTS for strategy in ("ddp", "fsdp", "deepspeed_stage_3")]
COVERING = {
    "gpt2": ("lightning", "ddp"),
    "llama": ("vanilla", "fsdp"),
    "images": ("lightning", "fsdp"),
    "hf_chats": ("vanilla", "fsdp"),
    "lora_text": ("lightning", "fsdp"),
}


@pytest.mark.parametrize(
    "built_in, script, strategy",
    sample(
        [(name, *pair) for name in BUILT_IN for pair in WRAPPED], lambda n, *pair: COVERING.get(n) == pair
    ),
    indirect=["built_in"],
)
def test_a_built_in_task_follows_the_curve(simulate, built_in, run, script, strategy):
    bare.curve(built_in)  # prepares the data, since hf's check of packing draws weights without a seed
    log = simulate(script, built_in, strategy=strategy).ok().log
    bare.follows(run, built_in)
    if built_in.get("task") != "hf":  # whose attention is transformers' own
        assert "whole matrix of scores" not in log


@pytest.mark.parametrize("built_in", [beyond("llama"), beyond("images")], indirect=True)
def test_a_built_in_task_does_not_wait(simulate, built_in):
    log = simulate("vanilla", built_in, strategy="fsdp", max_steps=4, log_every=4).ok().log
    assert sorted(re.findall(r"Step (\d) did not wait", log)) == sorted("23" * 2)


OWN_BATCH = [(script, {"strategy": name}) for script in SCRIPTS for name in [*FIVE, "deepspeed_stage_3"]]
OWN_BATCH += [("vanilla", {"pipeline_parallel": 2})]
REBUILDING = [("vanilla", {"strategy": "fsdp"}), ("lightning", {"strategy": "deepspeed_stage_3"})]


@pytest.mark.parametrize("script, option", sample(OWN_BATCH, lambda *case: case in REBUILDING), ids=str)
def test_a_batch_of_a_users_class_reaches_the_loss_intact(simulate, short, run, script, option):
    flags = short | {"max_steps": 3}
    simulate(script, flags | option, task=TASKS / "own_batch.py").ok()
    bare.follows(run, flags)


def test_such_a_batch_reaches_an_own_lightning_module_under_fsdp(simulate):
    assert simulate(SUPPORT / "own_batch_lightning.py", {}).ok().log.count("batch 1 is a Pair on cuda") == 2


@pytest.mark.parametrize("script", ["vanilla", beyond("lightning")])
def test_deepspeed_names_a_gradient_that_is_not_finite(simulate, short, script):
    flags = short | {"task": TASKS / "faulty.py", "strategy": "deepspeed", "log_every": 3}
    result = simulate(script, flags, {"FAULT": "nan_gradient:1:5"})
    assert "DeviceError" not in result.failed("not finite at step 3").log


def test_the_simulator_catches_each_mistake(train):
    log = train(SUPPORT / "simulated_cuda.py", 1, {}, {"SCRIPT": SUPPORT / "mistakes.py"}).ok().log
    assert "side stream" in log and "whole matrix of scores" in log


@pytest.mark.matrix
def test_weights_drawn_on_the_unseeded_device_fail_under_lightning_alone(careless):
    mistakes = "gpu_stays_default", "gpu_never_seeded"
    careless("lightning", *mistakes).failed("normal_", "the device's generator, which was never seeded")
    careless("vanilla", *mistakes, run_name="other", stop_after=1).ok()


@pytest.mark.matrix
def test_weights_drawn_on_the_seeded_device_leave_the_curve(careless, short, run):
    careless("lightning", "gpu_stays_default").ok()
    with pytest.raises(AssertionError, match="Mismatched elements: 6 / 6"):
        bare.follows(run, short)


@pytest.mark.parametrize("script, strategy", [("vanilla", "ddp"), beyond("lightning", "fsdp")])
def test_batchnorm_stays_on_the_device_and_does_not_wait(simulate, script, strategy):
    flags = {"task": TASKS / "normalized.py", "batch_size": 6, "strategy": strategy}
    log = simulate(script, flags, max_steps=7, log_every=4, eval_every=4).ok().log
    assert sorted(re.findall(r"Step (\d) did not wait", log)) == sorted("2356" * 2)
