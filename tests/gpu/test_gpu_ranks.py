"""Several ranks over real NCCL, also on a machine with one GPU.

NCCL refuses two ranks that have one host and one GPU, and so do we. So each rank gets a hostname of its own,
and talks to the others over sockets. They take turns on the GPU, which says nothing about speed.
"""

import sys

import bare
import pytest
from harness import SCRIPTS, need_strategy, words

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
