"""Ranks that differ by mistake end the job at a save. What differs on purpose comes back to each."""

import re
import textwrap

import pytest
import torch
from harness import Forked, beyond, steps_saved

from multinode.checkpoint import load, manifest

START = """
import copy, os, torch, multinode
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
job = multinode.join(accelerator="cpu")
dist.init_process_group(job.backend)
torch.manual_seed(0)
net, options, more, after = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), {}, {}, lambda: None
make_optimizer = lambda: torch.optim.Adam(net.parameters(), lr=0.1)
"""
LOOP = """
optimizer = make_optimizer()
state = {"model": net, "optimizer": optimizer} | more
checkpoints = multinode.Checkpoints(job, os.environ["RUN"], **options)
for step in job.steps(checkpoints.restore(state), int(os.environ["LAST"])):
    x = torch.randn(4, 3, generator=torch.Generator().manual_seed(10 * step + job.rank))
    (model(x) - 5 * job.rank + 2).square().mean().backward()
    optimizer.step(), optimizer.zero_grad(), after()
    if step % 2 == 0:
        checkpoints.save(step, state)
values = [one.tolist() for one in net.state_dict().values()], [state[key] for key in more if key[0] == "_"]
os.write(1, f"ends {job.rank} {values}\\n".encode())
job.finish()
"""


@pytest.fixture
def loop(tmp_path):
    def loop(code, last, ranks=2, run="runs/run", rest=LOOP):
        (tmp_path / "loop.py").write_text(START + textwrap.dedent(code) + rest)
        return Forked(tmp_path, "loop.py", ranks, {}, {"LAST": last, "RUN": run}).wait()

    return loop


def ends(result):
    return dict(re.findall(r"^ends (\d) (.*)", result.ok().log, re.MULTILINE))


BYPASS = "wrapper = DDP(net); model = wrapper.module"


def test_a_loop_that_bypasses_ddp_ends_at_the_save_which_has_rank_0s_weights(loop, run, tmp_path):
    assert "Finished" not in loop(BYPASS, 4).failed("drifted apart", "rank 1 on", "replicas_differ=True").log
    assert steps_saved(run) == [2] and manifest.damage(run / "checkpoints/step_2") is None
    loop(BYPASS, 2, ranks=1, run="alone").ok()
    saved, alone = (load.read_weights(folder / "checkpoints/step_2") for folder in (run, tmp_path / "alone"))
    assert all(torch.equal(saved[name], alone[name]) for name in alone)


@pytest.mark.parametrize(
    "saving", ["with checkpoints.writing(1): pass", beyond("checkpoints.save(1, {'model': model})")]
)
def test_drift_is_found_with_no_optimizer_and_whoever_writes_the_files(loop, run, saving):
    code = """
    model, checkpoints = DDP(net), multinode.Checkpoints(job, "runs/run")
    net[1].bias.data.fill_(job.rank)
    """
    loop(code, 0, rest=f"\n{saving}\njob.finish()").failed("first in 1.bias")
    assert steps_saved(run) == [1]


RIGHT = {
    "ignored and frozen parameters, copies, and sums": """
        DDP._set_params_and_buffers_to_ignore_for_model(net, ["1.bias"])
        net[0].bias.requires_grad_(False)
        model, two_of_a_kind = DDP(net), [DDP(nn.Linear(2, 2)) for _ in range(2)]
        ema = copy.deepcopy(model)
        net.register_buffer("seen", torch.zeros(0))
        more = {"ema": ema, "_sum": 0.0, "_tensor": torch.zeros(()), "_becomes a tensor": 0, "_list": []}
        more["_becomes a number"] = torch.zeros(())
        def after():
            ema.module[0].weight.data += job.rank == 0
            net[0].bias.data += job.rank
            net.seen = torch.ones(step)
            state["_sum"] += job.rank + step
            state["_tensor"] += job.rank + step
            state["_becomes a tensor"] += torch.tensor(job.rank + step)
            state["_becomes a number"] = float(state["_becomes a number"]) + step
            state["_list"] += [step] * job.rank
        """,
    "local SGD": BYPASS + "; options = {'replicas_differ': True}",
    "subgroups": """
        groups = [dist.new_group([0, 1]), dist.new_group([2])]
        net[0].bias.data += job.rank // 2
        model = DDP(net, process_group=groups[job.rank // 2])
        """,
    "a hook": """
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
        model = DDP(net)
        model.register_comm_hook(None, noop_hook)
        """,
    "a sharded optimizer": """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        model = DDP(net)
        make_optimizer = lambda: ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam, lr=0.1)
        """,
}


@pytest.mark.parametrize("name", [name if n < 2 else beyond(name) for n, name in enumerate(RIGHT)])
def test_ranks_that_may_differ_each_go_on_with_their_own(loop, name):
    ranks = 3 if name == "subgroups" else 2
    unbroken = ends(loop(RIGHT[name], 4, ranks, run="unbroken"))
    loop(RIGHT[name], 2, ranks).ok()
    assert ends(loop(RIGHT[name], 4, ranks)) == unbroken and len(unbroken) == ranks


@pytest.mark.matrix
def test_other_ranks_get_rank_0s_values_and_are_told(loop):
    code = RIGHT["local SGD"] + "; more = {'_rank': job.rank + 7}"
    first, result = ends(loop(code, 2)), loop(code, 2, ranks=3)
    assert ends(result) == dict.fromkeys("012", first["0"])
    assert "['_rank', 'model', 'optimizer'] differed" in result.log


def test_a_state_that_has_gained_a_parameter_group_is_named_at_the_save(loop):
    code = """
    model, make_optimizer = net, lambda: torch.optim.Adam(net[1].parameters())
    after = lambda: step == 1 and optimizer.add_param_group({"params": net[0].parameters()})
    """
    assert loop(code, 4, ranks=1).ok().log.count("'optimizer' has other parameters") == 1


def test_a_block_that_has_raised_leaves_no_file_in_the_next_checkpoint(loop, run):
    code = """
    checkpoints = multinode.Checkpoints(job, "runs/run")
    try:
        with checkpoints.writing(1) as folder:
            (folder / "half").touch()
            raise ValueError
    except ValueError:
        with checkpoints.writing(1) as folder:
            (folder / "whole").touch()
    job.finish()
    """
    loop(code, 0, ranks=1, rest="").ok()
    assert list(manifest.read(run / "checkpoints/step_1")["files"]) == ["whole"]
