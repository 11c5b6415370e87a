"""gpt, images and hf, on files as people save them."""

import json

import numpy as np
import pytest
import torch
from harness import ROOT, need, rows
from PIL import Image

from multinode import InputError
from multinode.formats import tokenizing
from multinode.tasks.gpt import GPTTask
from multinode.tasks.images import ImagesTask

DISTILGPT2 = "distilbert/distilgpt2"


def windows(data, **flags):
    return [torch.stack(list(part)) for part in GPTTask(data=data, seq_len=8, **flags).datasets()]


@pytest.mark.quick
def test_a_folder_from_windows_equals_the_clean_text(corpus, tmp_path):
    text = corpus.read_text()
    (tmp_path / "A.TXT").write_text(text[:1000], encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "b.txt").write_text("")
    (tmp_path / "c.txt").write_text(text[1000:])
    (tmp_path / ".DS_Store").write_bytes(b"\0\1")
    assert all(map(torch.equal, windows(tmp_path), windows(corpus)))
    assert bytes(windows(corpus)[0][1].tolist()).decode() == text[8:17]


@pytest.mark.quick
@pytest.mark.parametrize(
    "contents, message",
    [
        ({"a.txt": b""}, "is empty"),
        ({"a.txt": b"twenty bytes of text"}, "too short"),
        ({"a.txt": "wide text".encode("utf-16")}, "a.txt:1: not UTF-8"),
        ({"train.bin": bytes(100), "val.bin": bytes(101)}, "odd number of bytes"),
        ({"train.bin": bytes(100), "VAL.BIN": bytes(40) + b"\xff\xff"}, "token 65535 at position 20"),
    ],
)
def test_a_bad_corpus_is_named(tmp_path, contents, message):
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        windows(tmp_path)


@pytest.mark.quick
def test_json_lines(tmp_path):
    path = tmp_path / "A.JSONL"
    path.write_bytes('\ufeff{"text": "a\u2028b"}\r\n\r\n{"text": "c"}\r\n'.encode())
    training, _ = GPTTask(data=path, val_data=path, seq_len=9).datasets()
    assert bytes(training[0].tolist()).decode() == "a\u2028b\n\nc\n\n"
    for line in ('{"body": "c"}', '{"text": "c"'):
        path.write_text('{"text": "a"}\n\n' + line)
        with pytest.raises(InputError, match="A.JSONL:3: "):
            windows(path)


@pytest.mark.quick
def test_a_folder_of_images(tmp_path):
    for name, shade in (("dark", 0), ("light", 255)):
        (tmp_path / name).mkdir()
        Image.new("RGB", (9, 20), (shade,) * 3).save(tmp_path / name / "a.JPG")
        Image.new("L", (5, 5), shade).save(tmp_path / name / "b.png")
        Image.fromarray(np.full((5, 5), 257 * shade, np.uint16)).save(tmp_path / name / "c.png")
        for stray in ("._a.JPG", "Thumbs.db", "notes.txt"):
            (tmp_path / name / stray).write_text("no image")
    training, validation = ImagesTask(data=tmp_path, image_size=4).datasets()
    assert (len(training), len(validation)) == (4, 2)
    assert all(picture.unique().tolist() == [2 * label - 1] for picture, label in [*training, *validation])
    (tmp_path / "dark/d.jpg").write_bytes((tmp_path / "dark/a.JPG").read_bytes()[:300])
    with pytest.raises(InputError, match="d.jpg is not a readable image"):
        ImagesTask(data=tmp_path).prepare()


def shape(mode, color, box):
    picture = Image.new(mode, (16, 16))
    picture.paste(color, box)
    return picture


@pytest.mark.quick
def test_folders_of_splits_with_transparent_and_float_pictures(tmp_path):
    for split in ("Train", "validation", "test"):
        for name, box in {"bar": (0, 4, 16, 8), "pole": (4, 0, 8, 16)}.items():
            (folder := tmp_path / split / name).mkdir(parents=True)
            shape("RGBA", (0, 0, 0, 255), box).save(folder / "black.png")
            shape("LA", (255, 255), box).save(folder / "white.png")
            shape("F", 0.5, box).save(folder / "zfloat.tif")
    training, validation = ImagesTask(data=tmp_path, image_size=16).datasets()
    assert [label for _, label in training] == [label for _, label in validation] == [0, 0, 0, 1, 1, 1]
    shades = [((training[n][0].unique() + 1) * 127.5).round().tolist() for n in range(3)]
    assert shades == [[0, 128], [128, 255], [0, 128]]

    shape("F", 900.0, (0, 0, 4, 4)).save(tmp_path / "Train/bar/kelvin.tif")
    with pytest.raises(InputError, match="kelvin.tif has float32 values from 0 to 900"):
        ImagesTask(data=tmp_path).prepare()


@pytest.mark.matrix
def test_images_reaches_97_percent_on_held_out_digits(train, run):
    train("vanilla", 1, {"task": "images", "accelerator": "cpu"}).ok()
    assert rows(run)[-1]["val_accuracy"] >= 0.97


@pytest.fixture
def transformers():
    import transformers

    try:
        transformers.AutoConfig.from_pretrained(DISTILGPT2)
    except OSError:
        need(False, f"{DISTILGPT2} from the Hugging Face Hub")
    return transformers


@pytest.mark.matrix
def test_hf_starts_at_the_loss_of_transformers_and_exports_a_better_model(
    train, tool, transformers, run, tmp_path
):
    texts = [f"Node {number} waits for" + " the queue" * (number % 4 + 1) for number in range(30)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    flags = {"task": "hf", "data": "a.jsonl", "batch_size": 2, "max_steps": 3, "accelerator": "cpu"}
    train("lightning", 2, flags).ok()
    tool("export", run, "--output", "tuned").ok()

    def loss_alone(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        samples = [torch.tensor([tokenizer.encode(text + tokenizer.eos_token)]) for text in texts[-3:]]
        weights = [ids.numel() - 1 for ids in samples]
        return np.average([model(ids, labels=ids).loss.item() for ids in samples], weights=weights)

    first, last = rows(run)[0], rows(run)[-1]
    assert first["step"] == 0 and first["val_loss"] == pytest.approx(loss_alone(DISTILGPT2), abs=1e-5)
    assert last["val_loss"] == pytest.approx(loss_alone(tmp_path / "tuned"), abs=1e-5)
    assert last["val_loss"] < first["val_loss"] - 0.5


@pytest.mark.parametrize("bos", [False, True])
def test_a_long_line_is_tokenized_in_windows_to_the_same_tokens(transformers, monkeypatch, bos):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2, add_bos_token=bos)
    text = (ROOT / "README.md").read_text().replace("\n", " \u6f22\U0001f600 ")
    expected, lengths, call = tokenizer.encode(text), [], type(tokenizer).__call__
    monkeypatch.setattr(tokenizing, "WINDOW", 301)
    monkeypatch.setattr(tokenizing, "MARGIN", 100)
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda *a, **k: lengths.append(len(a[1])) or call(*a, **k)
    )
    assert tokenizing.encode(tokenizer, text) == expected and max(lengths) == 501
    assert (expected[0] == tokenizer.bos_token_id) == bos


def test_hf_says_how_to_fetch_a_model_ahead(python, run):
    flags = {"task": "hf", "model": "nobody/nothing", "accelerator": "cpu"}
    python("vanilla", flags, env={"HF_HUB_OFFLINE": 1}).wait().refused(
        "nobody/nothing", "--dry_run on a login node"
    )
    assert not run.exists()
