"""What was released keeps working. released/ has each release's own files: never edit or remake them."""

import json
import shutil
import subprocess
import sys
import textwrap

import pytest
from cluster import ONE_EACH
from harness import ROOT, column, from_history, need_strategy, rows, steps_saved, words
from safetensors.torch import load_file

from multinode.checkpoint import load
from multinode.recipe.flags import checks, precedence
from multinode.tools import export

RELEASE = ROOT / "tests/released/format_1"
AGAIN = {"resume": True, "accelerator": "cpu"}


@pytest.mark.quick
def test_the_released_task_learns(train, run):
    train("vanilla", 1, {"task": RELEASE / "task.py", "hidden": 40, "lr": 0.01, "max_steps": 200}).ok()
    assert rows(run)[-1]["val_accuracy"] > 0.9


SECOND = ROOT / "tests/released/format_2"


@pytest.fixture
def copy_of(tmp_path):
    """A file as the release 0.3.0 has it."""

    def copy_of(name, target):
        target.write_bytes(from_history("show", f"2a3c48e:{name}"))
        return target

    return copy_of


@pytest.mark.parametrize("name", ["vanilla.py", "lightning_train.py"])
def test_a_copy_of_an_older_script_stops_at_once(shell, copy_of, tiny, run, tmp_path, name):
    job = shell(sys.executable, copy_of(name, tmp_path / name), *words(tiny))
    job.wait().refused(f"copy of {name}", "multinode new")
    assert not run.parent.exists()


def test_a_copy_of_an_older_restart_script_stops_at_once(cluster, copy_of, tiny, run):
    script = cluster.with_header("vanilla", "--nodes=2", *ONE_EACH.split())
    copy_of("configs/restart.sh", script.parent / "configs/restart.sh")
    cluster.sbatch(script, "", tiny).wait().refused("copy of configs/restart.sh", "multinode new")
    assert not run.parent.exists()


@pytest.mark.quick
@pytest.mark.parametrize("script", ["vanilla", "lightning"])
@pytest.mark.newest
def test_a_run_of_format_2_resumes_with_its_average(train, run, script):
    shutil.copytree(SECOND / "run", run)
    assert train(script, 1, AGAIN, data=RELEASE / "corpus.txt").ok().began == 3
    expected = json.loads((SECOND / "losses.json").read_text())
    assert column(run, "loss") == pytest.approx(expected["loss"], abs=1e-5)
    assert column(run, "val_ema_loss")[-1] == pytest.approx(expected["val_ema_loss"], abs=1e-5)


@pytest.fixture
def stored(run):
    """The flags that resume a run which format 1 stopped at step 3 of 6."""
    shutil.copytree(RELEASE / "run", run)
    return AGAIN | {"data": RELEASE / "corpus.txt"}


@pytest.mark.quick
@pytest.mark.parametrize("script", ["vanilla", "lightning"])
def test_a_run_of_format_1_resumes(train, run, stored, script):
    assert train(script, 1, stored).ok().began == 3
    losses = json.loads((RELEASE / "losses.json").read_text())
    assert [row["loss"] for row in rows(run) if "loss" in row] == pytest.approx(losses, abs=1e-5)


def test_a_run_of_format_1_is_exported_and_plotted(tool, run, stored, tmp_path):
    tool("export", run).ok()
    tool("plot", run).ok()
    assert (run / "export/step_3/model.safetensors").exists() and (tmp_path / "curves.png").exists()


@pytest.mark.quick
@pytest.mark.parametrize("name", ["flags.json", "checkpoints/step_3/checkpoint.json"])
def test_a_newer_format_is_refused_by_name(train, run, stored, name):
    (run / name).write_text((run / name).read_text().replace('"format": 1', '"format": 99'))
    train("vanilla", 1, stored).refused("format version 99")
    assert steps_saved(run) == [3]


TASKS_OF_0_1_0 = {
    "a compiled model and a teacher": """
        class Mine(GPTTask):
            def build_model(self):
                net = super().build_model()
                net.teacher = torch.optim.swa_utils.AveragedModel(net.norm).requires_grad_(False)
                net.norm = torch.compile(net.norm, backend="eager")
                return net
            initialize = Task.initialize
        """,
    "settings that are not plain numbers": """
        class Mine(GPTTask):
            def optimizer(self, groups, lr):
                groups[0]["rule"] = lambda step: 1
                return torch.optim.SGD(groups, lr / np.sqrt(8))
        """,
}
IMPORTS = """
import numpy as np, torch
from multinode import Task
from multinode.tasks.gpt import GPTTask
"""


@pytest.fixture
def release(tmp_path):
    """The variables that run the package of 0.1.0, from git's history."""
    files = from_history("archive", "f1b3351", "multinode", "vanilla.py")
    (tmp_path / "release").mkdir()
    subprocess.run(["tar", "-xC", tmp_path / "release"], input=files, check=True)
    return {"PYTHONPATH": tmp_path / "release"}


@pytest.mark.parametrize("name", TASKS_OF_0_1_0)
def test_a_subclass_for_0_1_0_resumes_on_its_curve_and_exports_the_same_names(
    shell, train, tool, release, tiny, run, tmp_path, name
):
    (tmp_path / "mine.py").write_text(IMPORTS + textwrap.dedent(TASKS_OF_0_1_0[name]))
    flags = words(
        tiny | {"task": "mine.py", "max_steps": 6, "batch_size": 24, "checkpoint_every": 3, "run_name": "old"}
    )
    shell(sys.executable, tmp_path / "release/vanilla.py", *flags, env=release).wait().ok()
    shutil.copytree(old := run.with_name("old"), run)
    shutil.rmtree(run / "checkpoints/step_6")
    assert train("vanilla", 1, AGAIN).ok().began == 3
    losses = [[row["loss"] for row in rows(one) if "loss" in row] for one in (run, old)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    export.main(run, tmp_path / "new.safetensors", merge=False)
    assert (
        load_file(tmp_path / "new.safetensors").keys() == load.read_weights(old / "checkpoints/step_6").keys()
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    "flag, strategy",
    [("--hybrid_shard", "fsdp"), (f"--deepspeed_config={ROOT}/configs/deepspeed/stage_2.json", "deepspeed")],
)
def test_a_run_that_was_left_at_auto_takes_a_flag_of_another_strategy(run, stored, flag, strategy):
    need_strategy(strategy)
    flags = json.loads((run / "flags.json").read_text())
    flags["strategy"], flags["run"]["automatic"] = "ddp", ["strategy"]
    (run / "flags.json").write_text(json.dumps(flags))
    chosen = precedence.read([*words(stored | {"out_dir": run.parent, "run_name": "run"}), flag])
    chosen = checks.fit_to_ranks(chosen, 2)
    assert chosen.flags.strategy == strategy


@pytest.mark.parametrize("script", [ROOT / "lightning_train.py"])
def test_a_module_may_log_a_step_of_its_own(train, tiny, run, tmp_path, script):
    line = "        return self.model(batch.data) * batch.weight"
    (tmp_path / "mine.py").write_text(
        script.read_text().replace(line, f'        self.log("step", 99.0)\n{line}')
    )
    train(tmp_path / "mine.py", 1, tiny, max_steps=5).ok()
    assert [row["step"] for row in rows(run) if "loss" in row] == [1, 2, 3, 4, 5]
