"""A run of version 0.3 keeps its split, its classes and its pixels. That version's own code is the oracle."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pictures
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import SUPPORT, Forked, column, from_history, words
from PIL import Image
from safetensors.torch import load_file

from multinode.checkpoint import load
from multinode.tools import export

SAMPLES = """
import json, random, sys
from pathlib import Path
from multinode.tasks.images import ImagesTask

found = []
for paths in json.loads(sys.argv[1]):
    task = ImagesTask(**{name: Path(path) for name, path in paths.items()}, **json.loads(sys.argv[2]))
    random.seed(0)
    sets = [[(picture.tolist(), label) for picture, label in part] for part in task.datasets()]
    found.append([task.classes(), sets, list(map(str, task.data_files()))])
Path(sys.argv[3]).write_text(json.dumps(found))
"""


@pytest.fixture
def release(tmp_path):
    """The variables that run the package of 0.3.0, from git's history."""
    files = from_history("archive", "2a3c48e", "multinode", "vanilla.py")
    (tmp_path / "release").mkdir()
    subprocess.run(["tar", "-xC", tmp_path / "release"], input=files, check=True)
    return {"PYTHONPATH": tmp_path / "release"}


@pytest.fixture
def scans(tmp_path):
    """Images of 12 bits, whose labels take turns, with a column of splits that 0.3 ignored."""
    generator, lines = np.random.default_rng(0), ["path,label,set"]
    (tmp_path / "scans").mkdir()
    for number in range(20):
        values = generator.integers(4096, size=(4, 4)).astype(np.uint16)
        Image.fromarray(values).save(tmp_path / f"scans/{number}.png")
        lines.append(f"{number}.png,{number % 5},{'train' if number < 15 else 'test'}")
    (tmp_path / "scans/a.csv").write_text("\n".join(lines))
    return tmp_path / "scans/a.csv"


def test_a_stored_run_resumes_predicts_and_exports_as_it_did(shell, train, release, scans, run, tmp_path):
    flags = {"task": "images", "data": scans, "image_size": 4, "width": 2, "batch_size": 4, "max_steps": 4}
    flags |= {"checkpoint_every": 2, "log_every": 1, "warmup_steps": 1, "accelerator": "cpu", "workers": 0}
    shell(sys.executable, "release/vanilla.py", *words(flags), "--run_name=old", env=release).wait().ok()
    shutil.copytree(old := run.with_name("old"), run)
    shutil.rmtree(run / "checkpoints/step_4")
    train("vanilla", 1, {"resume": True, "accelerator": "cpu", "stop_after": 3}).ok()
    log = train("lightning", 1, {"resume": True, "accelerator": "cpu"}).ok().log  # from today's flags.json
    assert "Resuming from step 3" in log and '--split_field="set"' in log
    assert column(run, "loss") == pytest.approx(column(old, "loss"), abs=1e-5)
    val_loss = column(old, "val_loss")[-1]
    assert column(run, "val_loss")[-1] == pytest.approx(val_loss, abs=1e-5)

    for data, output in (None, "val"), (scans, "all"):
        flags = {"data": data, "output": output, "accelerator": "cpu"}
        Forked(tmp_path, SUPPORT / "command.py", 1, flags, {"COMMAND": f"predict {old}"}).wait().ok()
    val, whole = (pq.read_table(tmp_path / name).to_pydict() for name in ("val", "all"))
    assert val["id"] == whole["id"][::5] == ["0.png", "5.png", "10.png", "15.png"]
    for rows in val["probabilities"], whole["probabilities"][::5]:
        assert -np.log(rows)[:, 0].mean() == pytest.approx(val_loss, abs=1e-5)

    export.main(old, tmp_path / "model.safetensors", merge=False)
    exported, saved = load_file(tmp_path / "model.safetensors"), load.read_weights(old / "checkpoints/step_4")
    assert all(exported[name].equal(saved[name]) for name in saved)


def test_every_form_is_read_as_it_was(shell, release, scans, tmp_path, monkeypatch):
    def folders(name, *inside):
        return str(pictures.write_shades(tmp_path / name, [f"{a}/{n}.png" for a in inside for n in range(3)]))

    pets = folders("pets", "cat", "dog", "val/cat", "val/dog")
    pictures.write_deep_png(tmp_path / "pets/cat/deep.png", np.full((4, 4, 3), 4000))
    table = {"image": list(map(pictures.shade, range(6))), "label": [0, 1] * 3, "split": ["train", "val"] * 3}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    members = {}
    for n in range(8):
        members |= {f"{n}.{'jpg' if n < 6 else 'png'}": pictures.shade(n), f"{n}.cls": b"%d" % (n % 2)}
    cases = [
        {"data": str(scans)},
        {"data": pets, "val_data": f"{pets}/val"},
        {"data": folders("sets", "training_set/cat", "training_set/dog", "test_set/cat", "test_set/dog")},
        {"data": folders("numbers", "1", "10", "2")},
        {"data": str(tmp_path / "a.parquet")},
        {"data": str(pictures.write_tar(tmp_path / "a.tar", members))},
    ]
    arguments = json.dumps(cases), '{"image_size": 4}', "old.json"
    shell(sys.executable, "-c", SAMPLES, *arguments, env=release).wait().ok()
    flags = '{"image_size": 4, "legacy_images": true}'
    monkeypatch.setattr(sys, "argv", ["", json.dumps(cases), flags, tmp_path / "new.json"])
    monkeypatch.setenv("MULTINODE_CACHE", str(tmp_path / "another cache"))
    exec(SAMPLES, {})
    assert (tmp_path / "new.json").read_text() == (tmp_path / "old.json").read_text()
