"""A task may return an IterableDataset."""

from collections import Counter

import pytest
from harness import TASKS, beyond, rows

FLAGS = {"task": TASKS / "streaming.py", "global_batch_size": 12, "max_steps": 20, "lr": 0.03, "log_every": 1}
FLAGS |= {"accelerator": "cpu"}


def take_seen(folder):
    """Each rank's batches, in order."""
    seen = [
        [line.split() for line in file.read_text().splitlines()] for file in sorted(folder.glob("seen_*"))
    ]
    for file in folder.glob("seen_*"):
        file.unlink()
    return seen


def losses(run):
    return [row["loss"] for row in rows(run) if "loss" in row]


@pytest.mark.parametrize(
    "script, strategy, kind",
    [
        ("lightning", "fsdp", "unequal"),
        ("vanilla", "ddp", "datasets"),
        beyond("vanilla", "deepspeed", "webdataset"),
    ]
    + [beyond("lightning", name, "datasets") for name in ("deepspeed_stage_3", "fairscale", "horovod")]
    + [beyond("vanilla", name, "unequal") for name in ("fsdp", "fairscale", "horovod")],
)
def test_a_resume_repeats_and_skips_nothing(train, run, tmp_path, script, strategy, kind):
    flags = FLAGS | {"strategy": strategy, "kind": kind, "workers": 2}
    train(script, 2, flags, run_name="whole").ok()
    whole = take_seen(tmp_path)
    train(script, 2, flags, stop_after=3).ok()
    train(script, 2, flags, resume=True, workers=1).ok()
    assert take_seen(tmp_path) == whole and losses(run) == pytest.approx(losses(run.with_name("whole")))
    counts = Counter(number for rank in whole for batch in rank for number in batch)
    assert len(counts) == 48 and max(counts.values()) - min(counts.values()) <= 1  # whole epochs
    assert rows(run)[-1]["val_number"] == pytest.approx(23.5)


def test_a_stream_that_does_not_split_itself_keeps_the_curve(train, run):
    train("vanilla", 1, FLAGS, run_name="whole", batch_size=3).ok()
    train("lightning", 2, FLAGS, stop_after=7).ok()
    train("vanilla", 3, FLAGS, resume=True).refused("for 2 ranks")
    train("vanilla", 2, FLAGS, resume=True, batch_size=6).refused("--batch_size=3")
    train("vanilla", 2, FLAGS, resume=True).ok()
    assert losses(run) == pytest.approx(losses(run.with_name("whole")), abs=1e-5)


@pytest.mark.quick
def test_a_stream_has_no_epochs_to_count(train):
    train("vanilla", 1, FLAGS, max_steps=None, epochs=2).refused("--max_steps")


def test_the_ranks_of_one_model_copy_must_get_the_same_samples(train, run):
    train("vanilla", 2, FLAGS, kind="unequal", tensor_parallel=2).refused("need the same samples")
    train("vanilla", 1, FLAGS, run_name="whole", batch_size=3).ok()
    train("vanilla", 2, FLAGS, tensor_parallel=2).ok()
    assert losses(run) == pytest.approx(losses(run.with_name("whole")), abs=1e-5)
