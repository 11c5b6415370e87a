"""--optimizer=muon keeps one curve and one checkpoint, and orthogonalizes each matrix once."""

import re

import bare
import pytest
from harness import SCRIPTS, TASKS, beyond, only

AGAIN = {"resume": True, "accelerator": "cpu"}
CASES = [(script, strategy) for script in SCRIPTS for strategy in ("ddp", "fsdp", "fairscale", "horovod")]


@pytest.fixture
def muon(short):
    return short | {"optimizer": "muon"}


def orthogonalized(log):
    return sum(map(int, re.findall(r"orthogonalized (\d+)", log)))


@pytest.mark.parametrize("script, strategy", only([("vanilla", "fsdp")], CASES))
def test_three_ranks_share_the_matrices_and_stay_on_the_curve(train, muon, run, script, strategy):
    """No matrix has rows that divide by 3 but qkv, and there are only two of each shape."""
    log = train(script, 3, muon, task=TASKS / "orthogonalizing.py", strategy=strategy, stop_after=3).ok().log
    assert "Muon trains 8 matrices with 24,576 parameters" in log
    assert orthogonalized(log) == 8 * 3 * (3 if strategy == "horovod" else 1)  # whose ranks share no work
    other = "lightning" if script == "vanilla" else "vanilla"
    log = train(other, 2, AGAIN, strategy="ddp" if strategy == "fsdp" else "fsdp").ok().log
    assert orthogonalized(log) == 8 * 5
    bare.follows(run, muon)


@pytest.mark.parametrize("script", ["vanilla", "lightning"])
@pytest.mark.matrix
def test_fsdp_on_two_nodes_is_hybrid_by_itself_and_shares_the_matrices(cluster, train, muon, run, script):
    flags = muon | {"layers": 3}
    given = flags | {"task": TASKS / "orthogonalizing.py", "strategy": "fsdp", "run_name": "run"}
    options = "--gpus-per-node=2 --ntasks-per-node=2 --cpus-per-task=2"
    log = cluster.sbatch(script, options, given | {"batch_size": 3, "stop_after": 5}).wait().ok().log
    assert "takes --hybrid_shard --reshard_every=step" in log
    assert orthogonalized(log) == 12 * 5
    assert "takes --reshard_every=step" in train(script, 2, AGAIN).ok().log
    bare.follows(run, flags)


@pytest.mark.parametrize("rank", [beyond(0), 2])
def test_a_model_of_transformers_follows_the_curve(train, corpus, tiny_model, run, rank):
    """With adapters of rank 2, the third rank holds no row of half of the matrices."""
    flags = {"task": "hf", "model": tiny_model, "data": corpus, "seq_len": 32, "lora_rank": rank}
    flags |= {"optimizer": "muon", "global_batch_size": 12, "max_steps": 4, "warmup_steps": 2, "lr": 3e-3}
    flags |= {"grad_clip": 0.01, "log_every": 1, "accelerator": "cpu"}
    log = train("lightning", 3, flags, strategy="fsdp", reshard_every="block").ok().log
    assert f"Muon trains {28 if rank else 14} matrices" in log
    bare.follows(run, flags)


@pytest.mark.matrix
@pytest.mark.parametrize("precision, dtype", [("bf16", "bfloat16"), ("fp16", "float32")])
def test_only_bf16_orthogonalizes_in_bf16(train, muon, run, precision, dtype):
    log = train("vanilla", 2, muon, task=TASKS / "orthogonalizing.py", strategy="fsdp", precision=precision)
    assert set(re.findall(r"orthogonalized \d+ in torch\.(\w+)", log.ok().log)) == {dtype}
    bare.follows(run, muon, loss=1e-2, norm=1e-1)


@pytest.mark.parametrize("first, then", [("muon", "adamw"), beyond("adamw", "muon")])
def test_a_run_keeps_its_optimizer(train, short, first, then):
    train("vanilla", 1, short, optimizer=first, stop_after=1).ok()
    train("vanilla", 1, AGAIN, optimizer=then).refused(f"--optimizer={first}", "--init_from")
