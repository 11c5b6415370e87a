"""The images task's data: every form gives the same samples, and a broken image is named."""

import errno
import os
import random
from pathlib import Path

import pictures
import pytest
import torch
from pictures import CLASSES
from torch import nn

from multinode import InputError, Task
from multinode.errors import JobError
from multinode.recipe.flags import checks, precedence
from multinode.tasks.images import ImagesTask
from multinode.tools import pack


@pytest.fixture
def pets(tmp_path):
    return pictures.write_folders(tmp_path / "pets")


def samples(data, **flags):
    sets = ImagesTask(data=data, image_size=4, **flags).datasets()
    return [[(picture.tolist(), label) for picture, label in dataset] for dataset in sets]


def packed(data, out):
    pack.main(data, out, None, None, shard_mb=0.02)
    return out


@pytest.mark.parametrize("form", ["table", "parquet", "webdataset", "pack", "packed table"])
def test_every_form_gives_the_samples_of_the_folders(pets, tmp_path, form):
    write = {
        "table": lambda root, out: pictures.write_table(root),
        "parquet": pictures.write_parquet,
        "webdataset": pictures.write_webdataset,
        "pack": packed,
        "packed table": lambda root, out: packed(pictures.write_table(root), out),
    }[form]
    data = write(pets, tmp_path / "out")
    assert samples(data) == samples(pets)
    assert ImagesTask(data=data).classes() == (list("012345") if form == "webdataset" else CLASSES)
    first = {"parquet": "0.jpg", "webdataset": "ant_0"}.get(form, "train/ant/0.jpg")
    assert ImagesTask().dataset_to_predict(data).ids[0] == first


def test_pack_makes_several_shards_and_keeps_the_held_out_fifth_and_a_broken_image(tmp_path):
    data = pictures.write_folders(tmp_path / "pets", val=0, classes=["1", "10", "2"])
    (data / "10/gone.jpg").symlink_to("nowhere")
    out = packed(data, tmp_path / "out")
    assert len(list(out.iterdir())) > 1 and ImagesTask(data=out).classes() == ["1", "10", "2"]
    random.seed(0)
    expected = samples(data)
    random.seed(0)
    assert samples(out) == expected
    with pytest.raises(InputError, match="exists already"):
        packed(data, out)
    (shard := out / "train-00000.arrow").write_bytes(shard.read_bytes()[:-500])
    with pytest.raises(InputError, match="cannot read .*train-00000.arrow"):
        samples(out)


@pytest.mark.quick
def test_a_folder_is_listed_once_and_again_when_it_has_changed(pets, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    assert len(ImagesTask(data=pets).datasets()[0]) == 36 and len(listed) == 15
    assert len(ImagesTask(data=pets).datasets()[0]) == 36 and len(listed) == 15
    (pets / "train/cat/0.jpg").unlink()
    assert len(ImagesTask(data=pets).datasets()[0]) == 35


@pytest.mark.quick
def test_a_table_as_a_spreadsheet_saves_it(pets):
    lines = [f"train\\ant\\{number}.jpg; {label}" for number, label in enumerate([10, 2, 2.0, 10, 9])]
    (pets / "a.csv").write_text("\r\n".join(["My ants", "Photo;Kind", *lines]), encoding="utf-8-sig")
    task = ImagesTask(data=pets / "a.csv", image_field="photo", label_field="kind")
    assert task.classes() == ["2", "9", "10"]
    assert [label for _, label in task.datasets()[0]] == [0, 0, 2, 1]


@pytest.mark.quick
@pytest.mark.parametrize(
    "text, message",
    [
        ("path,label\ntrain/ant/0.jpg,a\ntrain/ant/9.jpg,b", r"a.csv:3: there is no file .*ant/9.jpg"),
        ("path,label\ntrain/ant/0.jpg,a\ntrain/ant/1.jpg,", "ant/1.jpg has no label"),
        ("File Name,label\ntrain/ant/0.jpg,1.0\ntrain/ant/1.jpg,NaN", "ant/1.jpg has no label"),
        ("path,kind\ntrain/ant/0.jpg,a", "has no label.* --label_field"),
        ("photo,label\ntrain/ant/0.jpg,a", "has the columns photo, label.* --image_field"),
        ("path,label,split\ntrain/ant/0.jpg,a,holdout", 'a.csv:2: the split is "holdout"'),
        ("path,label\n", "has no images"),
    ],
)
def test_a_bad_table_is_named(pets, text, message):
    (pets / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        samples(pets / "a.csv")


@pytest.mark.quick
def test_validation_data_take_the_training_labels(pets, tmp_path):
    other = pictures.write_folders(tmp_path / "other", train=1, val=0, classes=["bee", "fox"])
    assert [label for _, label in samples(pets, val_data=other)[1]] == [1, 5]
    (other / "fox").rename(other / "gnu")
    with pytest.raises(InputError, match="is of the class gnu, which the training data lacks"):
        samples(pets, val_data=other)


@pytest.mark.quick
def test_a_broken_image_is_named_once_and_replaced_but_a_failing_disk_is_an_error(pets, capsys, monkeypatch):
    good = samples(pets)[0]
    pictures.truncate(pets / "train/ant/0.jpg")
    (task := ImagesTask(data=pets, image_size=4)).prepare()
    training = task.datasets()[0]
    for picture, label in (training[0], training[0]):
        assert (picture.tolist(), label) in good[1:]
    assert capsys.readouterr().out.count("ant/0.jpg is not a readable image") == 1

    def fail(path):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(Path, "read_bytes", fail)
    with pytest.raises(JobError, match="cannot read .*ant/1.jpg: Stale file handle"):
        training[1]


@pytest.mark.quick
@pytest.mark.parametrize("flags", [{"mixup": 1}, {"cutmix": 1}])
def test_a_mixed_label_has_the_shares_of_its_pixels(pets, flags):
    task = ImagesTask(data=pets, image_size=16, **flags)
    training = task.datasets()[0]
    random.seed(0)
    drawn = [training[index] for index in (0, 6, 12, 30)]  # the labels 0, 1, 2 and 5
    drawn = [sample._replace(picture=torch.full((3, 16, 16), float(sample.label))) for sample in drawn]
    mixed, shares = task.collate(drawn)
    assert mixed.mean((1, 2, 3)).tolist() == pytest.approx((shares @ torch.arange(6.0)).tolist())
    assert shares.sum(1).tolist() == pytest.approx([1] * 4) and (shares > 0).sum() > 4
    assert torch.equal(task.collate(drawn[2:])[0], mixed[2:])


@pytest.mark.quick
@pytest.mark.parametrize(
    "flags, message",
    [
        ("--weights=pretrained", "--weights applies only with --model"),
        ("--model=resnet18 --width=8", "--width applies only without --model"),
        ("--min_crop=0.5", "--min_crop applies only with --augment"),
        ("--mixup=0.2 --batch_size=3", "--batch_size=3 must be even"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        checks.fit_to_ranks(precedence.read(["--task=images", *flags.split()]), 2)


@pytest.mark.quick
def test_the_blocks_of_any_task_are_found_in_stages():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))

        def forward(self, x):
            return x + self.body(x)

    blocks = [Residual() for _ in range(3)]
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Sequential(*blocks[:2]), nn.Sequential(blocks[2]))
    assert Task().blocks(model) == blocks
    assert Task().blocks(blocks[0].body) == []
