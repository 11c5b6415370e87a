"""multinode predict: each sample once, in order, on any number of ranks, also over several starts."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from harness import SUPPORT, TASKS, Forked

from multinode.checkpoint import load
from multinode.tasks import loading

TASK, SAMPLES = TASKS / "predicting.py", 43  # which make 11 parts of 4, the run's batch size


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = {"task": TASK, "run_name": "run", "max_steps": 4, "checkpoint_every": 2, "batch_size": 4}
    Forked(folder, "vanilla", 1, flags | {"lr": 0.1, "ema": 0.5, "accelerator": "cpu"}).wait().ok()
    return folder / "runs/run"


@pytest.fixture
def points(tmp_path):
    np.save(tmp_path / "points.npy", values := np.random.default_rng(0).normal(size=(SAMPLES, 3)))
    return torch.tensor(values).float()


@pytest.fixture
def predict(tmp_path, trained, points):
    def predict(ranks, env=None, words="", run=trained, **flags):
        flags = {"data": "points.npy", "output": "out", "accelerator": "cpu"} | flags
        env = {"COMMAND": f"predict {run} {words}"} | (env or {})
        return Forked(tmp_path, SUPPORT / "command.py", ranks, flags, env).wait()

    return predict


def outputs(run, points, average=False):
    model = loading.load(str(TASK))().build_model().eval()
    model.load_state_dict(load.read_weights(run / "checkpoints/step_4", average))
    return pytest.approx(model(points).detach().numpy(), abs=1e-6)


def dates(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.glob("*.parquet")}


def test_each_sample_once_and_in_order(predict, tool, trained, points, tmp_path):
    tool("predict", trained, "--data=points.npy", "--output=two", "--devices=2", "--accelerator=cpu").ok()
    table = pq.read_table(tmp_path / "two")
    assert table["id"].to_pylist() == [f"point {index}" for index in range(SAMPLES)]
    assert np.array(table["output"].to_pylist()) == outputs(trained, points)
    assert table["note"].to_pylist() == [None] * 20 + ["late"] * 23
    assert table["boxes"].to_pylist()[:3] == [{"corners": [[1, 1]] * n, "count": n} for n in range(3)]
    assert len(set(table["noise"].to_pylist())) == SAMPLES

    predict(1, workers=1).ok()
    assert pq.read_table(tmp_path / "out").equals(table)


def test_the_validation_set_and_the_average_weights(predict, trained, points, tmp_path):
    predict(2, data=None, batch_size=16).ok()  # one rank has nothing to do
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == list(range(9))
    predict(1, words="--ema", output="average").ok()
    averaged = np.array(pq.read_table(tmp_path / "average")["output"].to_pylist())
    assert averaged == outputs(trained, points, average=True) and averaged != outputs(trained, points)


def test_a_second_start_skips_finished_parts(predict, tmp_path):
    out = tmp_path / "out"
    predict(2, {"FAULT": "SIGKILL", "AT": 28}).failed("rank 1", "died", "start the same command again")
    assert "part-000000000020.parquet" in dates(out) and "part-000000000028.parquet" not in dates(out)
    predict(1, {"FAULT": "SIGTERM", "AT": 28}).failed("stopped with", "start the same command again")
    before = dates(out)
    assert len(before) < 11 and not (out / "_SUCCESS").exists()

    log = predict(3, batch_size=3).ok().log
    assert f"{len(before)} of 11 parts are finished already" in log and (out / "_SUCCESS").exists()
    assert dates(out)["part-000000000020.parquet"] == before["part-000000000020.parquet"]
    assert pq.read_table(out)["id"].to_pylist() == [f"point {index}" for index in range(SAMPLES)]


def test_parts_of_other_weights_or_data_are_never_mixed(predict, trained, points, tmp_path):
    predict(1).ok()
    (tmp_path / "out/part-000000000008.parquet").unlink()
    before = dates(tmp_path / "out")
    predict(1, run=trained / "checkpoints/step_2").refused("other weights", "step_4", "another --output")
    predict(1, words="--ema").refused("other weights")
    predict(1, {"FAULT": "more"}).refused("another predict()")
    np.save(tmp_path / "fewer.npy", points[1:].numpy())
    predict(1, data="fewer.npy").refused("43 samples, and now there are 42")
    np.save(tmp_path / "other.npy", points.flip(0).numpy())
    predict(1, data="other.npy").refused("the contents have changed")
    assert dates(tmp_path / "out") == before

    shutil.copy(tmp_path / "points.npy", tmp_path / "moved.npy")
    assert "10 of 11 parts" in predict(1, data="moved.npy").ok().log


def test_mistakes_are_named_before_anything_is_written(predict, train, tiny, run, tmp_path):
    predict(2, {"FAULT": "mean"}).refused("predicting.py:", "'mean' one entry for each of the 4 samples")
    predict(1, data="absent.npy").refused("predicting.py:", "absent.npy")
    predict(1, output=".").refused("no folder of predictions")
    train("vanilla", 1, tiny, max_steps=1, warmup_steps=0).ok()
    predict(1, run=run).refused("needs a method predict(model, batch)")
    assert not (tmp_path / "out").exists()


@pytest.mark.matrix
def test_a_rank_that_hangs_is_named(predict):
    predict(2, {"FAULT": "hang", "AT": 28}, timeout=5).failed("rank 1", "made no progress", "predicting")
