"""examples/unet.py: HDF5 fields read by workers, one curve with BatchNorm, an exact RMSE, and predictions."""

import bare
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from harness import ROOT, SUPPORT, Forked, column


def test_it_trains_on_one_curve_and_predicts_what_it_has_validated(train, run, tmp_path):
    source = np.random.default_rng(0).normal(size=(70, 2, 9, 7))
    potential = source.sum(1) * np.linspace(0.1, 2, 70)[:, None, None]
    with h5py.File(tmp_path / "fields.h5", "w") as file:
        file.create_dataset("source", data=source, chunks=(4, 2, 9, 7), compression="gzip")
        file["potential"] = potential.astype(">f4")
    with h5py.File(tmp_path / "new.h5", "w") as file:
        file["source"] = source[63:]  # the validation set, without its targets
    flags = {"task": ROOT / "examples/unet.py", "data": tmp_path / "fields.h5", "in_channels": 2, "width": 2}
    flags |= {"levels": 3, "global_batch_size": 6, "max_steps": 4, "warmup_steps": 2, "lr": 1e-3}
    flags |= {"grad_clip": 0.1, "log_every": 1, "accelerator": "cpu"}
    train("vanilla", 2, flags, batch_size=3, workers=2).ok()
    bare.follows(run, flags)

    (tmp_path / "fields.h5").unlink()
    options = {"data": "new.h5", "output": "out", "workers": 1, "accelerator": "cpu"}
    Forked(tmp_path, SUPPORT / "command.py", 2, options, {"COMMAND": f"predict {run}"}).wait().ok()
    errors = np.array(pq.read_table(tmp_path / "out")["field"].to_pylist())[:, 0] - potential[63:]
    assert column(run, "val_rmse") == pytest.approx([np.sqrt(np.mean(errors**2))], rel=1e-6)
