"""Every launcher gives the same curve, and a launch that is wrong says why."""

import contextlib
import json
import shlex
import shutil
import socket
import sys

import bare
import pytest
from harness import PAIRS, SCRIPTS, beyond, free_port, need, steps_saved, wait_for, words

MPIRUN = "mpirun --allow-run-as-root --bind-to none --mca oob_tcp_if_include eno1np0"
# An allocation, and the lines typed in it. {} stands for the script and its flags.
LAUNCHES = {
    "srun, uneven and cyclic": ("-N2 -n3", "srun -N2 -n3 --distribution=cyclic python {}"),
    "srun, rank 0 on the second node": (
        "-N2 -n2",
        "MASTER_ADDR=gcn1 srun -n2 --distribution=arbitrary --nodelist=gcn2,gcn1 python {}",
    ),
    "srun torchrun": (
        "-N2 --ntasks-per-node=1",
        "srun torchrun --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=gcn1:23456 {}",
    ),
    "torchrun": ("-N1", "torchrun --standalone --nproc-per-node=2 {}"),
    "mpirun": ("-N2 --ntasks-per-node=1", MPIRUN + " python {}"),
    "python": ("-N2 --ntasks-per-node=4", "python {} --nodes=1 --devices=2"),
}
COVERING = dict(zip(LAUNCHES, [PAIRS[8], PAIRS[0], PAIRS[2], PAIRS[6], PAIRS[4], PAIRS[1]], strict=True))
# Each launcher with each strategy, and with each script.
CASES = [(name, *PAIRS[2 * i + (i + j) % 2]) for j, name in enumerate(LAUNCHES) for i in range(5)]
CASES = [(name, *pair) if "srun" in name else beyond(name, *pair) for name, pair in COVERING.items()] + [
    beyond(*c) for c in CASES if COVERING[c[0]] != c[1:]
]


@pytest.fixture
def line(tiny):
    def line(script="vanilla", **more):
        flags = tiny | {"run_name": "run", "batch_size": 4} | more
        return shlex.join([str(SCRIPTS[script]), *words(flags)])

    return line


@pytest.fixture
def by_hand(cluster, line):
    """Start one node's command outside Slurm, with these variables."""

    def by_hand(node, flags=None, **env):
        env = {"MASTER_ADDR": "gcn1", "MASTER_PORT": 23456, "WORLD_SIZE": 2} | env
        return cluster.start(sys.executable, *shlex.split(line(**flags or {})), on=node, env=env)

    return by_hand


@pytest.fixture
def srun(cluster, line):
    """A rank on each node. `before` is shell code that runs in each task."""

    def srun(before="", env=None, **flags):
        task = shlex.quote(f"{before}\nexec python {line(**flags)} $MORE")
        return cluster.salloc("-N2 --ntasks-per-node=1", f"srun bash -c {task}", env)

    return srun


@pytest.mark.parametrize("launcher, script, strategy", CASES)
def test_a_launcher_follows_the_curve(cluster, line, tiny, run, launcher, script, strategy):
    need(launcher != "mpirun" or shutil.which("mpirun"), "Debian's openmpi-bin")
    options, typed = LAUNCHES[launcher]
    cluster.salloc(options, typed.format(line(script, strategy=strategy))).wait().ok()
    bare.follows(run, tiny)
    layout = json.loads((run / "flags.json").read_text())["layout"]
    hosts = {"srun, uneven and cyclic": "gcn1 gcn2 gcn1", "srun, rank 0 on the second node": "gcn2 gcn1"}
    assert (
        layout["world_size"] > 1 and layout["hosts"] == hosts.get(launcher, " ".join(layout["hosts"])).split()
    )


@pytest.mark.parametrize(
    "variable, pair", [("NODE_RANK", PAIRS[0]), beyond("RANK", PAIRS[3]), beyond("NODE_RANK", PAIRS[9])]
)
@pytest.mark.matrix
def test_variables_set_by_hand(cluster, by_hand, tiny, run, variable, pair):
    # Debian puts a node's own name on loopback, and NCCL's pattern here also selects Docker's bridge.
    hosts = cluster.home / "gcn1/hosts"
    hosts.write_text("127.0.1.1 gcn1\n" + hosts.read_text())
    counts = (2, 1) if variable == "NODE_RANK" else (1, 1)
    env = {"WORLD_SIZE": sum(counts), "NCCL_SOCKET_IFNAME": "^lo"}
    flags = {"script": pair[0], "strategy": pair[1]}
    jobs = [by_hand(f"gcn{n + 1}", flags | {"devices": counts[n]}, **env, **{variable: n}) for n in (0, 1)]
    assert "gloo over eno1np0" in jobs[0].wait().ok().log
    jobs[1].wait().ok()
    bare.follows(run, tiny)


def test_several_nodes_but_no_srun(cluster, line):
    cluster.salloc("-N2 --ntasks-per-node=4", f"python {line()}").wait(20).refused("2 nodes", "srun")


def test_fewer_tasks_than_the_job_expects(cluster, line):
    cluster.salloc("-N2 -n4", f"WORLD_SIZE=4 srun -n2 python {line()}").wait(20).refused(
        "started 2", "WORLD_SIZE=4"
    )


def test_nodes_that_disagree_with_the_launcher(srun):
    srun(nodes=3).wait(20).refused("--nodes=3", "gcn1, gcn2")


def test_a_rank_that_never_arrives(srun):
    srun("[[ $SLURM_PROCID == 1 ]] && exit", timeout=3).wait(23).failed("rank 1 (on gcn2) never arrived")


def test_a_rank_0_that_never_arrives(srun):
    srun("[[ $SLURM_PROCID == 0 ]] && exit", timeout=3).wait(23).failed("cannot reach rank 0 at gcn1")


@pytest.mark.parametrize(
    "master, message", [("nowhere", "does not resolve"), ("10.78.0.1", "cannot be reached")]
)
def test_a_master_that_is_not_there(srun, master, message):
    srun(env={"MASTER_ADDR": master}).wait(20).failed(f"MASTER_ADDR={master} {message}")


def test_a_port_that_is_taken_costs_no_job(cluster, srun, run):
    squatter = (
        "import socket; s = socket.create_server(('', 23456)); print('up', flush=True)\n"
        "while True: print(s.accept()[0].recv(9).decode(), end='', flush=True)"
    )
    other = cluster.start(sys.executable, "-c", squatter, on="gcn1")
    wait_for(lambda: other.log)
    srun(env={"MASTER_PORT": 23456}, stop_after=1).wait().ok()
    assert steps_saved(run) == [1] and other.log == "up\n"  # it was sent nothing
    other.kill()


@pytest.mark.parametrize(
    "variable, value, message",
    [
        ("NCCL_SOCKET_IFNAME", "=eno1", "matches no interface"),
        ("GLOO_SOCKET_IFNAME", "docker0", "cannot reach"),
    ],
)
def test_a_wrong_interface_is_reported_with_the_right_one(srun, variable, value, message):
    srun(env={variable: value}).wait().refused(message, f"Use {variable}=eno1np0")


def test_ranks_that_disagree_on_a_flag(srun):
    srun("MORE=--seed=$SLURM_PROCID").wait(20).refused("disagree on --seed", "rank 1 on gcn2")


def test_ranks_that_disagree_on_a_version(srun, tmp_path):
    (tmp_path / "other/numpy-0.1.dist-info").mkdir(parents=True)
    (tmp_path / "other/numpy-0.1.dist-info/METADATA").write_text("Name: numpy\nVersion: 0.1\n")
    job = srun("[[ $SLURM_PROCID == 1 ]] && export PYTHONPATH=other")
    job.wait(20).refused("disagree on numpy", "rank 1 on gcn2 has 0.1")


@pytest.mark.matrix
def test_a_run_folder_that_only_one_node_sees(srun):
    srun(out_dir="/dev/shm/runs", timeout=8).wait().refused("rank 1 on gcn2 cannot see the run folder")


@pytest.mark.quick
def test_strangers_on_the_port_do_not_disturb_the_meeting(python, tiny):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    first = python("vanilla", tiny | {"batch_size": 6, "seed": 1}, env=env | {"RANK": 0})
    forged = json.dumps({"info": json.dumps({"error": [2, "stop"], "order": [1, 0]}), "signature": "0"})
    with contextlib.ExitStack() as strangers:
        for text in ("GET / HTTP/1.0\r\n", '{"job":""}', "[" * 5000, forged, '{"signature": []}', ""):
            stranger = strangers.enter_context(socket.socket())
            wait_for(lambda: stranger.connect_ex(("127.0.0.1", env["MASTER_PORT"])) == 0)  # noqa: B023
            stranger.sendall(text.encode() + b"\n" * bool(text))
        second = python("vanilla", tiny | {"batch_size": 6, "seed": 2}, env=env | {"RANK": 1})
        first.wait().refused("disagree on --seed")  # so both arrived
    assert second.wait().status == 2


def test_two_jobs_that_were_started_by_hand_on_one_port_both_train(start, tiny, run):
    env = {"MASTER_PORT": free_port()}
    jobs = {name: start("vanilla", 2, tiny, env, run_name=name) for name in ("one", "two")}
    for name, job in jobs.items():
        job.wait().ok()
        bare.follows(run.with_name(name), tiny)
