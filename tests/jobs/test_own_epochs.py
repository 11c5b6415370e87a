"""A loop over epochs stops after any step, and goes on as if it had not."""

import json
import re

import pytest
from harness import SUPPORT, Forked, beyond, steps_saved


def results(log):
    return dict(re.findall(r"^result (.*): (.*)", log, re.MULTILINE))


@pytest.fixture
def train(tmp_path):
    """It has three epochs of four batches. A signal in one step ends the job after the next."""
    return lambda ranks=2, **flags: Forked(tmp_path, SUPPORT / "own_epochs.py", ranks, flags).wait()


@pytest.mark.parametrize(
    "loader", ["workers", "stateful", *map(beyond, ["distributed", "shuffled", "generator", "stream"])]
)
def test_stops_within_an_epoch_and_at_its_end_change_nothing(train, run, loader):
    unbroken, log = results(train(loader=loader, folder="unbroken").ok().log), ""
    for step in (2, 4, 6):
        log += train(loader=loader, fault=f"SIGTERM:{step - 1}").ok().log
        assert steps_saved(run)[-1] == step
        assert len(re.findall(r"^result 0 \d \d loss", log, re.MULTILINE)) == step
    if loader != "stateful":  # torchdata draws one number more when it loads the state of a finished epoch
        log += train(loader=loader, epochs=2).ok().log
        assert steps_saved(run)[-1] == 8
    assert results(log + train(loader=loader).ok().log) == unbroken and len(unbroken) == 2 * (24 + 6)


@pytest.mark.parametrize("loader", ["generator", *map(beyond, ["persistent", "slow"])])
@pytest.mark.newest
def test_a_kill_changes_nothing(train, run, loader):
    flags = {"loader": loader, "noise": int(loader == "generator"), "every": 3}
    unbroken = results(train(folder="unbroken", **flags).ok().log)
    log = train(fault="SIGKILL:8", **flags).failed("rank 1 on", "died").log
    assert steps_saved(run) == [3, 6]
    log += train(**flags).ok().log
    assert results(log) == unbroken and ("draw other numbers" in log) == (loader != "generator")


def test_no_save_comes_between_the_batches_of_a_step(train, run):
    flags = {"loader": "shuffled", "accumulation": 2}
    unbroken = results(train(1, folder="unbroken", **flags).ok().log)
    log = train(1, fault="SIGUSR1:2", **flags).ok().log
    assert steps_saved(run) == [3] and list(results(log))[-1] == "0 1 1 loss"
    assert results(log + train(1, **flags).ok().log) == unbroken


def test_other_ranks_train_each_sample_of_the_epoch_once(train):
    logs = [
        train(2, loader="distributed", fault="SIGTERM:5").ok().log,
        train(3, loader="distributed").ok().log,
    ]
    batches = re.findall(r"^result \d 1 \d samples: (.*)", "".join(logs), re.MULTILINE)
    assert sorted(index for batch in batches for index in json.loads(batch)) == list(range(24))
    assert "Warning: 2 ranks" not in logs[1]


@pytest.mark.matrix
def test_a_loaders_own_state_is_refused_on_other_ranks(train):
    train(2, loader="stateful", fault="SIGTERM:1").ok()
    train(1, loader="stateful").refused("for 2 ranks, and this job has 1")


@pytest.mark.parametrize("loader", ["counting", "in place"])
def test_an_order_that_follows_from_earlier_epochs_goes_on(train, loader):
    unbroken = results(train(1, loader=loader, folder="unbroken").ok().log)
    log = train(1, loader=loader, fault="SIGTERM:5").ok().log + (second := train(1, loader=loader).ok()).log
    assert results(log) == unbroken and second.began == 6 and "Warning: the" not in log


def test_an_order_that_cannot_be_found_again_stops_the_resume(train):
    train(1, loader="hidden", fault="SIGTERM:5").ok()
    assert not results(train(1, loader="hidden").refused("another order", "check_order=False").log)
    assert train(1, loader="hidden", check_order=0).ok().ended == (12, "done")


@pytest.mark.parametrize("loader", ["in place", *map(beyond, ["stateful", "workers", "stream", "generator"])])
def test_an_epoch_that_is_one_step_saves_and_stops(train, run, loader):
    flags = {"loader": loader, "accumulation": 0, "epochs": 4, "every": 1}
    unbroken = results(train(folder="unbroken", **flags).ok().log)
    log = train(fault="SIGTERM:2", **flags).ok().log
    assert steps_saved(run) == [1, 2]
    assert results(log + train(**flags).ok().log) == unbroken


def test_a_metric_an_inner_optimizer_and_frozen_layers_come_back(train):
    flags = {"loader": "shuffled", "extras": 1}
    unbroken = results(train(folder="unbroken", **flags).ok().log)
    assert results(train(fault="SIGTERM:5", **flags).ok().log + train(**flags).ok().log) == unbroken


def test_a_save_warns_of_a_second_loader(train):
    assert "over a range, is partly read" in train(1, loader="shuffled", second=1, every=2).ok().log
