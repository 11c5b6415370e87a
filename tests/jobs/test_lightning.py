"""lightning_train.py, edited as a Lightning user would, does what Lightning's docs say."""

import csv
import json
import re

import bare
import pytest
from harness import FIVE, SCRIPTS, TASKS, beyond, rows, steps_saved

AGAIN = {"resume": True, "accelerator": "cpu"}
EVERY = [*FIVE, "deepspeed_stage_3"]
IMPORTS = "from lightning.pytorch.callbacks import *\nfrom lightning.pytorch.loggers import CSVLogger\n"


def only(*chosen):
    return [name if name in chosen else beyond(name) for name in EVERY]


@pytest.fixture
def edited(tmp_path):
    def edited(*changes, callbacks=""):
        text = SCRIPTS["lightning"].read_text()
        usual = [("import torch\n", f"import torch\n{IMPORTS}"), ("autosave],", f"autosave, {callbacks}],")]
        for old, new in [*usual, *changes]:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (tmp_path / "mine.py").write_text(text)
        return tmp_path / "mine.py"

    return edited


@pytest.mark.parametrize("strategy", only("ddp"))
@pytest.mark.parametrize("fault", ["hold:1:10", "exception:1:15"], ids=["before validating", "after"])
def test_early_stopping_keeps_its_patience_across_a_resume(edited, start, tiny, run, held, strategy, fault):
    # Only the first validation improves by so much, so the fourth ends the run.
    script = edited(callbacks='EarlyStopping("val_loss", min_delta=100, patience=3)')
    flags = tiny | {"task": TASKS / "faulty.py", "eval_every": 3, "checkpoint_every": 3, "strategy": strategy}
    job = start(script, 2, flags, env={"FAULT": fault})
    held()
    job.ranks[1].terminate()
    job.wait()
    assert steps_saved(run)[-1] == 6
    assert (run / "checkpoints/step_6/validated.pt").exists() == fault.startswith("exception")
    assert "at step 12, saved" in start(script, 1, AGAIN).wait().ok().log
    assert [row["step"] for row in rows(run) if "val_loss" in row] == [3, 6, 9, 12]


@pytest.mark.parametrize("strategy", only("ddp", "fsdp", "deepspeed"))
def test_model_checkpoint_keeps_the_best_and_validate_sees_trained_weights(
    edited, train, tiny, run, strategy
):
    after = (
        "    for path in (None, 'best'):\n"
        "        scores = trainer.validate(module, datamodule=data, ckpt_path=path, verbose=False)\n"
        "        job.say(f'validated {scores[0][\"val_loss\"]}')\n"
    )
    # By mode="max", the best is the first, which the second job must remember.
    callback = 'ModelCheckpoint(monitor="val_loss", mode="max", filename="{step}")'
    script = edited(("autosave.latest())\n", f"autosave.latest())\n{after}"), callbacks=callback)
    train(script, 2, tiny, strategy=strategy, stop_after=16, checkpoint_every=8).ok()
    log = train(script, 2, AGAIN).ok().log
    bare.follows(run, tiny)
    assert [path.name for path in run.glob("lightning/checkpoints/*")] == ["step=8.ckpt"]
    scores = [row["val_loss"] for row in rows(run) if "val_loss" in row]
    found = [float(score) for score in re.findall(r"validated (\S+)", log)]
    assert found == pytest.approx([scores[-1], scores[0]], abs=1e-5)


@pytest.mark.parametrize("strategy", only("fairscale", "horovod"))
def test_an_own_optimizer_scheduler_logger_and_monitor(edited, train, tiny, run, strategy):
    own = "optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)\n        return [optimizer], "
    script = edited(
        ("return [optimizer], ", own),
        ("Schedule(optimizer, self.flags, self.task)", "torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)"),
        ("logger=False,", "logger=CSVLogger(run.path, 'csv'), log_every_n_steps=1,"),
        callbacks='LearningRateMonitor("step")',
    )
    train(script, 1, tiny, run_name="whole").ok()
    train(script, 2, tiny, strategy=strategy, stop_after=8).ok()
    train(script, 3, AGAIN).ok()
    ours, once = ([row for row in rows(at) if "loss" in row] for at in (run, run.with_name("whole")))
    rates = [0.5 * 0.5 ** (step // 3) for step in range(20)]
    assert [row["lr"] for row in ours] == pytest.approx(rates)
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in once], abs=1e-5)

    files = sorted(run.glob("csv/version_*/metrics.csv"))
    logged = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]

    def column(name):
        return {int(row["step"]): float(row[name]) for row in logged if row.get(name)}

    monitored = next(name for name in logged[0] if name.startswith("lr-"))
    assert column(monitored) == pytest.approx(dict(enumerate(rates)))
    assert column("loss") == pytest.approx(dict(enumerate(row["loss"] for row in ours)))
    assert list(column("val_loss")) == [7, 15, 19]


@pytest.mark.parametrize("strategy", only("ddp", "deepspeed_stage_3"))
def test_the_trainers_precision_really_computes_in_bf16(edited, train, tiny, run, tmp_path, strategy):
    script = edited(("logger=False,", 'logger=False, precision="bf16-mixed",'))
    train(script, 2, tiny, strategy=strategy, task=TASKS / "observed.py").ok()
    assert json.loads((tmp_path / "seen_0.json").read_text())["dtypes"] == ["torch.bfloat16"]
    bare.follows(run, tiny, loss=1e-2, norm=1e-1)


@pytest.mark.quick
def test_what_the_module_logs_goes_to_the_right_lines(edited, train, tiny, run):
    script = edited(
        ("        return self.model(batch", "        self.log('mine', 3.0)\n        return self.model(batch"),
        ("        values = ", "        self.log('score', 4.0, batch_size=1)\n        values = "),
    )
    train(script, 1, tiny, max_steps=10).ok()
    assert [(row.get("mine"), row.get("score")) for row in rows(run)[-4:]] == [
        (None, 4),
        (3, None),
        (3, None),
        (None, 4),
    ]


def test_weight_averaging_goes_on_across_a_resume(edited, train, tiny, run):
    script = edited(callbacks="EMAWeightAveraging(decay=0.8)")
    train(script, 1, tiny, run_name="whole").ok()
    train(script, 2, tiny, stop_after=8).ok()
    train(script, 2, AGAIN).ok()
    for key in ("loss", "val_loss"):
        ours, once = ([row[key] for row in rows(at) if key in row] for at in (run, run.with_name("whole")))
        assert ours == pytest.approx(once, abs=1e-5)
    assert abs(once[-1] - bare.curve(tiny).val_loss) > 1e-3  # it was the average that was validated
