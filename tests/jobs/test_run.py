"""`multinode run` on one machine: the script is its own, and its failures are told once."""

import json
import os
import re
import signal
import socket

import pytest
from harness import ROOT, SUPPORT, beyond, wait_for

from multinode.cluster.ranks import Ranks
from multinode.cluster.restart import resuming
from multinode.cluster.script import waiting
from multinode.cluster.script.waiting import State
from multinode.errors import InputError

HOST, DDP = socket.gethostname(), SUPPORT / "scripts/torchrun_style.py"
SHOW = """
import json, os, sys, threading
import multinode as own
seen = {"argv": sys.argv, "path": sys.path, "name": __name__, "own": own.__file__, "env": dict(os.environ)}
seen |= {"threads": threading.active_count(), "customized": hasattr(sys, "customized")}
if __name__ == "__main__":
    json.dump(seen, open(f"seen_{os.environ['RANK']}", "w"))
"""


@pytest.fixture
def launch(shell, tmp_path):
    def launch(text, *arguments, devices=2, env=None):
        (tmp_path / "train.py").write_text(text)
        return shell("multinode", "run", f"--devices={devices}", "train.py", *arguments, env=env)

    return launch


@pytest.mark.parametrize("command", [["multinode.py"], beyond(["-m", "multinode"])])
def test_a_script_sees_what_it_sees_under_torchrun(shell, tmp_path, command):
    (tmp_path / "multinode.py").write_text(SHOW)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.customized = True")
    env = {"PYTHONPATH": f"{tmp_path}/site:{ROOT}"}

    def seen(*launcher):
        shell(*launcher, *command, "--devices=9", "-m", "--help", "a b", "--", "", env=env).wait().ok()
        return json.loads((tmp_path / "seen_1").read_text())

    theirs = seen("torchrun", "--standalone", "--nproc-per-node=2")
    ours = seen("multinode", "run", "--devices=2")
    their_env, our_env = theirs.pop("env"), ours.pop("env")
    assert ours == theirs and ours["customized"]
    missing = their_env.keys() - our_env.keys() - {"TORCHELASTIC_SIGNALS_TO_HANDLE"}
    assert not [name for name in missing if name.startswith(("TORCHELASTIC", "TORCH_NCCL")) or "RANK" in name]
    same = [name for name in their_env if name.endswith(("RANK", "SIZE", "ROLE_NAME", "THREADS", "PATH"))]
    assert [our_env[name] for name in same] == [their_env[name] for name in same]


def test_an_exit_status_is_the_scripts_own(launch):
    text = "import os, sys, time\nsys.exit(7) if os.environ['RANK'] == '1' else time.sleep(100)"
    result = launch(text).wait().failed(f"rank 1 on {HOST} exited with status 7")
    assert result.status == 7 and result.log.count("multinode: ") == 1


@pytest.mark.parametrize("name", ["TERM", "USR1", beyond("USR2")])
def test_a_signal_reaches_the_script_once_and_it_may_finish(launch, name):
    text = f"""
import signal, time
got = []
signal.signal(signal.SIG{name}, lambda *_: got.append(1))
print("ready")
while not got:
    time.sleep(0.05)
time.sleep(0.5)
print(f"got {{len(got)}}")
"""
    job = launch(text)
    wait_for(lambda: job.log.count("ready") == 2)
    job.process.send_signal(signal.Signals[f"SIG{name}"])
    assert job.wait().ok().log.count("got 1") == 2


def test_an_error_on_every_rank_is_told_once_and_is_in_each_log(launch, tmp_path):
    log = launch("import absent", devices=3).wait().failed("train.py:1: ModuleNotFoundError").log
    assert log.count("Traceback") == 1
    assert ["'absent'" in file.read_text() for file in tmp_path.glob("multinode_logs/*/rank_*")] == [True] * 3


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("exception", "failed at step 4, training, in .*common.py:\\d+: ValueError: a sample is wrong"),
        beyond("SEGV", "was killed by SIGSEGV"),
        beyond("finish", f"had finished, while rank 0 on {HOST} still needed it"),
    ],
)
def test_the_first_cause_is_told_and_not_its_symptoms(shell, fault, cause):
    log = shell("multinode", "run", "--devices=2", DDP, env={"FAULT": f"{fault}:1:5"}).wait().failed().log
    assert re.search(f"rank 1 on {HOST} {cause}", log) and ("Connection" in log) == (fault == "finish"), log


@pytest.mark.matrix
def test_long_work_on_one_rank_is_shown_and_never_ended(shell, tmp_path):
    job = shell("multinode", "run", "--devices=3", DDP, env={"FAULT": "hold:0:5"})
    wait_for(lambda: "the job goes on" in job.log)
    (tmp_path / "go").touch()
    log = job.wait().ok().log
    assert f"rank 1 on {HOST}, rank 2 on {HOST}: waiting in all_reduce" in log
    assert re.search(rf"in strike: .*\nThe odd one is rank 0 on {HOST}", log) and "step 12 loss" in log


@pytest.mark.parametrize("meant", [False, beyond(True)])
def test_separate_copies_are_ended_unless_they_are_meant(launch, meant):
    text = "import torch\ntorch.optim.SGD([torch.ones(1, requires_grad=True)]).step()\nprint('stepped')"
    result = launch(text, env={"MULTINODE_INDEPENDENT_RANKS": int(meant)}).wait()
    if not meant:
        result.refused("no process group", "MULTINODE_INDEPENDENT_RANKS=1")
    assert result.log.count("stepped") == 2 * meant and bool(result.status) != meant


@pytest.mark.parametrize(
    "config, expected",
    [
        ("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}", "bf16 true 2 None"),
        beyond("distributed_type: MULTI_CPU", "bf16 None None None"),
        beyond("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}", "bf16 None None 3"),
        beyond("distributed_type: MULTI_GPU\ngpu_ids: 2,3", "gpu_ids must be all"),
        beyond("distributed_type: MULTI_GPU\nprecision: 16", "unknown keys"),
    ],
)
def test_accelerates_configuration_is_followed_or_refused(launch, tmp_path, config, expected):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(f"mixed_precision: bf16\n{config}")
    names = "ACCELERATE_MIXED_PRECISION ACCELERATE_USE_FSDP FSDP_VERSION ACCELERATE_DEEPSPEED_ZERO_STAGE"
    text = f"import os\nprint(' '.join(str(os.getenv(name)) for name in {names.split()}))"
    result = launch(text, env={"HF_HOME": tmp_path}).wait()
    if expected.startswith("bf16"):
        assert result.ok().log.count(expected) == 2
    else:
        result.refused(expected)


def test_a_script_that_joins_is_left_to_itself(launch):
    text = "import multinode\nmultinode.join(devices=3)"
    launch(text).wait().refused("devices=3, but multinode run started 2")


def test_bad_input_is_refused(tool):
    tool("run").refused("name the script")
    tool("run", "absent.py").refused("there is no script absent.py")
    tool("run", "--devices=0", DDP).refused("--devices")
    tool("run", DDP, env={"MULTINODE_RESUME_ARGS": "--from={checkpoint}"}).refused("MULTINODE_CHECKPOINTS")


@pytest.mark.quick
def test_requeues_go_on_only_while_the_script_saves(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setenv(resuming.ARGUMENTS, "--from {checkpoint}")
    monkeypatch.setenv(resuming.CHECKPOINTS, f"{tmp_path}/step_*")
    assert resuming.arguments(tmp_path)[0] == []
    for step in range(8, 13):
        (tmp_path / f"step_{step}").touch()
        os.utime(tmp_path / f"step_{step}", (step, step))
        assert resuming.arguments(tmp_path)[0] == ["--from", f"{tmp_path}/step_{step}"]
    resuming.arguments(tmp_path), resuming.arguments(tmp_path)
    with pytest.raises(InputError, match="3 times with no new checkpoint"):
        resuming.arguments(tmp_path)


def waits_in(group, name="all_reduce", size=4, stack="/torch/distributed/x.py", members=(0, 1)):
    return State(stack=stack, still=20, entered={group: 5}, pending=[[group, 5, name, [[size]], members]])


@pytest.mark.quick
@pytest.mark.parametrize(
    "other, proved",
    [
        (waits_in("a", "barrier"), True),
        (waits_in("a", size=5), True),
        (waits_in("b"), True),
        (State(exit_status=0, still=20), True),
        (State(exit_status=0, still=2), False),  # it may have released rank 0 since that last reported
        (State(stack="/torch/distributed/x.py, in destroy_process_group", still=20), True),
        (waits_in("a"), False),  # a slow network
        (waits_in("b", stack="train.py"), False),  # it works while its collective is under way
        (waits_in("b", members=[1]), False),
        (State(stack="train.py", still=999), False),
        (State(stack="/torch/distributed/checkpoint/x.py", still=999), False),
        (State(answers=False), False),
    ],
)
def test_only_proof_counts_as_a_deadlock(other, proved):
    assert waiting.deadlock({0: waits_in("a"), 1: other}, 15) == proved


@pytest.mark.quick
def test_the_odd_rank_is_the_one_that_waits_elsewhere():
    states = {0: waits_in("a"), 1: waits_in("a", "barrier"), 2: waits_in("a")}
    text = waiting.describe(states, Ranks(("x", "y", "z"), ("x", "y", "z")))
    assert text.startswith("rank 0 on x, rank 2 on z: waiting in") and text.endswith(
        "odd one is rank 1 on y."
    )
