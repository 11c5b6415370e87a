"""multinode predict on two nodes, through sbatch and inside salloc."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from cluster import ONE_EACH, Batch
from harness import ROOT, TASKS

pytestmark = [pytest.mark.waits, pytest.mark.matrix]
COMMAND = "multinode predict runs/run --data=points.npy --output=out --accelerator=cpu"


@pytest.fixture(autouse=True)
def trained(train, tmp_path):
    train(
        "vanilla", 1, {"task": TASKS / "predicting.py", "max_steps": 2}, batch_size=4, accelerator="cpu"
    ).ok()
    np.save(tmp_path / "points.npy", np.random.default_rng(0).normal(size=(43, 3)))


def each_once(folder):
    assert pq.read_table(folder)["id"].to_pylist() == [f"point {index}" for index in range(43)]


def test_a_batch_job_requeues_and_goes_on(cluster, held, tmp_path):
    arguments = [*ONE_EACH.split(), ROOT / "submit.sh", "-m", *COMMAND.split()]
    job = Batch(cluster, arguments, {"FAULT": "hold", "AT": "12"})
    held()
    cluster.ask("scancel", "--signal=USR1", job.id)
    log = job.wait(240).ok().log
    assert "on 2 ranks" in log and "Requeued with" in log and "out has 43 rows" in log, log
    assert log.count(" 0 of 11 parts are finished already") == 1, log
    each_once(tmp_path / "out")


def test_srun_inside_salloc(cluster, tmp_path):
    assert "on 2 ranks" in cluster.salloc(f"--nodes=2 {ONE_EACH}", f"srun {COMMAND}").wait().ok().log
    each_once(tmp_path / "out")
