"""A Lightning project with Autosave does what it would in one unbroken run of plain Lightning."""

import re

import pytest
from harness import SUPPORT, Forked, beyond, need_strategy, steps_saved

from multinode.checkpoint import manifest


@pytest.fixture
def project(tmp_path):
    return lambda ranks=1, **flags: Forked(tmp_path, SUPPORT / "project.py", ranks, flags).wait()


def notes(log, rank):
    found = re.findall(rf"note {rank} (\w+) (.*)", log)
    return [(kind, [float(word) for word in words.split()]) for kind, words in found]


def assert_same(logs, unbroken, ranks=1):
    """Each job must go on right after the step that it resumes. Returns the notes that were made twice."""
    for rank in range(ranks):
        ours, twice = [], []
        for log in logs:
            if resumed := re.search(r"Resuming from step (\d+)", log):
                before = [kind == "batch" and numbers[1] < int(resumed[1]) for kind, numbers in ours]
                kept = len(before) - before[::-1].index(True)
                ours, twice = ours[:kept], twice + [kind for kind, _ in ours[kept:]]
            ours += notes(log, rank)
        theirs = notes(unbroken, rank)
        assert [kind for kind, _ in ours] == [kind for kind, _ in theirs], "".join(logs)
        for (_, found), (_, expected) in zip(ours, theirs, strict=True):
            assert found == pytest.approx(expected), "".join(logs)
    assert re.search(r"^best .*", logs[-1], re.M)[0] == re.search(r"^best .*", unbroken, re.M)[0]
    return twice


def stop(project, fault, step, ranks=1, **flags):
    """The log of a job that has ended as planned, with this step saved."""
    if fault == "error":
        return project(ranks, fault=f"error:{step + 1}", **flags).failed("the planned fault").log
    log = project(ranks, fault=f"{fault}:{step}", **flags).ok().log
    assert "\nbest " not in log and re.search(rf"step {step}\b", log.splitlines()[-1]), log
    return log


CASES = ["validation", "no validation", "frequent validation", "early stop", "accumulation", "max steps"]
CASES += ["swa", "averaging", "unfreezing"]
SAMPLE = [("max steps", "TERM", None), ("early stop", "error", "ddp")]
EVERY = [(case, fault, ours) for case in CASES for fault in ("TERM", "error") for ours in (None, "ddp")]
EVERY = [one for one in EVERY if (one[0], one[2]) != ("unfreezing", "ddp")]  # which is refused


@pytest.mark.parametrize("case, fault, strategy", [one if one in SAMPLE else beyond(*one) for one in EVERY])
def test_a_stop_after_every_step_changes_nothing(project, run, case, fault, strategy):
    unbroken, logs = project(case=case, plain=1).ok().log, []
    last = int(re.search(r"after (\d+)", unbroken)[1])
    for step in range(1, last + (fault == "TERM")):
        logs.append(stop(project, fault, step, case=case, strategy=strategy))
        assert steps_saved(run)[-1] == step and ("Finished" not in logs[-1] or step == last), logs[-1]
    logs.append(project(case=case, strategy=strategy).ok().log)
    twice = assert_same(logs, unbroken)
    # After a crash, the validation and the epoch's end that followed the saved step are done again.
    assert "batch" not in twice and (fault == "error" or not twice)
    again = project(case=case, strategy=strategy).ok().log
    assert "note" not in again and f"Finished at step {last}" in again, again
    assert re.search(r"^best .*", again, re.M)[0] == re.search(r"^best .*", unbroken, re.M)[0]


@pytest.mark.parametrize(
    "case, data, ranks, strategy",
    [
        ("unfreezing", "workers", 1, None),
        ("swa", "generator", 1, "ddp"),
        ("validation", "counting", 2, None),
        ("no validation", "streamed", 1, None),
        beyond("validation", "persistent", 1, None),
        beyond("validation", "stateful", 2, "ddp"),
        ("helpers", "counted", 1, None),
        beyond("helpers", "counted", 2, "ddp"),
        beyond("validation", "wrapped", 2, None),
        beyond("validation", "two", 1, None),
        beyond("validation", "cycled", 1, None),
        beyond("validation", "in place", 1, None),
        beyond("validation", "mixed", 1, None),
        beyond("validation", "resampled", 1, None),
        *(beyond("validation", "shuffled", 2, name) for name in ("fsdp", "fairscale", "horovod")),
    ],
)
def test_each_rank_goes_on_with_its_own_data_and_generators(project, case, data, ranks, strategy):
    need_strategy(strategy or "ddp")
    flags = {"case": case, "data": data, "strategy": strategy}
    logs = [stop(project, "TERM", step, ranks, **flags) for step in (2, 6, 7)]
    logs.append(project(ranks, **flags).ok().log)
    assert not assert_same(logs, project(ranks, plain=1, **flags).ok().log, ranks)
    assert not re.search("^Warning: ", "".join(logs), re.M)


def test_a_resume_on_the_simulated_gpu_changes_nothing(tmp_path):
    def simulate(folder, **flags):
        (tmp_path / folder).mkdir(exist_ok=True)
        flags |= {"case": "validation", "accelerator": "cuda", "strategy": "ddp"}
        env = {"SCRIPT": SUPPORT / "project.py"}
        return Forked(tmp_path / folder, SUPPORT / "simulated_cuda.py", 1, flags, env).wait().ok().log

    assert not assert_same([simulate("resumed", fault="TERM:5"), simulate("resumed")], simulate("unbroken"))


def test_a_stop_in_a_validation_saves_what_was_there_before_it(project):
    logs = [stop(project, "TERM-validating", 3, case="validation", every=0)]
    logs.append(project(case="validation").ok().log)
    assert not assert_same(logs, project(case="validation", plain=1).ok().log)


@pytest.mark.parametrize("case", ["empty validation", "start hook"])
def test_a_validation_without_batches_and_a_callbacks_start_hook_disturb_no_resume(project, case):
    logs = [stop(project, "TERM", 4, case=case, every=0), project(case=case).ok().log]
    assert not assert_same(logs, project(case=case, plain=1).ok().log)


def test_a_save_names_the_modules_that_a_resumed_job_would_lack(project):
    warnings = re.findall("^Warning: .*", stop(project, "TERM", 2, case="new parts"), re.M)
    assert all(name in "".join(warnings) for name in ("WithNewParts.dropout", "module.adapter.weight"))


def test_a_signal_ends_a_long_replay(project):
    stop(project, "TERM", 2, case="validation", data="streamed")
    project(case="validation", data="streamed", signalled=1).failed("has trained nothing", "state_dict()")


@pytest.mark.parametrize(
    "before, step, after, repeated", [(1, 2, 2, 0), (2, 1, 3, 8), beyond(2, 2, 1, 0), beyond(2, 3, 1, 0)]
)
def test_other_ranks_go_on_at_the_same_share_of_the_epoch(project, before, step, after, repeated):
    flags = {"case": "validation", "data": "split", "batches": 6, "epochs": 1}
    first, second = stop(project, "TERM", step, before, **flags), project(after, **flags).ok().log

    def of_all(log, wanted):
        return [numbers[3:] for rank in range(3) for kind, numbers in notes(log, rank) if kind == wanted]

    samples = sum(of_all(first + second, "samples"), [])
    assert set(samples) == set(range(24)) and len(samples) == 24 + repeated
    assert ("may repeat some samples" in second) == bool(repeated)
    draws = sum(of_all(first + second, "draws"), [])
    assert len(set(draws)) == len(draws) and len(of_all(second, "validation")) == after


@pytest.mark.matrix
def test_batches_that_take_too_long_to_read_again_are_skipped(project):
    logs = [stop(project, "TERM", 5, case="validation", data="slow")]
    logs.append(project(case="validation", data="slow").ok().log)
    assert "they draw other numbers" in logs[-1]
    assert not assert_same(logs, project(case="validation", data="slow", plain=1).ok().log)


@pytest.mark.matrix
def test_a_loader_with_a_state_is_refused_on_other_ranks(project):
    stop(project, "TERM", 2, case="validation", data="counting")
    project(2, case="validation", data="counting").refused("for 1 ranks, and this job has 2")


@pytest.mark.parametrize("top, every, step", [(1, 4, 7), beyond(2, 4, 7), beyond(-1, 4, 7), beyond(1, 0, 4)])
def test_model_checkpoint_leaves_the_files_of_an_unbroken_run(project, tmp_path, top, every, step):
    flags = {"case": "improving", "top": top, "every": every}
    unbroken = project(plain=1, **flags).ok().log
    assert_same([stop(project, "error", step, **flags), project(**flags).ok().log], unbroken)
    ours, theirs = (sorted(tmp_path.glob(f"{folder}/**/*.ckpt")) for folder in ("logs", "plain"))
    assert [file.name for file in ours] == [file.name for file in theirs] and ours[-1].name == "last.ckpt"


def test_an_error_at_the_end_of_a_resumed_epoch_ends_the_job(project):
    stop(project, "TERM", 3, case="failing end")
    assert "note 0 batch" not in project(case="failing end").failed("the user's own error").log


def test_outputs_that_no_checkpoint_can_hold_are_refused_after_one_step(project):
    assert project(case="objects").refused("Module.outputs holds a Size").log.count("note") == 1


def test_an_order_that_cannot_be_found_again_stops_the_resume(project):
    stop(project, "TERM", 5, case="validation", data="hidden")
    assert "note 0" not in project(case="validation", data="hidden").refused("another order").log


@pytest.mark.parametrize("case", ["network", beyond("async")])
def test_a_network_among_the_hyperparameters_or_a_slow_writer_spoils_no_checkpoint(project, case):
    assert_same(
        [stop(project, "TERM", 4, case=case), project(case=case).ok().log],
        project(case=case, plain=1).ok().log,
    )


def test_what_lightning_would_not_load_is_refused_at_the_first_save(project, run):
    project(case="object").refused("fractions.Fraction", "weights_only=False")
    assert steps_saved(run) == [1]
    assert project(case="object", trusted=1).ok().began == 1


def test_a_checkpoint_without_the_ranks_files_resumes(project, run):
    """As earlier releases wrote them. The epoch's outputs are gone."""
    stop(project, "TERM", 6, case="validation")
    folder = run / "checkpoints/step_6"
    about = manifest.read(folder)
    (folder / "rank_0.pt").unlink()
    del about["files"]["rank_0.pt"]
    manifest.write(folder, 6, about["tied"], about["files"])
    log = project(case="validation").ok().log
    assert log.count("Module.on_train_epoch_end() is left out") == 1 and log.count("note 0 epoch") == 1
    assert "Finished at step 9" in log


@pytest.mark.parametrize(
    "strategy",
    ["deepspeed", *map(beyond, ["deepspeed_stage_1", "deepspeed_stage_3", "fairscale", "horovod"])],
)
def test_an_epochs_last_batch_makes_a_step_of_its_own(project, strategy):
    need_strategy(strategy)
    flags = {"case": "short last step", "batches": 5, "epochs": 4, "strategy": strategy}
    logs = [stop(project, "TERM", 4, 2, **flags), project(2, **flags).ok().log]
    assert "Finished at step 12" in logs[-1]
    assert_same(logs, project(2, plain=1, **flags).ok().log, ranks=2)


@pytest.mark.parametrize("strategy", [None, beyond("ddp")])
def test_the_learning_rate_finder_neither_saves_nor_disturbs_a_resume(project, run, strategy):
    logs = [project(case="finder", strategy=strategy, fault="TERM:4").ok().log]
    logs.append(project(case="finder", strategy=strategy).ok().log)
    assert steps_saved(run) == [8, 9]
    assert notes(logs[-1], 0)[-8:] == notes(project(case="finder", plain=1).ok().log, 0)[-8:]


@pytest.mark.parametrize("case", ["validation", beyond("no validation")])
def test_a_finished_run_goes_on_with_more_epochs_on_more_ranks(project, case):
    flags = {"case": case, "data": "fixed"}
    logs = [project(epochs=2, **flags).ok().log, project(2, **flags).ok().log]
    assert "batch" not in assert_same(logs, project(plain=1, **flags).ok().log)


@pytest.mark.parametrize(
    "case, strategy, message",
    [
        ("unfreezing", "ddp", "BackboneFinetuning adds parameter groups"),
        ("averaging", "fsdp", "EMAWeightAveraging copies the model"),
        beyond("averaging", "deepspeed_stage_3", "EMAWeightAveraging copies the model"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_training(project, case, strategy, message):
    need_strategy(strategy)
    assert "note" not in project(2, case=case, strategy=strategy).refused(message).log
