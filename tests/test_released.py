"""What was released keeps working. released/0.1.0 has that release's own files: never edit or remake them."""

import json
import shutil
import subprocess
import sys
import textwrap

import bare
import pytest
from harness import PAIRS, ROOT, beyond, need_strategy, rows, steps_saved, words
from safetensors.torch import load_file

from multinode.checkpoint import load
from multinode.recipe import choose, settings
from multinode.tasks.hf import HFTask
from multinode.tasks.images import ImagesTask
from multinode.tools import export

RELEASE = ROOT / "tests/released/0.1.0"
OLD = {"vanilla": RELEASE / "vanilla.py", "lightning": RELEASE / "lightning_train.py"}
AGAIN = {"resume": True, "accelerator": "cpu"}


@pytest.mark.parametrize("script, strategy", PAIRS)
def test_a_released_script_takes_over_from_todays_and_hands_back(train, tiny, run, script, strategy):
    train(script, 1, tiny, stop_after=3).ok()
    train(OLD[script], 2, AGAIN, strategy=strategy, stop_after=17).ok()
    train(script, 1, AGAIN, strategy="ddp").ok()
    bare.follows(run, tiny)


@pytest.mark.quick
@pytest.mark.parametrize("script", [*OLD.values(), "vanilla"], ids=["old", "old lightning", "new"])
def test_the_released_task_learns(train, run, script):
    train(script, 1, {"task": RELEASE / "task.py", "hidden": 40, "lr": 0.01, "max_steps": 200}).ok()
    assert rows(run)[-1]["val_accuracy"] > 0.9


@pytest.mark.parametrize("script", ["vanilla", beyond("lightning")])
def test_a_released_sbatch_script_starts_the_ranks_that_it_did(cluster, tiny, run, script):
    flags = tiny | {"run_name": "run", "batch_size": 6}
    cluster.sbatch(RELEASE / f"{script}.sh", "--ntasks-per-node=1", flags).wait().ok()
    assert json.loads((run / "flags.json").read_text())["layout"]["world_size"] == 2
    bare.follows(run, tiny)


@pytest.fixture
def stored(run):
    """The flags that resume a run which format 1 stopped at step 3 of 6."""
    shutil.copytree(RELEASE / "run", run)
    return AGAIN | {"data": RELEASE / "corpus.txt"}


@pytest.mark.quick
@pytest.mark.parametrize("script", ["vanilla", "lightning"])
def test_a_run_of_format_1_resumes(train, run, stored, script):
    assert "Resuming from step 3" in train(script, 1, stored).ok().log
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


@pytest.fixture
def later(tmp_path):
    """The variables that run today's package with one more flag, --hidden, and one more precision."""
    shutil.copytree(ROOT / "multinode", tmp_path / "later/multinode")
    flags = tmp_path / "later/multinode/recipe/flags.py"
    text = flags.read_text().replace("    # The run\n", '    hidden: float = flag(0.0, "a later flag")\n')
    flags.write_text(text.replace('"bf16", "fp16"', '"bf16", "fp16", "fp4"'))
    return {"PYTHONPATH": tmp_path / "later"}


def test_a_released_task_keeps_a_field_whose_name_a_later_flag_wants(shell, later, run, tmp_path):
    def train(script, *flags):
        usual = [f"--task={RELEASE / 'task.py'}", "--run_name=run", "--accelerator=cpu"]
        return shell(sys.executable, shutil.copy(script, tmp_path), *usual, *flags, env=later).wait()

    assert "202 parameters" in train(OLD["vanilla"], "--hidden=40", "--stop_after=1").ok().log
    train(ROOT / "vanilla.py", "--resume", "--multinode.hidden=0.5", "--stop_after=2").ok()
    stored = json.loads((run / "flags.json").read_text())
    assert (stored["hidden"], stored["multinode.hidden"]) == (40, 0.5)
    train(OLD["vanilla"], "--resume").refused("older than --multinode.hidden=0.5")


@pytest.mark.quick
@pytest.mark.parametrize("flag", ["--hidden=0.5", "--precision=fp4"])
@pytest.mark.parametrize("script", OLD)
def test_a_released_script_refuses_a_later_flag(shell, later, tmp_path, script, flag):
    shell(sys.executable, OLD[script], flag, "--accelerator=cpu", env=later).wait().refused(
        f"older than {flag}"
    )
    assert not (tmp_path / "runs").exists()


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
    "data in its own __post_init__": """
        class Mine(GPTTask):
            def __post_init__(self):
                self.vocab_size = 256 * self.data.exists()
        """,
    "the names of later flags": """
        class Mine(GPTTask):
            architecture: str = "llama"
            text_field = 7
            def tokenizer(self):
                return lambda text: list(text.encode())
            def read(self):
                return torch.tensor(self.tokenizer()(self.data.read_text())).unfold(0, 17, 16)
            def datasets(self):
                assert self.text_field == 7
                self.val_data = self.read()[-8:]
                return self.read()[:-8], self.val_data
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
    files = subprocess.run(["git", "-C", ROOT, "archive", "f1b3351", "multinode"], capture_output=True)
    if files.returncode:
        pytest.skip("needs a clone with the history")
    (tmp_path / "release").mkdir()
    subprocess.run(["tar", "-xC", tmp_path / "release"], input=files.stdout, check=True)
    return {"PYTHONPATH": tmp_path / "release"}


@pytest.mark.parametrize("name", TASKS_OF_0_1_0)
def test_a_subclass_for_0_1_0_resumes_on_its_curve_and_exports_the_same_names(
    shell, train, tool, release, tiny, run, tmp_path, name
):
    (tmp_path / "mine.py").write_text(IMPORTS + textwrap.dedent(TASKS_OF_0_1_0[name]))
    flags = words(
        tiny | {"task": "mine.py", "max_steps": 6, "batch_size": 24, "checkpoint_every": 3, "run_name": "old"}
    )
    shell(sys.executable, OLD["vanilla"], *flags, env=release).wait().ok()
    shutil.copytree(old := run.with_name("old"), run)
    shutil.rmtree(run / "checkpoints/step_6")
    assert "Resuming from step 3" in train("vanilla", 1, AGAIN).ok().log
    losses = [[row["loss"] for row in rows(one) if "loss" in row] for one in (run, old)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    export.main(run, tmp_path / "new.safetensors", merge=False)
    assert (
        load_file(tmp_path / "new.safetensors").keys() == load.read_weights(old / "checkpoints/step_6").keys()
    )


def test_a_subclass_of_the_hf_task_gets_and_gives_padded_rows(tiny_model, tmp_path):
    class Mine(HFTask):
        def tokenize(self, text):
            return self.tokenizer().encode(text)

    (data := tmp_path / "a.jsonl").write_text('{"text": "a b c"}\n{"text": "of the software"}\n' * 5)
    mine, plain = (kind(model=str(tiny_model), data=data, seq_len=16) for kind in (Mine, HFTask))
    mine.fetch(local_files_only=True)
    train, ids = mine.datasets()[0], mine.tokenize("a b c<end>")
    assert train.shape == (9, 16) and train[0].tolist() == ids + [-100] * (16 - len(ids))
    ours, theirs = mine.collate(list(train[:2])), plain.collate(list(plain.datasets()[0])[:2])
    assert {name: ours[name].tolist() for name in ours} == {name: theirs[name].tolist() for name in theirs}


@pytest.mark.quick
def test_the_images_task_has_its_pixels_and_labels():
    pixels, labels = ImagesTask().pictures
    assert len(pixels) == len(labels) == 1797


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
    chosen = settings.read([*words(stored | {"out_dir": run.parent, "run_name": "run"}), flag])
    choose.fit_to_ranks(chosen, 2)
    assert chosen.flags.strategy == strategy


@pytest.mark.parametrize("script", [OLD["lightning"], ROOT / "lightning_train.py"], ids=["old", "new"])
def test_a_module_may_log_a_step_of_its_own(train, tiny, run, tmp_path, script):
    line = "        return self.model(batch.data) * batch.weight"
    (tmp_path / "mine.py").write_text(
        script.read_text().replace(line, f'        self.log("step", 99.0)\n{line}')
    )
    train(tmp_path / "mine.py", 1, tiny, max_steps=5).ok()
    assert [row["step"] for row in rows(run) if "loss" in row] == [1, 2, 3, 4, 5]
