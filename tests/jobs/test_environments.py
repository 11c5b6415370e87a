"""Other Pythons, other versions of the libraries, Hydra, and nodes with no internet."""

import socket
import sys

import pytest
from harness import ROOT, SCRIPTS, SUPPORT, beyond, words

HYDRA = SUPPORT / "scripts/hydra_style.py"


@pytest.fixture
def installed(tmp_path):
    """The variables under which a package is listed with this version."""

    def installed(package, version):
        (about := tmp_path / f"listed/{package}-{version}.dist-info").mkdir(parents=True)
        (about / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        return {"PYTHONPATH": f"{about.parent}:{ROOT}"}

    return installed


@pytest.mark.parametrize(
    "package, version, script, flags",
    [
        ("torch", "2.5.1", "vanilla", {}),
        ("fire", "0.4.0", "vanilla", {}),
        ("lightning", "2.5.5", "lightning", {}),
        ("wandb", "0.16.0", "vanilla", {"wandb": "offline"}),
        ("deepspeed", "0.15.0", "vanilla", {"strategy": "deepspeed"}),
        ("transformers", "4.57.0", "vanilla", {"task": "hf"}),
        beyond("pillow", "9.5.0", "vanilla", {"task": "images"}),
    ],
)
def test_a_part_names_the_version_that_it_needs(python, installed, run, package, version, script, flags):
    python(script, flags, env=installed(package, version)).wait().refused(
        version, f"pip install '{package}>="
    )
    assert not run.exists()


@pytest.mark.parametrize(
    "package, line",
    [
        ("torch", "multinode.join()"),
        ("torch", "from multinode import Checkpoints"),
        ("lightning", "import multinode.lightning"),
    ],
)
def test_a_service_names_the_version_that_it_needs(shell, installed, package, line):
    job = shell(sys.executable, "-c", f"import multinode; {line}", env=installed(package, "2.5.1"))
    job.wait().failed(f"pip install '{package}>=")


@pytest.mark.parametrize("launcher", [[sys.executable], beyond(["multinode", "run"])])
def test_a_torch_that_we_have_not_tested_runs_with_one_line(shell, installed, tmp_path, launcher):
    (tmp_path / "train.py").write_text("import multinode\nmultinode.join().say('trains')")
    log = shell(*launcher, "train.py", env=installed("torch", "2.99.0")).wait().ok().log
    assert log.count("torch 2.99.0 is newer") == 1 and "trains" in log


def test_a_python_that_cannot_run_is_refused(tool, tmp_path):
    (tmp_path / "train.py").touch()
    for given in ("absent", tmp_path, "/bin/true"):
        tool("run", f"--python={given}", "train.py").refused(given)


def test_the_script_and_its_children_get_the_other_python(tool, tmp_path, old_python):
    (tmp_path / "train.py").write_text(
        "import importlib.util, os\nassert not importlib.util.find_spec('multinode')\nos.system('python -V')"
    )
    log = tool("run", f"--python={old_python}", "train.py", env={"PYTHONPATH": ""}).ok().log
    assert log.splitlines()[-1].startswith("Python 3.9.")


def test_an_exception_under_hydra_is_shown_with_its_line(tool, old_python):
    result = tool("run", "--devices=2", f"--python={old_python}", HYDRA, env={"FAULT": "exception:1:5"})
    result.failed("rank 1 on", "step 4", "common.py:", "ValueError: a sample is wrong")


def test_hydras_multirun(tool, old_python):
    command = ["run", "--devices=2", f"--python={old_python}", HYDRA, "-m", "rate=0.01,0.02"]
    assert tool(*command).ok().log.count("step 12 loss") == 2
    env = {"MULTINODE_RESUME_ARGS": "ckpt_path={checkpoint}", "MULTINODE_CHECKPOINTS": "**/*.ckpt"}
    tool(*command, env=env).refused("--multirun", "--array")


def test_a_multirun_that_shows_only_as_it_runs_is_not_resumed_from_one_checkpoint(tool, old_python):
    env = {"MULTINODE_RESUME_ARGS": "ckpt_path={checkpoint}", "MULTINODE_CHECKPOINTS": "**/*.ckpt"}
    command = ["run", f"--python={old_python}", HYDRA, "--multi", "rate=0.01,0.02"]
    log = tool(*command, env=env | {"FAULT": "KILL:0:7"}).failed("--multirun", "--array").log
    assert log.count("step 5 loss") == 1


def test_a_wrapper_that_hides_the_probe_is_named(tool, tmp_path):
    (tmp_path / "python").touch(0o755)
    (tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH= exec {sys.executable} "$@"')
    (tmp_path / "train.py").write_text("1 / 0")
    tool("run", "--python=./python", "train.py").failed("has not loaded our probe", "ZeroDivisionError")


PRETRAINED = """
from multinode.tasks.gpt import GPTTask
class Mine(GPTTask):
    def datasets(self):
        import transformers
        transformers.AutoTokenizer.from_pretrained("lab/model")
        transformers.AutoModelForCausalLM.from_pretrained("lab/model")
        return super().datasets()
"""


@pytest.mark.parametrize("network", ["drops packets", beyond("refuses")])
def test_a_cached_model_loads_without_the_hubs_retries(shell, tiny, tiny_model, tmp_path, network):
    cached, commit = tmp_path / "hub/models--lab--model", "0" * 40
    (cached / "refs").mkdir(parents=True)
    (cached / "refs/main").write_text(commit)
    (cached / "snapshots").mkdir()
    (cached / "snapshots" / commit).symlink_to(tiny_model)
    (tmp_path / "task.py").write_text(PRETRAINED)
    flags = words(tiny | {"task": "task.py", "max_steps": 1, "warmup_steps": 0, "batch_size": 24})
    with socket.socket() as hub, socket.socket() as filler:
        hub.bind(("127.0.0.1", 0))
        if network == "drops packets":  # as the kernel does once the backlog is full
            hub.listen(0)
            filler.connect(hub.getsockname())
        env = {"HF_HOME": tmp_path, "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        assert "Retry 2/" not in shell(sys.executable, SCRIPTS["vanilla"], *flags, env=env).wait().ok().log
