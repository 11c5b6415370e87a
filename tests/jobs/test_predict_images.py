"""multinode predict marks a folder as complete only if it is, and says what it could not read."""

import numpy as np
import pictures
import pyarrow.parquet as pq
import pytest
import torch
from harness import SUPPORT, Forked
from PIL import Image

from multinode.errors import JobError
from multinode.tasks.images import ImagesTask


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = {"task": "images", "data": pictures.write_folders(folder / "pets"), "image_size": 4, "width": 2}
    flags |= {"run_name": "run", "max_steps": 2, "batch_size": 4, "accelerator": "cpu"}
    Forked(folder, "vanilla", 1, flags).wait().ok()
    return folder / "runs/run"


@pytest.fixture
def new(tmp_path):
    return pictures.write_shades(tmp_path / "new", [f"{number:02}.png" for number in range(30)])


@pytest.fixture
def predict(tmp_path, trained, new):
    def predict(ranks=1, **flags):
        flags = {"data": new, "output": "out", "accelerator": "cpu"} | flags
        return Forked(
            tmp_path, SUPPORT / "command.py", ranks, flags, {"COMMAND": f"predict {trained}"}
        ).wait()

    return predict


def test_other_files_are_counted(predict, new):
    for number in range(10):
        (new / f"{number}.heic").touch()
    assert "10 .heic files" in predict().ok().log


def test_files_of_which_none_is_an_image_are_refused(predict, new, tmp_path):
    for file in new.iterdir():
        file.write_text("version https://git-lfs.github.com/spec/v1")
    predict().refused("00.png is not a readable image")
    assert not (tmp_path / "out").exists()


def test_repaired_images_and_damaged_parts_get_their_rows(predict, new, tmp_path):
    out = tmp_path / "out"
    predict(output="whole").ok()
    for number in range(6):
        (new / f"{number * 4:02}.png").write_text("broken")
    predict(2).failed("6 of them could not be read, first 00.png")
    assert not (out / "_SUCCESS").exists()

    for number in range(1, 6):
        (new / f"{number * 4:02}.png").write_bytes(pictures.shade(number * 4))
    log = predict(workers=1).ok().log
    assert "3 of 8 parts are finished" in log and "1 of them could not be read" in log
    assert (out / "_SUCCESS").exists() and pq.read_table(out)["class"].null_count == 1

    (new / "00.png").write_bytes(pictures.shade(0))
    pictures.truncate(out / "part-000000000028.parquet")
    assert "6 of 8 parts are finished" in predict().ok().log
    assert pq.read_table(out).equals(pq.read_table(tmp_path / "whole"))


def test_scans_of_twelve_bits_take_the_flag_that_is_asked_for(predict, new, tmp_path):
    Image.fromarray(np.full((4, 4), round(29 * 4095 / 255), np.uint16)).save(new / "scan.png")
    predict().refused("scan.png", "--pixel_range")
    predict(pixel_range="0,4095").ok()
    *_, eight_bits, twelve_bits = pq.read_table(tmp_path / "out")["probabilities"].to_pylist()
    assert twelve_bits == pytest.approx(eight_bits, abs=1e-6)
    predict(pixel_range="0,1023").refused("other values of --pixel_range")


@pytest.mark.quick
def test_a_model_whose_outputs_are_nan_predicts_no_class():
    (task := ImagesTask()).use_classes(["cat", "dog"])
    with pytest.raises(JobError, match="not finite"):
        task.predict(lambda images: images * torch.nan, [torch.ones(3, 2), torch.zeros(3)])
