"""A task may return an IterableDataset."""

import itertools
import math
import warnings
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from harness import TASKS, beyond, rows
from one_rank import OneRank

from multinode.data import replay, seed_everything, stream_libraries
from multinode.data.stream import ended_early
from multinode.errors import InputError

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
    "script, strategy, kind, buffer",
    [
        ("lightning", "fsdp", "unequal", 0),
        ("vanilla", "ddp", "datasets", 16),
        ("vanilla", "ddp", "webdataset", 16),
        beyond("vanilla", "ddp", "datasets", 0),
        beyond("vanilla", "deepspeed", "webdataset", 0),
    ]
    + [beyond("lightning", name, "datasets", 16) for name in ("deepspeed_stage_3", "fairscale", "horovod")]
    + [beyond("vanilla", name, "unequal", 0) for name in ("fsdp", "fairscale", "horovod")],
)
def test_a_resume_repeats_and_skips_nothing(train, run, tmp_path, script, strategy, kind, buffer):
    flags = FLAGS | {"strategy": strategy, "kind": kind, "buffer": buffer, "workers": 2}
    train(script, 2, flags, run_name="whole").ok()
    whole = take_seen(tmp_path)
    train(script, 2, flags, stop_after=3).ok()
    log = train(script, 2, flags, resume=True, workers=1).ok().log
    assert ("batches again" in log) == (kind != "datasets" or buffer > 0)  # only if it must be
    assert take_seen(tmp_path) == whole and losses(run) == pytest.approx(losses(run.with_name("whole")))
    counts = Counter(number for rank in whole for batch in rank for number in batch)
    assert len(counts) == 48 and max(counts.values()) - min(counts.values()) <= 1  # whole epochs
    assert rows(run)[-1]["val_number"] == pytest.approx(23.5)


def test_a_webdataset_may_have_fewer_shards_than_there_are_workers(train, tmp_path):
    train("vanilla", 1, FLAGS, kind="webdataset", shards="0.tar", workers=2, max_steps=3).ok()
    assert [int(number) for batch in take_seen(tmp_path)[0] for number in batch] == list(range(31))


def test_the_watchdog_hears_of_every_batch_that_is_read_again():
    job = OneRank()
    assert replay.Replay(job, 7, lambda: math.inf).read(batches := iter(range(9)))
    assert next(batches) == 7 and job.marks == [True] * 7
    with pytest.raises(InputError, match="ends before the 7 batches"):
        replay.Replay(job, 7, lambda: math.inf).read(itertools.chain(range(5), ended_early(7)))


def test_a_replay_that_takes_too_long_gives_way_to_the_streams_own_state(train, tmp_path):
    flags = FLAGS | {"kind": "datasets", "buffer": 4, "global_batch_size": 4, "workers": 1}
    train("vanilla", 2, flags, stop_after=2).ok()
    late = train("vanilla", 2, flags, {"LATE": 1}, resume=True, stop_after=3).ok().log
    later = train("vanilla", 2, flags, resume=True, stop_after=4).ok().log
    assert "up to 4 samples a rank" in late and "up to 4 samples" in later and "batches again" not in later
    seen = [number for rank in take_seen(tmp_path) for batch in rank for number in batch]
    assert len(seen) == len(set(seen)) > 12


def test_a_signal_ends_a_long_replay(train, run):
    train("vanilla", 1, FLAGS, stop_after=2).ok()
    train("vanilla", 1, FLAGS, {"SIGNAL": "SIGUSR1"}, resume=True).failed("read again", "state_dict()")
    flags = FLAGS | {"kind": "datasets", "buffer": 4, "run_name": "with_state"}
    train("vanilla", 1, flags, stop_after=2).ok()
    train("vanilla", 1, flags, {"SIGNAL": "SIGTERM"}, resume=True).failed("has trained nothing")
    assert train("vanilla", 1, flags, {"SIGNAL": "SIGUSR1"}, resume=True).ok().ended == (3, "the time limit")


@pytest.mark.parametrize("start, each, read", [(90, 0, 100), (9, 9, 100), (20, 20, 6), (101, 0, 1)])
def test_a_replay_may_take_half_the_time_left_and_gives_up_once_it_is_behind(monkeypatch, start, each, read):
    """The job has 2,000 s left, and 100 batches to read."""
    job, seconds = OneRank(), [0]
    monkeypatch.setattr(replay, "time", SimpleNamespace(monotonic=lambda: sum(seconds)))
    batches = map(seconds.append, itertools.chain([start], itertools.repeat(each)))
    assert (
        replay.Replay(job, 100, lambda: 2000).read(batches, math.inf) == (read == 100)
        and len(seconds) - 1 == read
    )


def test_a_shuffle_with_no_seed_is_refused_also_inside_another_stream():
    import datasets

    rows = datasets.Dataset.from_dict({"number": range(9)}).to_iterable_dataset()
    stream_libraries.make_repeatable(rows.shuffle(seed=2**40).map(dict))
    with pytest.raises(InputError, match="has no seed"):
        stream_libraries.make_repeatable(torch.utils.data.ChainDataset([rows.shuffle().map(dict)]))


def test_a_webdataset_that_resamples_its_shards_follows_the_workers_seed():
    import webdataset as wds

    def first_shards(seed):
        stream = wds.DataPipeline(wds.ResampledShards("{0..99}.tar"))
        stream_libraries.make_repeatable(stream)
        seed_everything(seed)
        return list(itertools.islice(stream, 8))

    assert first_shards(0) == first_shards(0) != first_shards(1)


def test_torchdata_still_needs_set_vital(monkeypatch):
    """Once this fails, take the patch out of stateful_loader_class()."""
    loader_class = stream_libraries.stateful_loader_class()
    with warnings.catch_warnings(action="error"):
        loader_class(range(2))
    monkeypatch.delattr(torch, "set_vital")
    with pytest.warns(UserWarning, match="set_vital"):
        loader_class(range(2))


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
