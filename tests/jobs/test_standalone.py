"""The scripts of standalone/, on forked ranks that cannot import multinode."""

import ast
import re
import sys

import pytest
import standalone_diffs
import torch
from harness import column, sample, steps_saved, words
from standalone_runs import FLAGS, FOLDER, TEN, curve, follows, fork, in_ci, single

from multinode.errors import InputError
from multinode.tools import new

# In CI, the tests further down resume the other six.
IN_CI = ["vanilla_ddp", "vanilla_deepspeed", "lightning_deepspeed", "lightning_horovod"]
CASES = [(name, {}) for name in TEN]
CASES += [(name, {"stage": stage}) for name in TEN if name.endswith("deepspeed") for stage in (1, 3)]


@pytest.mark.parametrize(
    "name, flags", sample(CASES, lambda name, flags: name in IN_CI and not flags), ids=str
)
def test_a_script_stops_and_resumes_on_the_curve(tmp_path, run, name, flags):
    fork(tmp_path, name, 2, stop_after=4, **flags).ok()
    assert steps_saved(run) == [4]
    fork(tmp_path, name, 2, resume=True, checkpoint_every=1, **flags).ok()
    assert steps_saved(run) == [7, 8]
    follows(run)


def test_single_accumulates_and_resumes_with_the_flags_that_it_remembers(tmp_path, run):
    fork(tmp_path, "single", 1, resume="auto", stop_after=3).ok()
    fork(tmp_path, "single", 1, **dict.fromkeys(FLAGS) | {"accelerator": "cpu", "resume": True}).ok()
    follows(run)
    assert min(norm for _, norm in single()["grad_norm"]) > FLAGS["grad_clip"]
    assert column(run, "val_loss")[-1] < column(run, "val_loss")[0] < column(run, "loss")[0]


@pytest.mark.parametrize("name", [case for case in in_ci("lightning_fsdp") if "deepspeed" not in str(case)])
def test_another_number_of_ranks_resumes_on_the_curve(tmp_path, run, name):
    fork(tmp_path, name, 2, batch_size=6, stop_after=3).ok()
    fork(tmp_path, name, 3, batch_size=2, resume=True).ok()
    follows(run)


@pytest.mark.matrix
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", ["vanilla_deepspeed", "lightning_deepspeed"])
def test_deepspeed_does_not_train_on_from_the_shards_of_another_number_of_ranks(tmp_path, run, name, stage):
    fork(tmp_path, name, 3, batch_size=2, stage=stage, stop_after=3).ok()
    fork(tmp_path, name, 2, resume=True).failed()
    assert curve(run, "loss")[-1][0] == 3


@pytest.mark.parametrize("name", in_ci("vanilla_horovod", "lightning_ddp"))
def test_a_signal_to_one_rank_saves_and_stops_them_all(tmp_path, run, name):
    fork(tmp_path, name, 2, {"SIGNAL": "TERM:2"}).ok()
    assert steps_saved(run) == [2]
    fork(tmp_path, name, 2, resume=True).ok()
    follows(run)


@pytest.mark.parametrize("name", in_ci("vanilla_fsdp", "lightning_fairscale"))
def test_a_kill_during_a_save_spoils_nothing(tmp_path, run, name):
    fork(tmp_path, name, 2, {"KILL": 4}, checkpoint_every=2).failed()
    assert steps_saved(run) == [2] and (run / "checkpoints/partial_4").exists()
    assert "2 of 8 steps are done" in fork(tmp_path, name, 2, resume=True).ok().log
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["step_6", "step_8"]
    follows(run)


@pytest.mark.parametrize("name", in_ci("vanilla_fsdp", "lightning_deepspeed"))
def test_bf16_reaches_every_layer(tmp_path, run, name):
    log = fork(tmp_path, name, 2, {"DTYPES": 1}, precision="bf16").ok().log
    assert set(re.findall(r"A layer gave (\S+)\.", log)) == {"torch.bfloat16"}
    follows(run, loss=1e-2, norm=1e-1)


@pytest.mark.parametrize("name", in_ci("vanilla_fairscale", "lightning_ddp"))
def test_a_script_resumes_on_the_simulated_gpu_and_waits_for_it_only_to_log(tmp_path, run, name):
    flags = {"accelerator": "cuda", "log_every": 4, "eval_every": 0}
    first = fork(tmp_path, name, 2, {"SIMULATE": 1}, stop_after=4, **flags).ok()
    second = fork(tmp_path, name, 2, {"SIMULATE": 1}, resume=True, **flags).ok()
    assert sorted(re.findall(r"Step (\d) did not wait", first.log + second.log)) == sorted("2367" * 2)
    follows(run, log_every=4, eval_every=0)


@pytest.mark.matrix
@pytest.mark.parametrize("name", TEN)
def test_a_script_runs_alone_without_clipping(tmp_path, run, name):
    fork(tmp_path, name, 1, grad_clip=0).ok()
    follows(run, grad_clip=0)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["vanilla_horovod", "lightning_ddp"])
def test_torchrun_starts_a_script(shell, run, name):
    torchrun = "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    shell(*torchrun, FOLDER / f"{name}.py", *words(FLAGS)).wait().ok()
    follows(run)


@pytest.mark.matrix
def test_a_resumed_run_keeps_its_wandb_id(tmp_path, run):
    fork(tmp_path, "vanilla_ddp", 2, wandb="offline", stop_after=2).ok()
    fork(tmp_path, "vanilla_ddp", 2, resume=True).ok()
    parts = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert [part.name for part in parts] == [f"run-{(run / 'wandb_id').read_text()}.wandb"] * 2


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ({"batchsize": 4}, "--batchsize=4"),
        ({"max_steps": "1e3"}, "--max_steps=1e3 must be of type int"),
        ({"log_every": 0}, "--log_every=0 must be a positive number"),
        ({"precision": "fp16"}, "must be one of: auto, fp32, bf16"),
        ({"batch_size": 5}, "must be a multiple of --batch_size=5"),
        ({"heads": 3}, "must be a multiple of --heads=3"),
        ({"data": "absent.txt"}, "--data=absent.txt is not a file"),
        ({"seq_len": 500}, "too few for --seq_len=500"),
        ({"resume": True}, "there is no run to resume"),
    ],
    ids=str,
)
def test_a_bad_flag_stops_before_anything_is_written(tmp_path, flags, phrase):
    assert fork(tmp_path, "single", 1, **flags).failed(phrase).status == 2
    assert not (tmp_path / "runs").exists()


def test_a_run_is_neither_overwritten_nor_resumed_on_other_samples(tmp_path):
    fork(tmp_path, "single", 1, run_name="1e3", stop_after=1).ok()
    fork(tmp_path, "single", 1, run_name="1e3", resume="false").failed("runs/1e3 exists already")
    fork(tmp_path, "single", 1, run_name="1e3", resume=True, seed=1).failed("started with --seed=42")


def test_a_run_that_diverges_saves_no_weights_that_are_not_finite(tmp_path, run):
    fork(tmp_path, "single", 1, lr=1e30, checkpoint_every=1, log_every=100).failed("has diverged")
    state = torch.load(run / f"checkpoints/step_{steps_saved(run)[-1]}/state.pt")
    assert all(weight.isfinite().all() for weight in state["model"].values())


@pytest.mark.quick
@pytest.mark.parametrize("name", ["single", *TEN])
def test_new_writes_just_the_files_that_a_script_imports(tmp_path, name):
    new.main(tmp_path, name)
    imported = set()
    for path in tmp_path.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    libraries = {"torch", "fire", "wandb", *name.split("_"), *sys.stdlib_module_names}
    expected = {f"{module}.py" for module in imported - libraries | {name}}
    expected |= set() if name == "single" else {f"{name}.sh"}
    assert {path.name for path in tmp_path.iterdir()} == expected


@pytest.mark.quick
def test_new_names_the_scripts_that_there_are(tmp_path):
    with pytest.raises(InputError, match="--standalone=fsdp must be one of: single, lightning_ddp, "):
        new.main(tmp_path / "mine", "fsdp")
    assert not (tmp_path / "mine").exists()


@pytest.mark.quick
def test_the_sbatch_files_differ_only_in_their_script():
    assert len({(FOLDER / f"{name}.sh").read_text().replace(name, "NAME") for name in TEN}) == 1


@pytest.mark.quick
def test_the_readme_has_the_current_diff_of_every_script():
    text = standalone_diffs.README.read_text()
    assert text == standalone_diffs.current_readme(), "run `make docs`"
    shown = {new for _, new in standalone_diffs.BLOCK.findall(text)}
    assert shown == {f"{name}.py" for name in TEN if name != "lightning_ddp"}  # which is no diff of single.py
