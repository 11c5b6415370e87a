"""Every strategy and two peers on two nodes of two ranks, over a slow link: python -m benchmarks.network

The link is set so that DDP's all-reduce takes half of a step's compute. The contenders take turns, on the
fast and on the slow link in alternation. What the slow link adds to a step, against the time that the step's
bytes need on it, tells how much of the communication is hidden behind compute.
"""

import argparse
import itertools
import operator
import shlex
import statistics
import sys

from benchmarks import cluster
from benchmarks.timing import Command, Recipe, stretches
from multinode.console import table
from multinode.tasks.gpt.model import GPT

PEERS = ["lightning", "accelerate", "lightning_fsdp", "accelerate_fsdp"]
OURS = ["auto --gpu=70MB"]  # which is too small for DDP
OURS += ["ddp --reduce_dtype=bf16", "ddp --optimizer=muon", "fsdp", "fsdp --optimizer=muon"]
OURS += ["fsdp --reshard_every=block", "fsdp --reshard_every=step", "fsdp --hybrid_shard", "horovod"]
OURS += ["fairscale", *(f"deepspeed_stage_{stage}" for stage in ("1", "2", "3", "3 --hybrid_shard=false"))]
AXES = [f"fsdp --{axis}_parallel=2" for axis in ("tensor", "pipeline", "context")]
STRETCH, FAST = 2, 4e9  # steps in a turn, and bytes per second
TOGETHER = 8  # contenders in memory at once, besides DDP
PORTS = itertools.count(24000)


def on_four_ranks(command: Command) -> Command:
    shared = ["WORLD_SIZE=4", "LOCAL_WORLD_SIZE=2", "GLOO_SOCKET_IFNAME=eno1np0"]
    shared += ["MASTER_ADDR=gcn1", f"MASTER_PORT={next(PORTS)}"]
    shell = ["sh", "-c", '"$@"; exit', "-"]  # nsenter would stop for good when its own child is suspended
    ranks = []
    for rank in range(4):
        node = [cluster.MINICLUSTER, "on", f"gcn{rank // 2 + 1}"]
        env = ["env", *shared, f"RANK={rank}", f"LOCAL_RANK={rank % 2}", f"NODE_RANK={rank // 2}"]
        ranks.append(shlex.join([*node, *shell, *env, *command]))
    return ["bash", "-c", " & ".join(reversed(ranks))]


def command_of(name: str, recipe: Recipe) -> Command:
    if name in PEERS:
        return [sys.executable, "-m", "benchmarks.peers", name, *recipe.shared(), f"--log_every={STRETCH}"]
    strategy, *more = name.split()
    command = [word for word in recipe.ours("vanilla.py", strategy, 4) if not word.startswith("--devices")]
    return [*command, *more, f"--log_every={STRETCH}", "--workers=0", f"--run_name={next(PORTS)}"]


def race(names: list[str], recipe: Recipe, size: int, turns: int) -> str:
    runners = {name: stretches(on_four_ranks(command_of(name, recipe)), STRETCH) for name in names}
    cluster.limit_link(FAST)
    compute = {name: next(runner) for name, runner in runners.items()}["ddp"]
    rate = 1.5 * size / (compute / 2)  # a ring of four sends 1.5 sizes each way
    seconds: dict[tuple[str, bool], list[float]] = {}
    moved = dict.fromkeys(names, 0.0)
    for _, (name, runner), slow in itertools.product(range(turns), runners.items(), (False, True)):
        cluster.limit_link(rate if slow else FAST)
        before = cluster.bytes_moved()
        seconds.setdefault((name, slow), []).append(next(runner))
        moved[name] += (cluster.bytes_moved() - before) / (2 * turns * STRETCH)
    cluster.limit_link(FAST)

    rows = [["", "model sizes sent", "fast ms", "slow ms", "speed against ddp", "hidden"]]
    for name, runner in runners.items():
        list(runner)  # lets it finish
        fast, slowed = seconds[name, False], seconds[name, True]
        speed = statistics.median(map(operator.truediv, seconds["ddp", True], slowed))
        hidden = 1 - statistics.median(map(operator.sub, slowed, fast)) / (moved[name] / 2 / rate)
        times = [f"{1000 * statistics.median(values):.0f}" for values in (fast, slowed)]
        rows.append([name, f"{moved[name] / size:.1f}", *times, f"{speed:.2f}", f"{hidden:.0%}"])
    return f"A model of {size / 1e6:.1f} MB, and a link of {8 * rate / 1e6:.0f} Mbit/s:\n{table(rows)}"


def main(names: list[str], turns: int) -> None:
    size = sum(weight.nbytes for weight in GPT(256, 64, 4, 4, 256, 0.0, False).parameters())
    with cluster.two_nodes() as folder:
        steps = STRETCH * (4 + 2 * turns)
        recipe = Recipe(folder, 4, 4, 256, 64, 256, batch_size=4, steps=steps, accumulation=3)
        for first in range(0, len(names), TOGETHER):
            print(race(["ddp", *names[first : first + TOGETHER]], recipe, size, turns), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", choices=PEERS + OURS + AXES, default=PEERS + OURS)
    parser.add_argument("--turns", type=int, default=4, help="on each link")
    main(**vars(parser.parse_args()))
