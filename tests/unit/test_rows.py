"""Every file, row and column is trained on, or is named in the plan."""

import json
import os
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from multinode import InputError
from multinode.formats import text_files
from multinode.tasks.gpt import GPTTask
from multinode.tasks.images import ImagesTask

pytestmark = pytest.mark.quick
TEXTS = ['"Hello', *(f"Row {number}, and more" for number in range(9)), '5"', "last"]
PLAIN = TEXTS[1:10]
BEFORE = {"legacy_data": False}  # of a run that has no record of its data


def whole(dataset):
    return bytes([int(dataset[0][0])] + [int(window[1]) for window in dataset]).decode()


def read(file, content, **flags):
    file.write_text(content)
    task = GPTTask(data=file, val_data=file, seq_len=1, **flags)
    return whole(task.datasets()[0]).split("\n\n")[:-1], "\n".join(task.describe(None, False))


def table(header, form, texts=PLAIN):
    return header + "\n" + "".join(form.format(text) + "\n" for text in texts)


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.mark.parametrize(
    "name, content, expected, words",
    [
        ("a.csv", table("Id, Text", '1, "{}"'), PLAIN, '"Id" in 9 rows'),
        ("a.csv", table("Exported, in March\n\nid;text", "1;{}"), PLAIN, "above the header"),
        ("a.csv", table("Title,2024\ntext,label", '"{}",1'), PLAIN, "above the header"),
        ("a.csv", table('"a, b",text', "1,  x", "ab"), ["  x"] * 2, "2 of 2 rows"),
        ("a.csv", table("sep=;\ntext;a,b,c", "{};"), PLAIN, "9 of 9 rows"),
        ("a.csv", table("text", "{}"), PLAIN, "9 of 9 rows"),
        ("a.tsv", table("id\ttext", "1\t{}", TEXTS), TEXTS, "--quotes"),
        ("a.tsv", table("text", "{}", TEXTS), TEXTS, "--quotes"),
        ("a.tsv", 'id\ttext\n1\t"a ""b""\nc"\n', ['a "b"\nc'], "several lines"),
        ("a.jsonl", json.dumps([{"Text": text} for text in TEXTS]), TEXTS, "12 of 12 rows"),
        ("a.jsonl", lines([*PLAIN, None]), PLAIN, '"text" is null: 1, at a.jsonl:10'),
        ("a.jsonl", lines(["", "a", ""] * 9), ["a"] * 9, "the row is empty: 18"),
    ],
)
def test_ordinary_files_are_read(tmp_path, name, content, expected, words):
    texts, plan = read(tmp_path / name, content)
    assert texts == expected and words in plan


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", lines(["a", None] * 9), "a.jsonl:2: .* 9 of this file's 18 rows .*--max_skipped=0.5"),
        ("a.csv", "kind,body\ntext,Hello\nimage,Hi\n", "It has kind, body; --text_field"),
        ("a.csv", "0,1\ntext,Hello\nimage,Hi\n", "It has 0, 1; --text_field"),
        ("a.tsv", 'text\n"a\nb"\n"c\nd"\n', "two ways. Pass --quotes=true"),
        ("a.csv", lines(PLAIN).encode("utf-16-le").decode(), "a.csv:1: not UTF-8"),
    ],
)
def test_what_cannot_be_decided_stops_and_names_the_way_out(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


def test_the_flags_decide(tmp_path):
    assert read(tmp_path / "a.tsv", 'text\n"a\nb"\n"c\nd"\n', quotes=True)[0] == ["a\nb", "c\nd"]
    assert read(tmp_path / "a.tsv", 'text\n"a"\n', quotes=False)[0] == ['"a"']
    assert read(tmp_path / "a.jsonl", lines(["a", None] * 9), max_skipped=0.5)[0] == ["a"] * 9


@pytest.mark.parametrize("piece", [1, 7, 64])
def test_a_json_array_is_read_in_pieces(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(text_files, "PIECE", piece)
    rows = [{"n": -1.5e10, "text": text + "\U0001f600", "more": [None, True]} for text in TEXTS]
    assert read(tmp_path / "a.json", json.dumps(rows, indent=1))[0] == [row["text"] for row in rows]
    with pytest.raises(InputError, match="a.json:3: not a JSON array"):
        read(tmp_path / "a.json", '[\n{"text": "a"},\n{"text": b}, {"text": "c"}]')


def test_memory_does_not_grow_with_a_json_array(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE", 2**14)
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a" * 1000}] * 10_000))
    task = GPTTask(data=tmp_path / "a.json")
    GPTTask().prepare()  # which imports all that it needs
    tracemalloc.start()
    task.prepare()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 10**6


def folder(path, names, **flags):
    for name in names:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(lines([name] * 20))
    task = GPTTask(data=path, seq_len=1, **flags)
    return task, [sorted(set(whole(part).split("\n\n")) & set(names)) for part in task.datasets()]


def test_a_word_inside_a_name_is_no_split(tmp_path):
    names = ["books.jsonl", "dev_forum.jsonl", "strength_training.jsonl", "wiki.jsonl"]
    task, found = folder(tmp_path, names)
    assert found == [names, names[-1:]] and "no longer decides" in task.reads_differently(BEFORE)
    assert folder(tmp_path, names, val_data=tmp_path / names[1])[1] == [[names[0], *names[2:]], names[1:2]]


@pytest.mark.parametrize(
    "names",
    [
        ["train-00000-of-00001-a09b74b3ef9c3b56.jsonl", "validation-00000-of-00001-0c2f1a77d1e0aa31.jsonl"],
        ["c4-train.00000-of-01024.json", "c4-validation.00000-of-00008.json"],
        ["dataset_train.json", "dataset_val.json"],
        ["train_sft/a.jsonl", "test_sft/b.jsonl"],
    ],
)
def test_names_that_differ_only_in_their_split_are_splits(tmp_path, names):
    task, found = folder(tmp_path, names)
    assert found == [names[:1], names[1:]] and not task.reads_differently(BEFORE)
    assert task.data_files() == [tmp_path / name for name in names]
    assert task.reads_differently({})  # format 1 knew no splits


@pytest.mark.parametrize(
    "names",
    [
        ["training_data.jsonl", "validation_set.jsonl"],
        ["books.jsonl", "wiki.jsonl", "eval_set.jsonl"],
        ["wiki.txt", "wiki_val.txt"],
        ["alpaca_train.json", "dolly_test.json"],
    ],
)
def test_a_file_that_may_be_meant_to_be_held_out_needs_a_flag(tmp_path, names):
    with pytest.raises(InputError, match=f"two ways.*--val_data=.*{names[-1]}"):
        folder(tmp_path, names)
    task = GPTTask(data=tmp_path, val_data=tmp_path / names[-1])
    assert [[file.name for file in files] for files in task.file_sets()] == [names[:-1], names[-1:]]
    assert len(GPTTask(data=",".join(str(tmp_path / name) for name in names)).data_files()) == len(names)


def test_only_the_bookkeeping_of_a_dataset_is_left_out(tmp_path):
    names = ["c.json", "dataset_a.json", "dataset_dict.json", "dataset_info.json"]
    assert folder(tmp_path, names)[1][0] == names[:2]


def test_a_word_inside_a_name_leaves_no_text_file_out(tmp_path):
    for name in ("strength_training.txt", "unit_testing.txt", "notes.md"):
        (tmp_path / name).write_text("text")
    task = GPTTask(data=tmp_path)
    assert len(task.data_files()) == 3 and task.reads_differently(BEFORE)


def test_a_file_beside_such_splits_stops_the_job(tmp_path):
    with pytest.raises(InputError, match="wiki.jsonl is in none of them.*--val_data"):
        folder(tmp_path, ["a_train.jsonl", "a_test.jsonl", "wiki.jsonl"])


def test_editing_the_text_changes_nothing_for_a_running_job(tmp_path):
    (file := tmp_path / "a.txt").write_text("some text " * 9000)
    training, _ = GPTTask(data=file, seq_len=9).datasets()
    file.write_text("other")
    assert bytes(training[0].tolist()) == bytes(training[8000].tolist()) == b"some text "


def test_a_token_file_that_changes_stops_the_job_by_name(tmp_path):
    np.arange(50_000, dtype="<u2").tofile(file := tmp_path / "a.bin")
    training, _ = GPTTask(data=file, seq_len=9).datasets()
    os.truncate(file, 100)
    with pytest.raises(InputError, match="a.bin has changed"):
        training[4000]


def test_cached_copies_are_private_and_images_tell_their_classes(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTINODE_CACHE", str(tmp_path / "cache"))
    read(tmp_path / "a.jsonl", lines(TEXTS))
    for name in ("dog", "cat"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("RGBA", (4, 4)).save(tmp_path / "pets" / name / "a.png")
    (tmp_path / "pets/cat/b.heic").touch()
    task = ImagesTask(data=tmp_path / "pets")
    assert task.classes() == ["cat", "dog"] and len(task.data_files()) == 2
    assert "b.heic" in str(task.describe(None, False))
    assert task.reads_differently({}) and not task.reads_differently(BEFORE)
    assert [file.stat().st_mode & 0o777 for file in (tmp_path / "cache").iterdir()] == [0o600] * 2
