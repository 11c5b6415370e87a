"""Several ranks over real NCCL, also on a machine with one GPU.

NCCL refuses two ranks that have one host and one GPU, and so do we. So each rank gets a hostname of its own,
and talks to the others over sockets. They take turns on the GPU, which says nothing about speed.
"""

import sys

import bare
import pytest
import unusual_scripts
from harness import SCRIPTS, TASKS, need_strategy, words

pytestmark = pytest.mark.gpu
STRATEGIES = ["ddp", "fsdp", "deepspeed", "deepspeed_stage_3", "fairscale", "horovod"]


@pytest.fixture
def train_on_nodes(nodes, accelerator):
    def train_on_nodes(script, ranks, flags, **more):
        flags = {"run_name": "run", "precision": "fp32"} | flags | more
        flags |= {"accelerator": accelerator, "batch_size": 3, "workers": 0}
        need_strategy(flags.get("strategy", "auto"))
        return nodes(ranks, sys.executable, SCRIPTS[script], *words(flags)).ok()

    return train_on_nodes


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("script", SCRIPTS)
def test_two_ranks_follow_the_curve(train_on_nodes, short, run, script, strategy):
    train_on_nodes(script, 2, short, strategy=strategy)
    bare.follows(run, short)


def test_a_run_resumes_on_another_number_of_ranks(train_on_nodes, short, run):
    train_on_nodes("vanilla", 4, short, strategy="fsdp", stop_after=3)
    train_on_nodes("lightning", 2, short, strategy="ddp", resume=True)
    bare.follows(run, short)


@pytest.mark.parametrize("axis", ["tensor_parallel", "pipeline_parallel", "context_parallel"])
@pytest.mark.parametrize("built_in", ["llama"], indirect=True)
def test_a_split_model_follows_the_curve(train_on_nodes, built_in, run, axis):
    train_on_nodes("vanilla", 2, built_in, **{axis: 2})
    bare.follows(run, built_in)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_muon_follows_the_curve(train_on_nodes, short, run, strategy):
    flags = short | {"optimizer": "muon"}
    train_on_nodes("vanilla", 2, flags, strategy=strategy)
    bare.follows(run, flags)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_3"])
def test_bf16_stays_near_the_curve(train_on_nodes, short, run, strategy):
    train_on_nodes("vanilla", 2, short, strategy=strategy, precision="bf16")
    bare.follows(run, short, loss=1e-2, norm=1e-1)


def test_a_killed_rank_is_named_and_the_run_resumes(nodes, train_on_nodes, short, run, accelerator):
    flags = short | {"task": TASKS / "faulty.py", "checkpoint_every": 2, "run_name": "run", "workers": 0}
    flags |= {"precision": "fp32", "accelerator": accelerator, "batch_size": 3}
    killed = nodes(2, sys.executable, SCRIPTS["vanilla"], *words(flags), env={"FAULT": "KILL:1:25"})
    killed.failed("rank 1 on node1 died")
    assert "Resuming from step" in train_on_nodes("vanilla", 2, flags, resume=True).log
    bare.follows(run, short)


def test_a_stuck_rank_is_named(nodes, short, accelerator):
    flags = short | {"task": TASKS / "faulty.py", "timeout": 15, "workers": 0, "accelerator": accelerator}
    stuck = nodes(
        2, sys.executable, SCRIPTS["vanilla"], *words(flags), "--batch_size=3", env={"FAULT": "stuck:1:9"}
    )
    stuck.failed("rank 1 on node1 made no progress", "read_from_a_dead_disk")


@pytest.fixture
def unchanged(nodes, tmp_path, accelerator):
    def unchanged(text, **env):
        (tmp_path / "train.py").write_text(text)
        command = sys.executable, "-m", "multinode", "run", "--timeout=15", "train.py"
        return nodes(2, *command, env=env | {"DEVICE": accelerator})

    return unchanged


def test_collectives_that_do_not_match_are_named(unchanged):
    text = f"{unusual_scripts.START}{unusual_scripts.TORCH}connect()\n"
    text += (
        "dist.broadcast(weight.grad, 0) if RANK else dist.all_reduce(weight.grad)\nweight.grad.sum().item()"
    )
    unchanged(text).failed("collectives that do not match", "rank 1 on node1: waiting in broadcast")


@pytest.mark.parametrize("blocking", [0, 1])
@pytest.mark.parametrize("name", [*unusual_scripts.WITH_TORCH, *unusual_scripts.SLOW])
def test_an_unusual_script_ends_well(unchanged, tmp_path, name, blocking):
    log = unchanged(unusual_scripts.text_of(name), TORCH_NCCL_BLOCKING_WAIT=blocking).ok().log
    assert len(list(tmp_path.glob("file_*"))) == 2 and "do not match" not in log, log
