"""The multinode command, and --profile."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest
from cluster import ONE_EACH
from harness import ROOT, TASKS, rows, words
from PIL import Image


@pytest.mark.quick
def test_new_hands_out_the_repositorys_files_and_overwrites_nothing(tool, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/task.py").write_text("my work")
    assert "Kept your mine/task.py" in tool("new", "mine").ok().log
    assert (tmp_path / "mine/task.py").read_text() == "my work"
    assert (tmp_path / "mine/constraints.txt").read_text().endswith(f"\nmultinode=={version('multinode')}\n")
    for name in ("vanilla.py", "lightning.sh", "configs/sites/snellius.sh", "configs/deepspeed/stage_3.json"):
        assert (tmp_path / "mine" / name).read_bytes() == (ROOT / name).read_bytes()


def test_from_a_wheel_in_a_path_with_a_space(shell, cluster, tmp_path):
    venv, project = tmp_path / "my env", tmp_path / "my project"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    shell(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir=dist", ROOT).wait().ok()
    shell(
        *pip, "--python", venv / "bin/python", "install", "--no-deps", *tmp_path.glob("dist/*.whl")
    ).wait().ok()
    # The libraries are borrowed, to save minutes, without the checkout and the extras lightning and wandb.
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search(r"lightning|wandb|multinode|\.pth$", library.name):
            (next(venv.glob("lib/*/site-packages")) / library.name).symlink_to(library)
    shell(venv / "bin/multinode", "new", project).wait().ok()
    shell(venv / "bin/multinode", "new", "lab", "--submit").wait().ok()
    (tmp_path / "train.py").touch()
    env = {"VIRTUAL_ENV": "", "PATH": "/usr/bin:/bin"}
    cluster.sbatch(tmp_path / "lab/submit.sh", f"--nodes=1 {ONE_EACH}", {}, env, "train.py").wait().ok()
    shutil.move(venv, project / "venv")  # where the sbatch scripts look for one

    flags = {"task": project / "task.py", "max_steps": 2, "accelerator": "cpu"}
    where = shell(project / "venv/bin/python", "-c", "import multinode; print(multinode.__file__)").wait().log
    assert where.startswith(str(project))
    shell(project / "venv/bin/python", project / "lightning_train.py", *words(flags)).wait().refused(
        "pip install 'lightning"
    )
    options, env = f"--nodes=1 {ONE_EACH}", env | {"WANDB_MODE": "offline"}
    cluster.sbatch(project / "vanilla.sh", options, flags | {"strategy": "fsdp"}, env).wait().ok()
    assert [rows(run)[-1]["step"] for run in tmp_path.glob("runs/*")] == [2]


def test_doctor_on_a_login_node_tells_no_secret(tool):
    env = {"WANDB_API_KEY": "hunter2", "HF_TOKEN": "hunter2", "NCCL_TOKEN": "hunter2", "NCCL_DEBUG": "WARN"}
    log = tool("doctor", "--accelerator=cpu", env=env).ok().log
    assert re.search(r"^torch +2\.", log, re.M) and re.search(r"^fsdp +can run", log, re.M)
    assert re.search(r"^fairscale +can run", log, re.M) and re.search(r"^deepspeed +can run", log, re.M)
    assert re.search(r"^NCCL_DEBUG +WARN", log, re.M) and "hunter2" not in log


def test_doctor_tests_an_allocation(cluster):
    log = cluster.salloc("-N2 -n3", "srun -N2 -n3 multinode doctor --accelerator=cpu").wait().ok().log
    assert re.search(r"^2 +gcn2 +cpu +cpu +eno1np0 +gloo", log, re.M), log
    for test in ("inside gcn1", "between nodes, one rank each", "all ranks"):
        assert re.search(rf"^{test} +\d+\.\d+ GB/s", log, re.M), log


@pytest.mark.matrix
def test_compare_has_a_row_for_a_trial_that_fails_and_plot_draws_the_rest(tool, tiny, tmp_path):
    flags = words(tiny | {"task": TASKS / "faulty.py", "batch_size": 12})
    pairs = "--strategies=vanilla:ddp,vanilla:fsdp,vanilla:auto"  # the fault strikes the first
    log = tool("compare", pairs, "--steps=4", *flags, env={"FAULT": "memory:0:3"}).ok().log
    table = {line.split()[1]: line.split()[3:] for line in log.splitlines() if line.startswith("vanilla ")}
    assert table["ddp"][-3:] == ["out", "of", "memory"]
    assert float(table["fsdp"][0].replace(",", "")) > 0 and float(table["fsdp"][4]) < 1e-5

    runs = sorted(tmp_path.glob("runs/compare_*/*/"))
    with (runs[0] / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "lo')  # a run that is still going
    tool("plot", *runs).ok()
    colours = {colour for _, colour in Image.open(tmp_path / "curves.png").convert("RGB").getcolors(10**6)}
    assert {(31, 119, 180), (255, 127, 14), (44, 160, 44)} <= colours  # matplotlib's first three
    tool("plot", "nothing").refused("not a run folder")


@pytest.mark.matrix
def test_compare_gives_scaling_efficiency(cluster, tiny):
    flags = shlex.join(words(tiny | {"batch_size": 6, "global_batch_size": None}))
    lines = f"multinode compare --strategies=vanilla:ddp --nodes=1,2 --steps=3 {flags}"
    log = cluster.salloc("-N2 --ntasks-per-node=1", lines).wait().ok().log
    one, two = (line.replace(",", "").split() for line in log.splitlines() if line.startswith("vanilla "))
    assert (one[2], two[2]) == ("1", "2") and float(two[7]) < 1e-5
    assert float(two[4].rstrip("%")) == pytest.approx(100 * float(two[3]) / 2 / float(one[3]), abs=1)


@pytest.mark.parametrize("script", ["vanilla", "lightning"])
def test_profile_writes_a_trace_for_each_rank(train, tiny, run, script):
    log = train(script, 2, tiny, profile=True, stop_after=9).ok().log
    assert re.search(r"^backward +\d+\.\d+ +\d+%", log, re.M), log
    for rank in (0, 1):
        events = json.loads((run / f"profile/rank_{rank}.json").read_text())["traceEvents"]
        assert sum(event["name"] == "forward" for event in events) == 5 * 2
