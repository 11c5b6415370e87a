"""A user's own task keeps the promises, and a mistake in it points at its line."""

import bare
import pytest
import torch
from harness import PAIRS, ROOT, SCRIPTS, TASKS, beyond, rows, sample
from safetensors.torch import load_file, save_file

from multinode.checkpoint.load import read_weights

FEATURES = [
    "frozen",
    "tied",
    "buffers",
    "ragged",
    "small_validation",
    "loaded",
    "sgd",
    "scalar",
    "adafactor",
    "unused",
]
WITH_ZERO_3 = PAIRS + [(script, "deepspeed_stage_3") for script in SCRIPTS]
REFUSED = {
    "unused": {"fsdp", "deepspeed", "deepspeed_stage_3", "fairscale", "horovod"},
    "adafactor": {"fsdp", "deepspeed", "deepspeed_stage_3"},
    "scalar": {"fsdp"},
}


@pytest.fixture
def awkward(tmp_path, monkeypatch):
    save_file({"weight": torch.linspace(-1, 1, 77).view(11, 7).cos()}, tmp_path / "embedding.safetensors")
    monkeypatch.setenv("EMBEDDING", str(tmp_path / "embedding.safetensors"))
    training = {"global_batch_size": 12, "max_steps": 20, "warmup_steps": 4, "lr": 0.01, "grad_clip": 0.2}
    return {"task": TASKS / "awkward.py", "log_every": 1, "accelerator": "cpu"} | training


def stop_and_resume(train, script, strategy, flags):
    train(script, 3, flags, strategy=strategy, stop_after=7).ok()
    train(script, 2, flags, resume=True).ok()


@pytest.mark.parametrize(
    "script, strategy", sample(WITH_ZERO_3, lambda *pair: WITH_ZERO_3.index(pair) % 4 in (0, 3))
)
def test_all_that_a_strategy_takes_at_once(train, awkward, run, script, strategy):
    taken = [
        name
        for name in FEATURES
        if strategy not in REFUSED.get(name, ()) and name not in ("sgd", "adafactor")
    ]
    flags = awkward | {"features": ",".join(taken)}
    stop_and_resume(train, script, strategy, flags)
    bare.follows(run, flags)


CHOSEN = {
    ("vanilla", "fsdp"): "scalar",
    ("lightning", "deepspeed"): "adafactor",
    ("vanilla", "horovod"): "unused",
}
CHOSEN |= {
    ("lightning", "fairscale"): "adafactor",
    ("vanilla", "deepspeed"): "sgd",
    ("lightning", "ddp"): "unused",
}
# The test above has the other features, and these where they are taken.
ALONE = [(*pair, feature) for pair in WITH_ZERO_3 for feature in ("sgd", "adafactor", "unused")]
ALONE += [(script, "fsdp", "scalar") for script in SCRIPTS]


@pytest.mark.parametrize(
    "script, strategy, feature", sample(ALONE, lambda *case: CHOSEN.get(case[:2]) == case[2])
)
def test_a_feature_follows_the_curve_or_is_refused_by_name(train, awkward, run, script, strategy, feature):
    flags = awkward | {"features": feature}
    if strategy in REFUSED.get(feature, ()):
        assert feature in train(script, 2, flags, strategy=strategy).refused("--strategy=").log.lower()
        assert not run.exists()
    else:
        stop_and_resume(train, script, strategy, flags)
        bare.follows(run, flags)


@pytest.mark.parametrize("script, strategy", sample(WITH_ZERO_3, lambda *pair: pair in WITH_ZERO_3[2::4]))
@pytest.mark.parametrize("precision", ["bf16", beyond("fp32")])
def test_batchnorm_trains_and_resumes(train, awkward, run, script, strategy, precision):
    stop_and_resume(train, script, strategy, awkward | {"features": "batchnorm", "precision": precision})
    losses = [row["loss"] for row in rows(run) if "loss" in row]
    assert sum(losses[-5:]) < 0.9 * sum(losses[:5])
    assert read_weights(run / "checkpoints/step_20")["norm.num_batches_tracked"] == 7 * 2 + 13 * 2


@pytest.mark.parametrize(
    "script, strategy", sample(WITH_ZERO_3, lambda script, strategy: script == "vanilla")
)
def test_unused_parameters_that_are_not_declared_are_named(train, awkward, script, strategy):
    train(script, 2, awkward, strategy=strategy, features="undeclared").refused(
        "on 4 of", "unused_parameters"
    )


@pytest.mark.quick
def test_the_example_learns_and_its_fields_are_flags(train, tool, run):
    assert len((ROOT / "examples/task.py").read_text().splitlines()) <= 30
    train("vanilla", 2, {"task": ROOT / "examples/task.py", "hidden": 40, "lr": 0.01, "max_steps": 200}).ok()
    assert rows(run)[-1]["val_accuracy"] > 0.9
    tool("export", run, "-o", run / "mine.safetensors").ok()
    assert load_file(run / "mine.safetensors")["0.weight"].shape == (40, 2)


@pytest.mark.quick
@pytest.mark.parametrize(
    "old, new, message",
    [
        ("nn.GELU()", "nn.Gelu()", "task.py:14: AttributeError"),
        ("class Rings(Task):", "class Rings(Task)", "task.py:10: SyntaxError"),
        ("import torch\n", "import toch\n", "task.py:3: ModuleNotFoundError"),
        ("def loss", "def los", "task.py:10: Rings has no method loss()"),
        ("hidden: int", "resume: int", "'resume' has a name that is taken"),
        ("TensorDataset(points[:4500], labels[:4500])", "iter(points)", "task.py:16: the training set is a"),
        ("points[4500:], labels[4500:]", "points[:0], labels[:0]", "the validation set is empty"),
    ],
)
def test_a_mistake_is_refused_at_its_line(train, run, tmp_path, old, new, message):
    (tmp_path / "task.py").write_text((ROOT / "examples/task.py").read_text().replace(old, new))
    train("vanilla", 2, {"task": "task.py"}).refused(message)
    assert not run.exists()


def test_a_mistake_in_a_sample_is_refused_at_its_line_though_a_worker_reads_it(train, run, tmp_path):
    more = "\n    def collate(self, samples):\n        return {}['x']\n"
    (tmp_path / "task.py").write_text(text := (ROOT / "examples/task.py").read_text() + more)
    result = train("vanilla", 1, {"task": "task.py", "workers": 1})
    result.refused(f"task.py:{len(text.splitlines())}: KeyError: 'x'\n    return {{}}['x']")
    assert not run.exists()


@pytest.mark.parametrize("kind, ranks", [("indexed", 2), ("stream", 1)])
def test_only_loader_workers_read_samples(train, tmp_path, kind, ranks):
    flags = {"task": TASKS / "zipped.py", "kind": kind, "workers": 2, "global_batch_size": 8, "max_steps": 6}
    flags |= {"eval_every": 2, "accelerator": "cpu"}
    train("vanilla", ranks, flags).ok()
    train("vanilla", 1, flags, run_name="dry", dry_run=True).ok()  # which traces the model on a batch
    assert set((tmp_path / "readers").read_text().split()) == {"worker"}


def test_a_mistake_in_the_loss_points_at_its_line(train, tmp_path):
    (tmp_path / "task.py").write_text(
        (ROOT / "examples/task.py").read_text().replace("Linear(2,", "Linear(3,")
    )
    train("lightning", 2, {"task": "task.py"}).failed("task.py:23: RuntimeError")


def test_the_workers_of_a_validation_end_with_it(start, tiny, held):
    flags = tiny | {"task": TASKS / "faulty.py", "workers": 2, "eval_every": 1}
    job = start("lightning", 1, flags, env={"FAULT": "hold:0:9"})
    held()
    rank = job.processes()[0]
    workers = [child for child in rank.children() if child.cmdline() == rank.cmdline()]
    assert job.log.count("val_loss") == 4 and len(workers) == 2  # training's own
    job.processes()[0].terminate()
    job.wait().ok()


def test_a_task_imports_its_neighbours_and_prepares_once(train, tmp_path):
    folder = tmp_path / "my code"
    folder.mkdir()
    (folder / "rings.py").write_text((ROOT / "examples/task.py").read_text())
    (folder / "mine.py").write_text(
        "from rings import Rings\n"
        "class Mine(Rings):\n"
        "    def prepare(self):\n"
        "        with open('prepared', 'a') as file: file.write('once')\n"
    )
    train("vanilla", 3, {"task": folder / "mine.py", "max_steps": 2}).ok()
    assert (tmp_path / "prepared").read_text() == "once"
