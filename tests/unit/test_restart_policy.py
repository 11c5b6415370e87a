"""When a job starts again, on which nodes, and from which checkpoint."""

import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from multinode.cluster.restart import policy, requeue, resuming
from multinode.cluster.restart.policy import Facts
from multinode.cluster.watch.diagnosis import Failure
from multinode.errors import InputError

pytestmark = pytest.mark.quick
FACTS = Facts(2, ["a", "b"], counts_steps=True, allocated=["a", "b", "c"])


def failure(kind="killed", step=5, **more):
    return Failure(kind, [1], step, "", "", **more)


def decisions(*events, facts=FACTS):
    """Each event is a failure, and the newest checkpoint at that time."""
    history = []
    for failed, saved in events:
        yield (decision := policy.decide(failed, history, facts._replace(saved=saved)))
        history += [decision.entry] * (decision.action != "stop")


def actions(*events, **facts):
    return [decision.action for decision in decisions(*events, facts=FACTS._replace(**facts))]


def test_restarts_are_counted_from_the_last_new_checkpoint():
    events = [(failure(), saved) for saved in (0, 0, 0, 4, 4, 4)]
    assert actions(*events) == ["restart", "restart", "stop"] * 2


def test_an_error_is_tried_once_more():
    assert actions((failure("error"), 4), (failure("error"), 4)) == ["restart", "stop"]
    assert actions((failure("error"), 4), (failure("error", 6), 4)) == ["restart", "restart"]
    assert actions((failure("error", 1), 0), (failure("final"), 0)) == ["stop", "stop"]
    assert actions((failure("error", 0), 8), has_older=True) == ["restart"]


KINDS = st.sampled_from(["killed", "silent", "stuck", "hardware", "error", "final"])


@given(st.lists(st.tuples(st.builds(failure, KINDS, st.integers(0, 9)), st.integers(0, 2))))
def test_no_node_is_left_out_for_what_does_not_point_at_it(events):
    assert not any(decision.nodes or decision.action == "requeue" for decision in decisions(*events))


@given(st.lists(st.builds(failure, KINDS, st.integers(0, 9), blames_node=st.booleans())), st.booleans())
def test_a_job_that_saves_nothing_ends(failures, has_older):
    taken = actions(*((failed, 0) for failed in failures), has_older=has_older, can_requeue=True)
    assert len(taken) - taken.count("stop") <= FACTS.max_restarts


@pytest.mark.parametrize(
    "facts, action, nodes",
    [
        ({}, "restart", ["a", "c"]),
        ({"allocated": ["a", "b"], "global_batch_size": 8}, "restart", ["a"]),
        ({"allocated": ["a", "b"], "can_requeue": True}, "requeue", ["b"]),
        ({"allocated": ["a", "b"]}, "restart", ["a", "b"]),
    ],
)
def test_a_node_that_is_blamed_twice(facts, action, nodes):
    first, second = decisions(*[(failure(blames_node=True), 0)] * 2, facts=FACTS._replace(**facts))
    assert (first.action, first.nodes, second.action, second.nodes) == ("restart", [], action, nodes)


@pytest.fixture
def batch_job(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {"SLURM_JOB_ID": "77", "ENVIRONMENT": "BATCH"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv(resuming.ARGUMENTS, "--from {checkpoint}")
    monkeypatch.setenv(resuming.CHECKPOINTS, "out/**/step_*")


@pytest.fixture
def start(batch_job, monkeypatch, tmp_path):
    """Start the job for the first time, and then once more at each call. Returns the added arguments."""
    first, starts = resuming.prepare(["train.py"], tmp_path / "logs"), iter(range(1, 99))

    def start():
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(next(starts)))
        return resuming.prepare(["train.py"], tmp_path / "logs")["resume"][1:]

    def save(name, dated=None, size=1):
        time.sleep(0.02)  # a file's time has the kernel's coarse ticks
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(size))
        if dated:
            os.utime(tmp_path / name, (first["started"] + dated,) * 2)

    assert first["resume"] == []
    start.save = save
    return start


def test_requeues_go_on_only_while_the_script_saves(start):
    for step in range(8, 13):
        start.save(f"out/a/b/step_{step}")
        assert start() == [f"out/a/b/step_{step}"]
    start(), start()
    with pytest.raises(InputError, match="3 times in a row"):
        start()


def test_a_checkpoint_is_this_jobs_newest_whole_one(start, tmp_path):
    start.save("out/step_90/weights", -86400)
    start.save("out/step_90/eval.json")
    assert start() == []
    start.save("out/step_4/weights", size=3 * 2**20)
    start.save("out/step_8/weights", size=900), start.save("out/step_8/copied_config.yaml", -86400)
    start.save("out/step_4/eval.json"), start.save("out/step_4/samples.txt")
    (tmp_path / "out/step_12").mkdir()
    assert start() == ["out/step_8"]


def test_a_checkpoint_that_is_dated_in_the_future_is_not_this_jobs(batch_job, tmp_path):
    (tmp_path / "out").mkdir(), (tmp_path / "out/step_9").write_text("weights")
    os.utime("out/step_9", (time.time() + 3600,) * 2)
    time.sleep(0.02)
    assert resuming.checkpoints(resuming.prepare(["train.py"], tmp_path / "logs")["started"], []) == []


@pytest.mark.parametrize(
    "pattern, accepted",
    [("sweep/*/last.ckpt", False), ("lr%a*/x", False), ("lr%a/*", True), ("{job}/*", True), ("s/3/*", True)],
)
def test_the_elements_of_an_array_must_be_told_apart(batch_job, monkeypatch, tmp_path, pattern, accepted):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir("project")
    for name, value in {"SLURM_ARRAY_TASK_ID": "3", "SLURM_ARRAY_JOB_ID": "70"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv(resuming.CHECKPOINTS, pattern)
    if accepted:
        assert resuming.read_arguments() == ["--from", "{checkpoint}"]
    else:
        pytest.raises(InputError, resuming.read_arguments)


@pytest.mark.parametrize("least, gives_up", [(0, False), (1, True)])
def test_one_step_in_each_job_is_progress_unless_it_was_mostly_start_up(
    batch_job, monkeypatch, tmp_path, least, gives_up
):
    def requeue_after(step):
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(step))
        requeue.count(tmp_path, step, "the time limit", least)

    for step in (1, 2, 3, 3):  # a restart of the ranks is no further requeue
        requeue_after(step)
    if gives_up:
        pytest.raises(InputError, requeue_after, 4)
    else:
        requeue_after(4)
