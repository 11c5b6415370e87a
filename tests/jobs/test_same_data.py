"""A resume goes on with the same data and the same base model, or stops and says why."""

import json
import shutil

import bare
import pytest
from harness import ROOT, TASKS, beyond, steps_saved, words
from PIL import Image

from multinode.recipe.flags import precedence

AGAIN = {"resume": True, "accelerator": "cpu"}
LABELLED = """
import os, numpy as np, torch
from multinode import Task

class Points:
    def __len__(self):
        return 10**12
    def __getitem__(self, index):
        noise = np.random.default_rng().normal() if os.environ.get("NOISE") else 0
        label = (index + int(os.environ.get("FLIP", 0))) % 2
        return torch.tensor([index % 7 + noise + float(os.environ.get("ROUNDING", 0))]).float() + 1, label

class Labelled(Task):
    def datasets(self):
        return Points(), Points()
    def build_model(self):
        return torch.nn.Linear(1, 2)
    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


@pytest.mark.parametrize("script", ["vanilla", beyond("lightning")])
def test_other_text_of_the_same_length_needs_new_data(train, tiny, run, tmp_path, corpus, script):
    (text := tmp_path / "text.txt").write_text(corpus.read_text())
    train(script, 1, tiny, data=text, stop_after=3).ok()
    text.write_text(corpus.read_text().replace("rank", "RANK", 1))
    train(script, 2, AGAIN).refused("the data have changed", "--new_data")
    train(script, 1, AGAIN, dry_run=True).refused("the data have changed")
    train(script, 1, {"branch_from": run, "accelerator": "cpu"}, run_name="branch").refused(
        "the data have changed"
    )
    assert steps_saved(run) == [3] and not run.with_name("branch").exists()

    # The same text under another name shows that the optimizer's state has come along.
    assert (
        "Going on with new data"
        in train(script, 1, AGAIN, new_data=True, stop_after=3, eval_every=0).ok().log
    )
    train(script, 1, AGAIN, data=corpus).refused("--new_data")
    train(script, 1, AGAIN, data=corpus, new_data=True, heads=4).refused("--heads=4")
    train(script, 1, AGAIN, data=corpus, new_data=True, stop_after=9).ok()
    train(script, 1, AGAIN).ok()
    bare.follows(run, tiny)


@pytest.mark.parametrize("noise", ["", "1"])
def test_flipped_labels_are_noticed_and_rounding_or_an_own_generator_is_not(train, tmp_path, noise):
    (tmp_path / "task.py").write_text(LABELLED)
    flags = {"task": "task.py", "accelerator": "cpu", "eval_samples": 4}
    train("vanilla", 1, flags, {"NOISE": noise}, stop_after=1).ok()
    train("vanilla", 1, AGAIN, {"NOISE": noise, "FLIP": 1}).refused("training samples that were compared")
    train("vanilla", 1, AGAIN, {"NOISE": noise, "ROUNDING": 1e-6}, stop_after=2).ok()


def test_a_renamed_class_is_refused_on_resuming_and_in_an_evaluation(train, run, tmp_path):
    for shade, name in enumerate(["cat", "dog"]):
        (tmp_path / "pets" / name).mkdir(parents=True)
        for number in range(5):
            Image.new("L", (8, 8), 200 * shade + number).save(tmp_path / "pets" / name / f"{number}.png")
    flags = {
        "task": "images",
        "data": "pets",
        "image_size": 8,
        "width": 2,
        "batch_size": 4,
        "accelerator": "cpu",
    }
    train("vanilla", 1, flags, stop_after=1).ok()
    (tmp_path / "pets/dog").rename(tmp_path / "pets/Dog")
    message = "label 0 was the class 'cat', and is now 'Dog'"
    train("vanilla", 1, AGAIN).refused(message)
    train("vanilla", 1, flags, run_name="scored", eval_only=True, init_from=run).refused(message)


def test_adapters_are_refused_on_another_base_or_at_another_scale(train, run, tmp_path, tiny_model, corpus):
    import transformers

    flags = {
        "task": "hf",
        "model": tiny_model,
        "data": corpus,
        "seq_len": 16,
        "lora_rank": 2,
        "batch_size": 2,
    }
    flags |= {"accelerator": "cpu", "eval_samples": 2, "max_steps": 1}
    train("vanilla", 1, flags).ok()
    other = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree(tiny_model, tmp_path / "other"))
    other.model.layers[1].mlp.up_proj.weight.data *= 2
    other.save_pretrained(tmp_path / "other", max_shard_size="50kB")
    flags |= {"run_name": "second", "init_from": run}
    train("vanilla", 1, flags, model="other").refused("Put the base model back")
    train("lightning", 1, flags, model="other", eval_only=True).refused("Put the base model back")
    train("vanilla", 1, flags, lora_alpha=16).refused("--lora_alpha")
    train("vanilla", 1, flags, lora_alpha=4).ok()


def test_a_new_stream_starts_at_its_beginning_also_after_a_crash(train, run, tmp_path):
    flags = {"task": TASKS / "streaming.py", "global_batch_size": 12, "log_every": 1, "accelerator": "cpu"}
    train("vanilla", 1, flags, stop_after=2).ok()
    (tmp_path / "seen_0").unlink()
    train("vanilla", 1, AGAIN, kind="unequal", new_data=True, stop_after=3).ok()
    shutil.rmtree(run / "checkpoints/step_3")
    train("vanilla", 1, AGAIN, stop_after=3).ok()
    assert (tmp_path / "seen_0").read_text().split() == [str(number) for number in range(12)] * 2


def test_a_run_whose_record_of_its_data_is_deleted_goes_on_unchecked(train, tiny, run, tmp_path, corpus):
    (data := tmp_path / "a.jsonl").write_text(json.dumps({"text": corpus.read_text()}))
    train("vanilla", 1, tiny, data=data, stop_after=1).ok()
    (run / "data.json").unlink()
    train("vanilla", 1, AGAIN, stop_after=2).ok()


def test_new_data_of_an_older_run_may_not_skip_any_number_of_rows(run, corpus):
    shutil.copytree(ROOT / "tests/released/format_2/run", run)
    flags = words({"out_dir": run.parent, "run_name": "run", "resume": True, "data": corpus})
    assert precedence.read(flags).task.max_skipped == 1
    assert precedence.read([*flags, "--new_data"]).task.max_skipped is None
