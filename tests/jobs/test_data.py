"""Text and tokens in the forms that people have them."""

import csv
import io
import json
import os
import shutil
import struct
import subprocess
import sys
from collections import Counter

import bare
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from harness import ROOT, wait_for
from hypothesis import given
from hypothesis import strategies as st

from multinode import InputError
from multinode.data import Mixture
from multinode.formats import token_files
from multinode.tasks.gpt import GPTTask

quick = pytest.mark.quick
TEXTS = [f'Row {number}, "é\u6f22"; and\nmore' for number in range(40)]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(delimiter):
    writer = csv.DictWriter(out := io.StringIO(), ["id", "text"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(ROWS)
    return "\ufeff" + out.getvalue() + f"{delimiter}\r\n"


def write(folder, files):
    for name, content in files.items():
        with fsspec.open(folder / name, "wb", compression="infer", auto_mkdir=True) as file:
            file.write(content.encode() if isinstance(content, str) else content)


def read(data, **flags):
    """All the tokens of the training set and of the validation set."""
    task = GPTTask(data=data, seq_len=1, **flags)
    task.prepare()
    return [[int(part[n][0]) for n in range(len(part))] for part in task.datasets()]


def text(data, **flags):
    return [bytes(part).decode(errors="replace") for part in read(data, **flags)]


@quick
def test_every_format_gives_the_same_text(tmp_path):
    files = {"a.txt": "".join(f"{text}\n\n" for text in TEXTS), "a.jsonl": lines(ROWS), "a.tsv": table("\t")}
    files |= {
        "a.json": json.dumps(ROWS, indent=2),
        "b.json": lines(ROWS),
        "a.csv": table(","),
        "B.CSV": table(";"),
    }
    pa.parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=7)
    pa.feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "a.arrow")
    files["b.parquet.gz"] = (tmp_path / "a.parquet").read_bytes()
    for name, packing in zip(list(files)[:4], (".gz", ".zst", ".xz", ".bz2"), strict=True):
        files[name + packing] = files[name]
    write(tmp_path, files)
    expected = text(tmp_path / "a.txt")
    assert TEXTS[3] in expected[0] and TEXTS[38] in expected[1]
    assert all(text(file) == expected for file in tmp_path.iterdir())


@quick
@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl.gz", '{"text": "a"}\n\n{"body": "b"}', r"a.jsonl.gz:3: .*It has body; --text_field"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}', "a.jsonl:2: .*surrogate"),
        ("a.json", '[\n{"text": "a"},\n\n{"text": 5}\n]', "a.json:4: expected text"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b', "a.json:3: not a JSON array"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,one, two\n', "a.csv:4: this row has 3 columns"),
        ("a.csv", b"text\nfine\nna\xefve\n", "a.csv:3: not UTF-8"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_bad_row_names_its_file_and_line(tmp_path, name, content, message):
    write(tmp_path, {name: content})
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@quick
@pytest.mark.parametrize("packing", [".gz", ".zst", ".xz", ".bz2"])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, packing):
    write(tmp_path, {f"a.txt{packing}": "".join(map(str, range(10**5)))})
    os.truncate(file := tmp_path / f"a.txt{packing}", file.stat().st_size * 9 // 10)
    with pytest.raises(InputError, match="cannot read"):
        read(file)


def split(name):
    return lines({"text": f"{name} " * 9} for _ in range(5))


def words_in(data, **flags):
    return [set(part.split()[1:-1]) for part in text(data, **flags)]


@quick
def test_splits_are_respected_and_the_card_is_left_out(tmp_path):
    write(
        tmp_path,
        {"README.md": "CARD " * 99, "data/train-00.jsonl": split("A"), "data/test.jsonl": split("C")},
    )
    assert words_in(tmp_path) == words_in(f"{tmp_path}/data/*.jsonl") == [{"A"}, {"C"}]
    write(tmp_path, {"data/dev/0.jsonl.gz": split("B")})
    assert words_in(tmp_path) == [{"A"}, {"B"}]
    plan = " ".join(GPTTask(data=tmp_path).describe(None, False))
    assert all(
        words in plan for words in ("validating on 0.jsonl.gz", "README.md: a", "test.jsonl: the test")
    )
    assert words_in(tmp_path, val_data=tmp_path / "data/test.jsonl") == [{"A"}, {"C"}]


@quick
def test_a_folder_of_source_code_is_all_text_as_ever(tmp_path):
    files = {
        "README.md": "a" * 50,
        "package.json": '{"name": 1}',
        "test_x.py": "b" * 50,
        "train.py": "c" * 50,
    }
    write(tmp_path, files | {"x.py": "d" * 50, "y.py": "e" * 50})
    write(tmp_path, {".all.txt": "".join(path.read_text() for path in sorted(tmp_path.iterdir()))})
    assert text(tmp_path) == text(tmp_path / ".all.txt")


def test_what_the_datasets_library_has_saved_cloned_or_cached(tmp_path):
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: x.jsonl}\n"
    card += "  - {split: validation, path: y.jsonl}\n---\nCARD"
    write(
        tmp_path / "corpus",
        {"README.md": card, "x.jsonl": split("A"), "y.jsonl": split("B"), "z.jsonl": split("C")},
    )
    code = """if True:
        import datasets, os
        from test_data import words_in
        datasets.load_dataset("corpus").save_to_disk("saved")
        os.rename("cache/corpus", "cache/owner___corpus")
        print([words_in(data) for data in ("corpus", "saved", "owner/corpus")])
    """
    env = {
        "HF_DATASETS_CACHE": "cache",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests/jobs:{ROOT}/tests/support",
    }
    out = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | env, text=True)
    assert out.splitlines()[-1] == str([[{"A"}, {"B"}]] * 3)


@quick
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=2, max_size=4), st.integers(0, 99))
def test_a_mixture_keeps_its_shares_and_each_source_has_whole_epochs(sources, seed):
    sets = [[(number, index) for index in range(size)] for number, (size, _) in enumerate(sources)]
    mixture = Mixture(sets, weights := [weight for _, weight in sources])
    drawn = [mixture[mixture.sample_at(position, seed)] for position in range(30 * sum(weights))]
    assert Counter(source for source, _ in drawn) == {n: 30 * weight for n, weight in enumerate(weights)}
    for number, dataset in enumerate(sets):
        assert sorted([item for item in drawn if item[0] == number][: len(dataset)]) == dataset


def test_a_mixture_gives_one_curve_and_resumes_from_another_folder(train, tiny, run, tmp_path, corpus):
    write(tmp_path, {"a b.jsonl": lines(ROWS)})
    flags = tiny | {"data": f"a b.jsonl:3,{corpus}:0.5"}
    train("vanilla", 2, flags, stop_after=7).ok()
    assert json.loads((run / "flags.json").read_text())["data"].startswith(f"{tmp_path}/a b.jsonl:3")
    train("lightning", 3, {"resume": True, "accelerator": "cpu"}).ok()
    bare.follows(run, flags | {"data": f"{tmp_path}/{flags['data']}"})


TOKENS = 1 + np.arange(900) * 7 % 200


def llm_c(magic, tokens):
    return struct.pack("<3i", magic, 1, len(tokens)).ljust(1024, b"\0") + tokens.tobytes()


def npy(tokens):
    np.save(out := io.BytesIO(), tokens)
    return out.getvalue()


@quick
def test_every_kind_of_token_file_gives_the_same_tokens(tmp_path):
    short, wide = TOKENS.astype("<u2"), TOKENS.astype("<u4")
    kinds = {
        "raw": {"train.bin": short.tobytes(), "input.txt": "the text"},
        "npy": {"x_train_0.npy": npy(short[:500]), "x_train_1.npy": npy(TOKENS[500:].reshape(4, -1))},
        "renamed": {"train.bin": npy(wide)},
        "llm.c": {"a_train_0.bin": llm_c(20240520, short[:1]), "a_train_1.bin": llm_c(20240801, wide[1:])},
        "megatron": {"a.bin": wide.tobytes(), "a.idx": b"MMIDIDX\0\0" + struct.pack("<QB", 1, 4)},
        "wide": {"train.bin": wide.tobytes()},
    }
    for name, files in kinds.items():
        write(tmp_path / name, files)
        found = read(tmp_path / name, token_dtype="uint32" if name == "wide" else None)
        assert found == [TOKENS[:809].tolist(), TOKENS[810:-1].tolist()], name
    assert read(tmp_path / "megatron/a") == found
    with pytest.raises(InputError, match="train.bin does not say its type.*--token_dtype"):
        read(tmp_path / "wide")
    with pytest.raises(InputError, match="--token_dtype=uint16, but .* has uint32"):
        read(tmp_path / "renamed", token_dtype="uint16")
    os.truncate(tmp_path / "llm.c/a_train_1.bin", 2000)
    with pytest.raises(InputError, match="cut short"):
        read(tmp_path / "llm.c")


LLAMA = {"architecture": "llama", "heads": 4, "kv_heads": 2}


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_a_llama_keeps_the_curve_and_its_export_gives_the_same_logits(train, tool, tiny, run, tied):
    import transformers

    flags = tiny | LLAMA | {"tie_embeddings": tied, "rope_theta": 500}
    train("lightning", 3, flags, strategy="fsdp", stop_after=7).ok()
    train("vanilla", 2, flags, strategy="deepspeed_stage_3", resume=True).ok()
    bare.follows(run, flags)
    tool("export", run).ok()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(run / "export/step_20")
    ours = GPTTask(layers=2, width=32, seq_len=16, tie_embeddings=tied, rope_theta=500, **LLAMA).build_model()
    ours.load_state_dict(theirs.state_dict())
    ids = torch.randint(256, (3, 16), generator=torch.Generator().manual_seed(0))
    assert torch.allclose(ours(ids), theirs(ids).logits, atol=1e-5)
    assert torch.allclose(ours.lm_head.weight, bare.curve(flags).weights["lm_head.weight"], atol=1e-4)


@quick
@pytest.mark.parametrize("flags", [{"kv_heads": 2}, LLAMA | {"bias": True}, LLAMA | {"kv_heads": 3}])
def test_a_flag_that_does_not_fit_the_architecture_is_refused(flags):
    with pytest.raises(InputError, match="kv_heads|bias"):
        GPTTask(**flags)


@pytest.mark.matrix
def test_tokenize_splits_over_an_array_and_goes_on_after_a_kill(shell, tool, tiny_model, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    book, many = (ROOT / "README.md").read_text().replace("\n", " ") * 4, ROWS * 40
    write(
        tmp_path / "text", {"train/a.jsonl": lines(many).replace("\n", "\r\n"), "val.jsonl.gz": lines(ROWS)}
    )
    write(tmp_path / "text", {"train/c.txt": book})
    pa.parquet.write_table(
        pa.Table.from_pylist(many),
        tmp_path / "text/train/b.parquet",
        row_group_size=500,
        use_dictionary=False,
        compression="none",
    )
    command = ["tokenize", "text", "out", f"--tokenizer={tiny_model}", "--shard_mb=0.01"]
    array = {f"SLURM_ARRAY_TASK_{name}": n for name, n in {"ID": 2, "MIN": 1, "MAX": 2, "COUNT": 2}.items()}
    assert "left to the other jobs" in tool(*command, env=array).ok().log
    with pytest.raises(InputError, match="Run the same `multinode tokenize` again"):
        read(tmp_path / "out")
    job = shell("multinode", *command)
    wait_for(lambda: job.log)
    job.kill()
    job.wait()
    (tmp_path / "text/val.jsonl.gz").chmod(0o600)
    (tmp_path / "out/val_00000.npy").unlink(missing_ok=True)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.glob("out/*.npy")}
    tool(*command).ok()
    assert all(file.stat().st_mtime_ns == time for file, time in before.items())
    assert (tmp_path / "out/val_00000.npy").stat().st_mode & 0o777 == 0o600

    for name, texts in {"train": TEXTS * 80 + [book], "val": TEXTS}.items():
        found = np.concatenate([np.load(file) for file in sorted(tmp_path.glob(f"out/{name}_*.npy"))])
        assert found.tolist() == [
            id for one in texts for id in [*tokenizer.encode(one), tokenizer.eos_token_id]
        ]
    assert token_files.describe(tmp_path / "out/val_00000.npy", None).about["tokenizer"] == str(tiny_model)
    assert (
        GPTTask(data=tmp_path / "out").vocab_size == 384 and read(tmp_path / "out")[1] == found[:-1].tolist()
    )

    write(tmp_path / "text", {"train/a.jsonl": lines(many) + "{broken"})
    tool(*command).refused("from other data")
    shutil.rmtree(tmp_path / "out")
    tool(*command).refused("a.jsonl:1601: ")


@quick
def test_the_working_folders_name_is_no_part_of_a_pattern(tmp_path, monkeypatch):
    for folder in ("plain", "proj [old]", "a,b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.jsonl").write_text(lines(ROWS))
    monkeypatch.chdir(tmp_path / "proj [old]")
    stored, expected = GPTTask(data="*.jsonl").data, text(tmp_path / "plain/a.jsonl")
    monkeypatch.chdir(tmp_path / "a,b")
    assert text(stored) == text("a.jsonl") == expected
    with pytest.raises(InputError, match="has a comma"):
        text("*.jsonl")
