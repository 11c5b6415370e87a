"""Tensor, pipeline and context parallel keep the one curve and the one checkpoint."""

import json
import math

import bare
import pytest
import torch
from harness import PAIRS, SCRIPTS, TASKS, beyond, rows, sample, steps_saved
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from multinode.strategies.layout import Layout
from multinode.tools import export

LLAMA = {"architecture": "llama", "heads": 4, "kv_heads": 2}
# 257 tokens and 3 layers divide among nothing, and GPT-2's embeddings are tied.
MODELS = {
    "gpt2": {"heads": 4, "vocab_size": 257},
    "llama": LLAMA,
    "tied llama": LLAMA | {"tie_embeddings": True},
}


@pytest.fixture
def small(tiny):
    return tiny | {"layers": 3, "max_steps": 4, "warmup_steps": 1, "eval_every": 2, "grad_clip": 0.3}


def sizes(tensor=1, pipeline=1, context=1):
    return {
        "tensor_parallel": tensor,
        "pipeline_parallel": pipeline,
        "context_parallel": context,
        "batch_size": 6,
    }


def follows(run, flags):
    bare.follows(run, flags, loss=1e-5, norm=1e-5)


SHAPES = [
    (2, 2, 1, 1),
    (4, 2, 1, 1),
    (2, 1, 2, 1),
    (3, 1, 3, 1),
    (4, 1, 2, 1),
    (2, 1, 1, 2),
    (4, 1, 1, 2),
    (4, 1, 1, 4),
]
SHAPES += [(4, 2, 1, 2), (4, 2, 2, 1), (8, 2, 2, 1), (8, 2, 2, 2)]
CASES = [
    (script, model, shape)
    for script in SCRIPTS
    for model in MODELS
    for shape in SHAPES
    if script == "vanilla" or shape[2] == 1
]
CHOSEN = [
    ("vanilla", "gpt2", (8, 2, 2, 1)),
    ("vanilla", "llama", (3, 1, 3, 1)),
    ("vanilla", "gpt2", (4, 1, 1, 2)),
]
CHOSEN += [("lightning", "tied llama", (2, 2, 1, 1))]


@pytest.mark.parametrize("script, model, shape", sample(CASES, lambda *case: case in CHOSEN), ids=str)
def test_a_layout_follows_the_curve_and_counts_each_token_once(train, small, run, script, model, shape):
    flags = small | MODELS[model]
    log = train(script, shape[0], flags | sizes(*shape[1:])).ok().log
    follows(run, flags)
    assert "warn" not in log.lower() and "[rank" not in log
    assert [
        row["tokens_per_s"] / row["samples_per_s"] for row in rows(run) if "loss" in row
    ] == pytest.approx([16] * 4)


@pytest.mark.newest
def test_one_run_goes_through_every_axis_and_exports_the_bare_weights(train, small, run, tmp_path):
    flags, again = small | MODELS["gpt2"], {"resume": True, "accelerator": "cpu"}
    train("vanilla", 2, flags, strategy="deepspeed_stage_3", stop_after=1).ok()
    train("vanilla", 4, again | sizes(2, 2), strategy="ddp", stop_after=2).ok()
    train("lightning", 4, again | sizes(2, 1, 2), strategy="fsdp", stop_after=3).ok()
    train("vanilla", 2, again | sizes(1, 2)).ok()
    follows(run, flags)
    export.main(run, tmp_path / "weights.safetensors", merge=False)
    torch.testing.assert_close(
        load_file(tmp_path / "weights.safetensors"), bare.curve(flags).weights, atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("script, strategy", PAIRS)
@pytest.mark.matrix
def test_a_split_model_resumes_under_any_strategy(train, small, run, script, strategy):
    flags = small | MODELS["tied llama"]
    train("vanilla", 4, flags | sizes(2, 2), stop_after=2).ok()
    train(script, 3, {"resume": True, "accelerator": "cpu"}, strategy=strategy).ok()
    follows(run, flags)


OPTIONS = [
    {"activation_checkpointing": 2},
    {"reshard_every": "step"},
    {"compile": True},
    {"precision": "bf16"},
]


@pytest.mark.matrix
@pytest.mark.parametrize("option", OPTIONS, ids=str)
@pytest.mark.parametrize("shape", [(2, 1, 1), (1, 2, 1), (1, 1, 2)], ids=str)
def test_an_axis_goes_with_the_other_options(train, small, run, shape, option):
    train("vanilla", 4, small | LLAMA | sizes(*shape) | option).ok()
    bare.follows(run, small | LLAMA, *(1e-2, 1e-1) if "precision" in option else ())


@pytest.mark.parametrize(
    "script, model, stages",
    [("vanilla", "llama", 1), ("vanilla", "tied llama", 2), ("lightning", "gpt2", 1)],
)
@pytest.mark.matrix
def test_compiled_blocks_pass_their_gradient_to_a_split_embedding(start, small, run, script, model, stages):
    flags = small | MODELS[model]
    start(script, 2 * stages, flags | sizes(2, stages), compile=True).wait(400).ok()
    follows(run, flags)


@pytest.mark.quick
@pytest.mark.parametrize("dry_run", [False, True])
def test_tensor_parallel_refuses_to_compile_nothing(train, small, run, dry_run):
    train("vanilla", 2, small | sizes(2), compile=True, layers=1, dry_run=dry_run).refused(
        "two or more blocks"
    )
    assert not run.exists()


@pytest.mark.matrix
@pytest.mark.parametrize("script, compile", [("vanilla", False), ("lightning", False), ("vanilla", True)])
def test_a_model_of_transformers_is_split_by_its_own_plan(start, small, run, tiny_model, script, compile):
    flags = {name: small[name] for name in small if name not in ("layers", "heads", "width")}
    flags |= {"task": "hf", "model": tiny_model}
    start(script, 4, flags | sizes(2), compile=compile).wait(400).ok()
    follows(run, flags)


@pytest.mark.parametrize("script, shape", [("vanilla", (2, 2)), beyond("lightning", (2, 1))])
def test_a_task_of_ones_own_opts_in(train, small, run, script, shape):
    flags = {
        name: small[name] for name in small if name not in ("data", "layers", "heads", "width", "seq_len")
    }
    flags |= {"task": TASKS / "splittable.py", "grad_clip": 0.05}
    train(script, 4, flags | sizes(*shape)).ok()
    follows(run, flags)


def test_the_logits_stay_sharded(train, small, tmp_path):
    (tmp_path / "task.py").write_text(
        "from multinode.tasks.gpt import GPTTask\nclass Mine(GPTTask):\n    def build_model(self):\n"
        "        model = super().build_model()\n"
        "        model.register_forward_hook(lambda m, i, logits: print('holds', "
        "logits.to_local().size(-1), flush=True))\n"
        "        return model"
    )
    assert "holds 128" in train("vanilla", 2, small | sizes(2), task="task.py", stop_after=1).ok().log


@pytest.mark.parametrize("rank", [beyond(0), 1])
def test_the_watchdog_names_the_stuck_stage_and_none_that_waits(train, small, tmp_path, rank):
    (tmp_path / "task.py").write_text(
        "import os, time\nfrom multinode.tasks.gpt import GPTTask\nclass Mine(GPTTask):\n    passes = 0\n"
        "    def build_model(self):\n        model = super().build_model()\n        def hang(*_):\n"
        "            self.passes += 1\n            time.sleep(1000 * (self.passes > 10 and "
        f"os.environ['RANK'] == '{rank}'))\n"
        "        for block in model.blocks: block.register_forward_hook(hang)\n        return model"
    )
    result = train("vanilla", 3, small | sizes(1, 3), task="task.py", timeout=2)
    named = result.failed("in hang", "made no progress").log.rpartition("multinode: ")[2]
    assert named.startswith(f"rank {rank} on") and named.count("rank ") == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    "script, ranks, flags, phrases",
    [
        ("vanilla", 4, sizes(4), ["--heads, which is 2", "is --tensor_parallel=2."]),
        ("vanilla", 4, sizes(1, 4), ["more than the model's 3 layers", "is --pipeline_parallel=2."]),
        ("vanilla", 2, sizes(1, 1, 3), ["does not divide 2", "is --context_parallel=2."]),
        ("vanilla", 2, sizes(2) | {"strategy": "deepspeed"}, ["The nearest that does is --strategy=fsdp"]),
        ("vanilla", 2, sizes(1, 2) | {"batch_size": 24}, ["at least 2 batches", "--batch_size=12"]),
        ("lightning", 2, sizes(1, 2), ["Lightning has no pipeline"]),
    ],
)
def test_a_layout_that_cannot_work_names_the_nearest(train, small, run, script, ranks, flags, phrases):
    train(script, ranks, small | flags).refused(*phrases)
    assert not run.exists()


@pytest.mark.quick
@given(st.tuples(*[st.integers(1, 3)] * 5), st.sampled_from(["none", "node", "all"]))
def test_the_axes_divide_the_ranks_and_tensor_groups_stay_in_a_node(counts, sharding):
    tensor, pipeline, context, data, groups_per_node = counts
    ranks, node = tensor * pipeline * context * data, tensor * groups_per_node
    nodes = tuple(tuple(range(first, min(first + node, ranks))) for first in range(0, ranks, node))
    layout = Layout(nodes, tensor, pipeline, context, sharding)
    assert math.prod(layout.axes.values()) == ranks
    places = {
        tuple(layout.place(rank, axis) for axis in ("pipeline", "data", "context", "tensor"))
        for rank in range(ranks)
    }
    assert len(places) == ranks
    assert all(len({rank // node for rank in group}) == 1 for group in layout.groups("tensor"))


@pytest.mark.parametrize("more", [{"pipeline_parallel": 2}, {"hybrid_shard": True}], ids=str)
@pytest.mark.matrix
def test_data_tensor_and_pipeline_on_two_nodes_then_lightning_under_deepspeed(cluster, small, run, more):
    flags, named = small | LLAMA, {"run_name": "run", "accelerator": "cpu"}
    options = "--cpus-per-task=1"
    cluster.sbatch(
        "vanilla", options, flags | named | sizes(2) | more | {"stop_after": 2, "workers": 0}
    ).wait(240).ok()
    assert (
        steps_saved(run) == [2] and json.loads((run / "flags.json").read_text())["layout"]["world_size"] == 8
    )
    options = "--gpus-per-node=1 --ntasks-per-node=1"
    cluster.sbatch("lightning", options, named | {"resume": True, "strategy": "deepspeed"}).wait().ok()
    follows(run, flags)
