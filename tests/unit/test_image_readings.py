"""No image is misread: each is used as it was meant, or is counted in the plan, or a flag is asked for."""

import hypothesis
import numpy as np
import pictures
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import strategies as st
from pictures import shade, write_shades, write_tar
from PIL import Image

from multinode import InputError
from multinode.tasks.images import ImagesTask

pytestmark = pytest.mark.quick


def prepared(data, **flags):
    (task := ImagesTask(data=data, image_size=4, **flags)).prepare()
    return task


def as_bytes(picture):
    return ((picture + 1) * 127.5).round().byte().permute(1, 2, 0).numpy()


def read(data, **flags):
    """For training and for validation, the class of each image by its shade."""
    task = prepared(data, **flags)
    names = task.classes()
    return [{as_bytes(picture).max(): names[label] for picture, label in part} for part in task.datasets()]


def plan(data, **flags):
    return "\n".join(prepared(data, **flags).describe(None, False))


def write_table(root, header, rows):
    write_shades(root, [f"{number}.png" for number in range(len(rows))])
    lines = [f"path,{header}", *(f"{number}.png,{row}" for number, row in enumerate(rows))]
    (root / "a.csv").write_text("\n".join(lines))
    return root / "a.csv"


def write_parquet(root, header, rows):
    columns = dict(zip(header.split(","), zip(*(row.split(",") for row in rows), strict=True), strict=True))
    pq.write_table(pa.table({"image": list(map(shade, range(len(rows))))} | columns), root / "a.parquet")
    return root / "a.parquet"


TWO_AND_TWO = [{0: "cat", 1: "dog"}, {2: "cat", 3: "dog"}]


@pytest.mark.parametrize(
    "suffix, dtype, bands, black, white",
    [
        ("png", np.uint16, 1, 0, 255),
        ("png", np.uint16, 1, 0, 4095),
        ("tif", np.uint16, 1, 0, 16383),
        ("png", np.uint16, 3, 0, 4095),
        ("png", np.uint16, 3, 0, 255),
        ("tif", np.int32, 1, -1000, 3000),
        ("tif", np.float32, 1, 200, 320),
    ],
)
def test_deep_pixels_need_their_range_and_then_equal_the_bytes(tmp_path, suffix, dtype, bands, black, white):
    expected = np.random.default_rng(0).integers(251, size=(4, 4, bands))
    values = black + expected * (white - black) / 255
    values = (values if dtype is np.float32 else values.round()).astype(dtype)
    write_shades(tmp_path, [f"{name}/{number}.png" for name in "ab" for number in range(10)])
    if bands == 1:
        Image.fromarray(values[..., 0]).save(tmp_path / f"b/scan.{suffix}")
    else:
        pictures.write_deep_png(tmp_path / "b/scan.png", values)
    with pytest.raises(InputError, match="scan.* --pixel_range"):
        prepared(tmp_path)
    with pytest.raises(InputError, match="scan.* --pixel_range"):
        ImagesTask().dataset_to_predict(tmp_path)
    found = prepared(tmp_path, pixel_range=f"{black},{white}").dataset_to_predict(tmp_path)
    assert (as_bytes(found[20][0]) == expected).all() and (as_bytes(found[19][0]) == 19).all()


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    "dtype, bands, planes",
    [("<u2", 3, False), (">u2", 3, False), ("<u2", 3, True), (">i2", 1, False), (">f4", 1, False)],
)
def test_a_deep_tiff_is_read_right_or_refused(tmp_path, dtype, bands, planes, compressed):
    expected = np.random.default_rng(0).integers(256, size=(4, 4, bands))
    pictures.write_tiff(tmp_path / "a.tif", (16 * expected).astype(dtype), planes, compressed)
    task = ImagesTask(data=tmp_path, image_size=4, pixel_range="0,4080")
    if planes or (compressed and bands == 1):
        with pytest.raises(InputError, match="a.tif is not a readable image: Pillow"):
            task.dataset_to_predict(tmp_path)
    else:
        assert (as_bytes(task.dataset_to_predict(tmp_path)[0][0]) == expected).all()


def test_sixteen_bits_that_fill_their_range_need_no_flag(tmp_path):
    values = np.random.default_rng(0).integers(2**16, size=(4, 4, 3)).astype(np.uint16)
    pictures.write_deep_png(tmp_path / "a.png", values)
    Image.fromarray(values[..., 0]).save(tmp_path / "b.png")
    (colour, _), (grey, _) = ImagesTask(data=tmp_path, image_size=4).dataset_to_predict(tmp_path)
    assert (as_bytes(colour) == values >> 8).all() and (as_bytes(grey) == values[..., :1] >> 8).all()


@pytest.mark.parametrize("text", ["4095", "9,1", "0,inf", "a,b"])
def test_a_wrong_range_is_refused(text):
    with pytest.raises(InputError, match="--pixel_range"):
        ImagesTask(pixel_range=text)


@pytest.mark.parametrize(
    "train, val, class_folder",
    [
        ("training_set/{}", "test_set/{}", "last"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "last"),
        ("{}", "val/{}", "last"),
        ("{}", "validation_set/{}", "last"),
        ("train/site_a/{}", "val/site_a/{}", None),
        ("{}/train", "{}/val", "first"),
        ("{}", "{}/test", "first"),
    ],
)
def test_folders_that_may_be_splits_or_classes(tmp_path, train, val, class_folder):
    write_shades(tmp_path, [f"{form.format(name)}/0.png" for form in (train, val) for name in ("cat", "dog")])
    with pytest.raises(InputError, match=f"--class_folder={class_folder or 'last'}"):
        prepared(tmp_path)
    assert read(tmp_path, class_folder=class_folder or "last") == TWO_AND_TWO


def test_sources_with_the_same_folders_inside_can_be_read_both_ways(tmp_path):
    write_shades(
        tmp_path, [f"{a}/{b}/{n}.png" for a in ("east", "west") for b in ("cat", "dog") for n in "01"]
    )
    with pytest.raises(InputError, match="east, west, pass --class_folder=first.*cat, dog, pass .*=last"):
        prepared(tmp_path)
    assert prepared(tmp_path, class_folder="first").classes() == ["east", "west"]
    assert prepared(tmp_path, class_folder="last").classes() == ["cat", "dog"]


def test_usual_classes_and_their_inner_folders_need_no_flag(tmp_path):
    classes = ["bullet_train", "car", "test_tube", "train"]
    write_shades(tmp_path, [f"{name}/images/{number}.png" for name in classes for number in range(2)])
    assert prepared(tmp_path).classes() == classes and "car/images" in plan(tmp_path)


@pytest.mark.parametrize("form", ["folder", "link", "table"])
def test_val_data_inside_the_data_are_not_trained_on(tmp_path, form):
    pets = write_shades(tmp_path / "pets", ["cat/0.png", "dog/0.png", "val/cat/0.png", "val/dog/0.png"])
    (tmp_path / "link").symlink_to(pets / "val")
    (tmp_path / "a.csv").write_text("path,label\n./link/cat/0.png,cat\nlink/dog/0.png,dog")
    val_data = {"folder": pets / "val", "link": tmp_path / "link", "table": tmp_path / "a.csv"}[form]
    assert read(pets, val_data=val_data) == TWO_AND_TWO
    assert "2 images of the training data validate" in plan(pets, val_data=val_data)


def test_a_shard_of_val_data_is_not_trained_on_and_the_same_data_twice_are_named(tmp_path):
    for name, start in ("a", 0), ("b", 2):
        table = pa.table({"image": [shade(start), shade(start + 1)], "label": ["cat", "dog"]})
        pq.write_table(table, tmp_path / f"{name}.parquet")
    assert read(tmp_path, val_data=tmp_path / "b.parquet") == TWO_AND_TWO
    assert "4 of the validation images are also trained on" in plan(tmp_path, val_data=tmp_path)


@pytest.mark.parametrize("write", [write_table, write_parquet])
@pytest.mark.parametrize(
    "column, train, val",
    [("Split", "train", "val"), ("set", "Training", "test"), ("is_valid", False, True), ("is_train", 1, 0)],
)
def test_a_column_of_splits_is_obeyed_or_asked_about(tmp_path, write, column, train, val):
    rows = [f"{name},{split}" for split in (train, val) for name in ("cat", "dog")]
    data = write(tmp_path, f"label,{column}", rows)
    if column == "Split":
        assert read(data) == TWO_AND_TWO
    else:
        with pytest.raises(InputError, match=f'--split_field="{column}"'):
            prepared(data)
    assert read(data, split_field=column) == TWO_AND_TWO
    assert read(data, split_field="none") == [{1: "dog", 2: "cat", 3: "dog"}, {0: "cat"}]
    assert f"not used: '{column}'" in plan(data, split_field="none")


def test_the_paths_of_a_table_may_hold_its_splits(tmp_path):
    names = [f"dev/{split}/{name}.png" for split in ("train", "val") for name in ("cat", "dog")]
    write_shades(tmp_path, names)
    (tmp_path / "a.csv").write_text("file,class\n" + "".join(f"{name},{name[-7:-4]}\n" for name in names))
    with pytest.raises(InputError, match='--split_field="file"'):
        prepared(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv", split_field="file") == TWO_AND_TWO


@pytest.mark.parametrize("write", [write_table, write_parquet])
def test_two_columns_of_labels_need_the_flag_unless_they_agree(tmp_path, write):
    assert prepared(write(tmp_path, "label,class", ["0,cat", "1,dog"] * 2)).classes() == ["0", "1"]
    data = write(tmp_path, "label,category", ["cat,pet", "dog,pet", "fox,wild"] * 2)
    with pytest.raises(InputError, match="--label_field"):
        prepared(data)
    assert prepared(data, label_field="category").classes() == ["pet", "wild"]


@pytest.mark.parametrize(
    "flags", [{"split_field": "fold"}, {"class_folder": "last"}], ids=["split_field", "class_folder"]
)
def test_a_flag_that_would_do_nothing_is_refused(tmp_path, flags):
    with pytest.raises(InputError, match=f"--{min(flags)}"):
        prepared(write_table(tmp_path, "label", ["cat", "dog"] * 2), **flags)


@hypothesis.settings(max_examples=15)
@hypothesis.example(labels=list(range(10)) * 5)
@hypothesis.given(labels=st.lists(st.integers(0, 5), max_size=30).map(lambda more: [0, 0, 1, *more]))
def test_with_no_split_every_class_trains_and_one_of_five_images_validates(tmp_path_factory, labels):
    train, val = read(write_table(tmp_path_factory.mktemp("table"), "label", labels))
    assert sorted([*train, *val]) == list(range(len(labels)))
    for label in set(labels):
        assert str(label) in train.values()
        assert (
            labels.count(label) // 5 <= list(val.values()).count(str(label)) <= -(-labels.count(label) // 5)
        )


def test_class_folders_hold_out_every_fifth_file(tmp_path):
    write_shades(tmp_path, [f"{name}/{number}.png" for name in ("1", "10", "2") for number in range(7)])
    assert list(read(tmp_path)[1]) == [0, 5, 10, 15, 20]


@pytest.mark.parametrize("header, again", [("label", ""), ("label,split", ",train")])
def test_an_image_that_is_listed_twice_is_in_one_split(tmp_path, header, again):
    splits = [",val", ",train", ",train", ",train"] if again else [""] * 4
    table = write_table(tmp_path, header, [f"{'ab'[n % 2]}{split}" for n, split in enumerate(splits)])
    table.write_text(table.read_text() + f"\n./0.png,a{again}")
    assert read(table) == [{1: "b", 2: "a", 3: "b"}, {0: "a"}]
    assert "name an image that an earlier row has: 1" in plan(table)


def test_the_plan_accounts_for_every_file_folder_and_class(tmp_path):
    names = ["train/Cat/0", "train/cat/0", "train/dog/0", "val/cat/0", "test/cat/0", "test/cat/1", "logo"]
    write_shades(tmp_path, [f"{name}.png" for name in names])
    (tmp_path / "train/fox").mkdir()
    for number in range(7):
        (tmp_path / f"train/fox/{number}.HEIC").touch()
    text = plan(tmp_path)
    for words in (
        "3 images of 3 classes: Cat (1), cat (1), dog (1)",
        "no validation image: Cat, dog",
        "several ways: Cat, cat",
        "7 .heic files",
        "no image: train/fox",
        "test/cat/0.png and 1 more: the test split",
        "logo.png: outside",
    ):
        assert words in text, text


def test_the_plan_accounts_for_a_table_and_for_what_lies_beside_shards(tmp_path):
    table = write_table(tmp_path, "label,weight", ["cat,1", "dog,2"] * 2)
    table.write_text("My pets\n" + table.read_text())
    write_shades(tmp_path, ["new.png"])
    assert all(words in plan(table) for words in ("above the header", "'weight'", "not list: new.png"))
    shards = write_shades(tmp_path / "shards", ["cover.png"])
    write_parquet(shards, "label", ["cat", "dog"] * 2).rename(shards / "b.parquet")
    write_parquet(shards, "label", ["cat", "dog"] * 2)
    assert "cover.png" in plan(shards)


@pytest.mark.parametrize("per_shard, other_from", [(10, 1), (10, 7), (5, 5)])
def test_webdataset_with_images_of_several_suffixes(tmp_path, per_shard, other_from):
    for start in range(0, 10, per_shard):
        members = {}
        for n in range(start, start + per_shard):
            members[f"{n}.jpg" if n < other_from else f"{n}.PNG"] = shade(n)
            members |= {f"{n}.cls": b"%d" % (n % 2), f"{n}.json": b'{"a": 1}'}
        write_tar(tmp_path / f"[a]/{start}.tar", members)
    train, val = read(tmp_path / "[a]")
    assert train | val == {n: str(n % 2) for n in range(10)} and "'json'" in plan(tmp_path / "[a]")


def test_webdataset_with_two_images_in_a_sample_needs_the_flag(tmp_path):
    members = {}
    for n in range(4):
        members |= {f"{n}.jpg": shade(n), f"{n}.mask.png": shade(99), f"{n}.cls": b"%d" % (n % 2)}
    with pytest.raises(InputError, match="--image_field"):
        prepared(write_tar(tmp_path / "a.tar", members))
    assert set(read(tmp_path / "a.tar", image_field="jpg")[0]) == {1, 2, 3}


@pytest.mark.parametrize("fields, first", [("bytes path", "0.png"), ("path bytes", "0.png"), ("bytes", None)])
def test_parquet_as_plain_pyarrow_writes_it(tmp_path, fields, first):
    cells = [{"bytes": shade(n), "path": f"{n}.png"} for n in range(4)]
    images = [{name: cell[name] for name in fields.split()} for cell in cells]
    pq.write_table(pa.table({"photo": images, "label": [1.0, 2.0] * 2}), file := tmp_path / "a.parquet")
    assert read(file) == [{1: "2", 2: "1", 3: "2"}, {0: "1"}]
    assert ImagesTask().dataset_to_predict(file).ids[0] == (first or "a.parquet:0")
