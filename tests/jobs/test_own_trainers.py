"""transformers' Trainer and a loop under accelerate go on after a signal or a kill as if there was none."""

import re

import pytest
from harness import ROOT, SUPPORT, Forked, beyond, steps_saved

from multinode.checkpoint import manifest

TRAINER, ACCELERATE = SUPPORT / "own_trainer.py", ROOT / "examples/own_accelerate.py"


def results(log):
    """A step that was trained again counts as it was the last time."""
    return dict(re.findall(r"result (.*): (.*)", log))


@pytest.fixture
def trainer(tmp_path):
    """It has three epochs of four steps."""
    return lambda ranks=2, env=None, **flags: Forked(tmp_path, TRAINER, ranks, flags, env).wait()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    found = results(Forked(tmp_path_factory.mktemp("unbroken"), TRAINER, 2, {}).wait().ok().log)
    assert len(found) == 12 + 3 + 1
    return found


@pytest.mark.parametrize(
    "stop, strategy", [(8, "no"), beyond(6, "no"), beyond(8, "epoch"), beyond(8, "steps")]
)
def test_the_trainer_stops_at_a_signal(trainer, unbroken, run, stop, strategy):
    flags = {"save_strategy": strategy, "save_steps": 4}
    first = trainer(env={"FAULT": f"SIGTERM:1:{stop - 1}"}, **flags).ok().log
    assert f"Stopped at step {stop}, saved" in first and "at the end" not in first
    second = trainer(**flags).ok().log
    assert f"Resuming from step {stop}." in second and "Finished at step 12, saved" in second
    assert results(first + second) == unbroken
    assert all(manifest.damage(path) is None for path in run.glob("checkpoints/step_*"))


def test_a_kill_while_the_trainer_replaces_its_only_checkpoint(trainer, unbroken, run, tmp_path):
    flags = {"save_steps": 3, "save_total_limit": 1}
    first = trainer(env={"FAULT": "writing:1:6"}, **flags).failed("rank 1 on", "died").log
    assert steps_saved(run) == [3] and (tmp_path / "models/run/checkpoint-6").exists()
    assert results(first + trainer(**flags).ok().log) == unbroken


@pytest.mark.parametrize("later", ["plain", "ours"])
def test_a_later_trainer_with_the_same_output_dir_leaves_the_checkpoints_whole(trainer, run, tmp_path, later):
    trainer(1, max_steps=2).ok()
    theirs, ours = tmp_path / "models/run/checkpoint-2/optimizer.pt", run / "checkpoints/step_2/optimizer.pt"
    if later == "plain":
        theirs.write_bytes(b"written in place")
    else:
        theirs.unlink()
        theirs.hardlink_to(ours)  # as earlier releases left it
        trainer(1, max_steps=2, folder="second", output_dir="models/run", learning_rate=0.5).ok()
    assert manifest.damage(ours.parent) is None


def test_what_the_trainer_would_not_load_is_refused_at_the_first_save(trainer, run):
    trainer(1, {"NUMPY_RATE": 1}, save_steps=1).refused("optimizer.pt holds numpy")
    assert steps_saved(run) == [1]


def test_saves_by_the_clock_do_not_pile_up_and_a_finished_run_stays(trainer, run, tmp_path):
    flags = {"minutes": "1.0e-9", "save_steps": 5, "max_steps": 11, "lr_scheduler_type": "constant"}
    end = results(trainer(1, **flags).ok().log)["at the end"]
    kept = {path.name for path in tmp_path.glob("models/run/checkpoint-*")}
    assert kept == {f"checkpoint-{step}" for step in (5, 9, 10, 11)} and steps_saved(run) == [10, 11]
    assert results(trainer(1, **flags).ok().log)["at the end"] == end and steps_saved(run) == [10, 11]
    trainer(1, {"FROM_SCRATCH": 1}, **flags).failed("has step 11 already", "autosave.latest()")


@pytest.mark.matrix
@pytest.mark.parametrize("strategy", ["epoch", "best"])
def test_the_best_model_is_loaded_after_a_stop(trainer, strategy):
    flags = {"save_strategy": strategy, "load_best_model_at_end": "true", "save_total_limit": 1}
    flags |= {"metric_for_best_model": "loss"}
    expected = results(trainer(folder="unbroken", **flags).ok().log)
    first = trainer(env={"FAULT": "SIGTERM:0:7"}, **flags).ok().log
    assert "Stopped at step" in first and results(first + trainer(**flags).ok().log) == expected


@pytest.mark.parametrize("name", ["save_only_model", beyond("enable_jit_checkpoint")])
def test_what_would_spoil_a_resume_is_refused(trainer, name):
    trainer(1, **{name: "true"}).refused(f"cannot work with {name}")


def test_ranks_that_would_train_alone_are_refused(trainer):
    trainer(env={"ACCELERATE_USE_CPU": "false"}).refused("counts 1 ranks, and the job has 2")


def test_accelerate_goes_on_after_a_kill_and_a_signal(tmp_path, held, run):
    def start(fault, **more):
        flags = {"script": ACCELERATE, "folder": "runs/run", "save_every": 4, "accelerator": "cpu"} | more
        (tmp_path / "struck").unlink(missing_ok=True)
        return Forked(tmp_path, SUPPORT / "struck.py", 2, flags, {"FAULT": fault})

    def losses(log):
        return dict(re.findall(r"^step (\d+)  loss (.*)", log, re.MULTILINE))

    expected = losses(start("hold:0:0", folder="unbroken").wait().ok().log)
    log = start("mid_save:1:12").wait().failed("rank 1 on", "died").log
    assert steps_saved(run) == [4, 8]
    job = start("hold:1:15")
    held()
    job.ranks[1].terminate()
    log += job.wait().ok().log
    assert steps_saved(run)[-1] == 15
    assert losses(log + start("hold:0:0").wait().ok().log) == expected and len(expected) == 30
