"""One checkpoint: it resumes anywhere, and no crash loses it."""

import json
import os
import random
import shutil
import signal
import subprocess
import time

import bare
import pytest
import torch
from harness import PAIRS, ROOT, SCRIPTS, TASKS, beyond, need, rows, steps_saved, wait_for
from safetensors.torch import load_file
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from multinode.checkpoint import manifest, storage
from multinode.checkpoint.state import chunks_of
from multinode.tasks.gpt.model import GPT

AGAIN = {"resume": True, "accelerator": "cpu"}  # and no other flag: the run has its own


def test_one_run_is_handed_through_every_script_and_strategy(train, tiny, run):
    stages = [("vanilla", "deepspeed_stage_3"), ("lightning", "deepspeed_stage_3")]
    pairs = [*PAIRS[::2], stages[0], *PAIRS[1::2], stages[1]]
    for number, (script, strategy) in enumerate(pairs):
        flags = AGAIN if number else tiny
        last = round(20 * (number + 1) / len(pairs))
        train(script, number % 4 + 1, flags, strategy=strategy, stop_after=last).ok()
        assert steps_saved(run)[-1] == last
    bare.follows(run, tiny)


@pytest.mark.parametrize("kills", [4, beyond(30)])
def test_no_checkpoint_is_lost_to_a_kill(start, tiny, run, kills):
    flags = tiny | {"max_steps": 3 * kills + 8, "checkpoint_every": 1, "keep_checkpoints": 1}
    generator, newest = random.Random(0), 0
    for number in range(kills):
        script, strategy = PAIRS[3 * number % 10]
        job = start(script, 2, flags, strategy=strategy, resume="auto")
        wait_for(lambda: max([0, *steps_saved(run)]) > newest or job.status() is not None)  # noqa: B023
        newest = steps_saved(run)[-1]
        time.sleep(generator.uniform(0, 0.06))
        job.kill()
        job.wait()
        assert steps_saved(run)[-1] >= newest
        newest = steps_saved(run)[-1]
        assert all(manifest.damage(path) is None for path in run.glob("checkpoints/step_*"))
    start("vanilla", 2, AGAIN).wait().ok()
    bare.follows(run, flags)
    assert [path.name for path in (run / "checkpoints").iterdir()] == [f"step_{flags['max_steps']}"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_dropout_goes_on_as_if_nothing_had_happened(train, tiny, run, script):
    flags = tiny | {"dropout": 0.2}
    train(script, 2, flags, run_name="whole").ok()
    train(script, 2, flags, stop_after=7, workers=1).ok()
    train(script, 2, AGAIN).ok()
    ours, once = ([row["loss"] for row in rows(at) if "loss" in row] for at in (run, run.with_name("whole")))
    assert ours == pytest.approx(once, abs=1e-5)
    assert abs(once[0] - bare.curve(tiny).losses[0]) > 1e-4  # dropout was on


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "__1_0.distcp", 100),
    "shard_missing": lambda folder: (folder / "__0_0.distcp").unlink(),
    "byte_changed": lambda folder: flip_a_byte(folder / "__1_0.distcp"),
    "metadata_changed": lambda folder: flip_a_byte(folder / ".metadata"),
    "manifest_empty": lambda folder: (folder / "checkpoint.json").write_text(""),
}


def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(train, tiny, run):
    train("vanilla", 2, tiny, checkpoint_every=1, keep_checkpoints=6, stop_after=10).ok()
    for step, damage in enumerate(DAMAGE.values(), 6):
        damage(run / f"checkpoints/step_{step}")
    log = train("lightning", 3, AGAIN).ok().log
    assert all(f"step_{step} is damaged" in log for step in range(6, 11)) and "Resuming from step 5" in log
    assert len(list(run.glob("checkpoints/damaged_step_*"))) == 5
    bare.follows(run, tiny)


def test_with_no_usable_checkpoint_it_never_starts_again(train, tiny, run):
    train("vanilla", 2, tiny, stop_after=3).ok()
    DAMAGE["truncated"](run / "checkpoints/step_3")
    for _ in range(2):
        train("vanilla", 2, AGAIN).failed("step_3 is damaged", "no checkpoint")
    assert steps_saved(run) == [3] and rows(run)[-1]["step"] == 3


def test_a_full_disk_is_named_and_spares_the_earlier_checkpoint(train, tiny, run):
    run.parent.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=9m", "tmpfs", run.parent]
    need(subprocess.run(mount, capture_output=True).returncode == 0, "root, to mount a small disk")
    try:
        train("vanilla", 1, tiny, run_name="other", max_steps=1).ok()
        code = sum(file.stat().st_blocks * 512 for file in run.parent.glob("other/code/**/*"))
        shutil.rmtree(run.parent / "other")
        subprocess.run(["mount", "-o", f"remount,size={code + 900 * 1024}", run.parent], check=True)
        train("vanilla", 2, tiny, checkpoint_every=5, keep_checkpoints=1).failed(
            "No space left", "step 10", "--resume"
        )
        assert steps_saved(run) == [5]
        subprocess.run(["mount", "-o", "remount,size=9m", run.parent], check=True)
        train("vanilla", 2, AGAIN).ok()
        bare.follows(run, tiny)
    finally:
        subprocess.run(["umount", "--lazy", run.parent], check=True)


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_full_disk_is_not_hidden_behind_an_error_of_torchs(tmp_path):
    (tmp_path / "__0_0.distcp").symlink_to("/dev/full")
    with pytest.raises(CheckpointException) as caught:
        storage.write(chunks_of("large", torch.zeros(10**5)), tmp_path, None)
    assert caught.value.failures[0][0].strerror == "No space left on device"


@pytest.mark.quick
def test_what_a_resumed_run_may_change(train, tiny, run):
    train("vanilla", 1, tiny, resume="auto", max_steps=4).ok()
    before = (run / "flags.json").read_text()
    train("vanilla", 1, tiny).refused("exists already")
    train("vanilla", 1, AGAIN, width=64).refused("--width=64", "--width=32")
    train("vanilla", 1, AGAIN, seed=1).refused("--seed=1", "--seed=42")
    train("vanilla", 1, AGAIN, data=ROOT / "LICENSE").refused("LICENSE", "corpus.txt")
    train("vanilla", 1, AGAIN, global_batch_size=48).refused("=48", "=24")
    assert "Finished at step 4" in train("vanilla", 1, AGAIN).ok().log
    assert (run / "flags.json").read_text() == before
    log = train("vanilla", 1, AGAIN, max_steps=6, lr=0.01).ok().log
    assert "--max_steps was 4, and is now 6" in log and "--lr was 0.003, and is now 0.01" in log
    assert rows(run)[-2]["lr"] == pytest.approx(0.001)


def test_a_second_job_on_a_live_run_is_refused(start, tiny, run, held):
    flags = tiny | {"task": TASKS / "faulty.py"}
    first = start("vanilla", 1, flags, env={"FAULT": "hold:0:5"})
    held()
    start("lightning", 2, flags, resume=True).wait().refused("in use by process")
    first.kill()
    first.wait()
    start("vanilla", 1, flags, resume=True).wait().ok()  # the dead job's lock blocks nobody
    bare.follows(run, tiny)


@pytest.mark.parametrize("script, number", [beyond("vanilla", signal.SIGINT), ("lightning", signal.SIGTERM)])
def test_a_signal_to_every_process_saves_and_stops(python, train, tiny, run, held, script, number):
    flags = tiny | {"task": TASKS / "faulty.py", "devices": 2, "batch_size": 6, "workers": 1}
    job = python(script, flags, env={"FAULT": "hold:1:9"})
    held()
    os.killpg(job.process.pid, number)
    assert "--run_name=run --resume" in job.wait().ok().log
    assert steps_saved(run) in ([5], [6])
    train(script, 1, AGAIN).ok()
    bare.follows(run, tiny)


def test_a_second_ctrl_c_ends_it_at_once(python, tiny, held):
    flags = tiny | {"task": TASKS / "faulty.py", "devices": 2, "batch_size": 6}
    job = python("vanilla", flags, env={"FAULT": "stuck:1:3"})
    held()
    for _ in range(2):
        os.killpg(job.process.pid, signal.SIGINT)
        time.sleep(0.5)
    assert job.wait(20).status == 130


def test_an_export_loads_into_the_plain_model_and_starts_new_runs(train, tool, tiny, run, tmp_path):
    train("lightning", 3, tiny, strategy="fsdp").ok()
    tool("export", "run").ok()
    file = run / "export/step_20/model.safetensors"
    model = GPT(256, 16, 2, 2, 32, 0.0, True)
    model.load_state_dict(load_file(file))
    # The keys' bias has no true gradient, so Adam moves it by rounding noise alone.
    for name, weight in bare.curve(tiny).weights.items():
        assert "qkv.bias" in name or torch.allclose(model.state_dict()[name], weight, atol=1e-4), name
    tool("export", run, "--output", file).refused("exists already")

    for name, source, strategy in [
        ("a", file, "deepspeed_stage_3"),
        ("b", run, "deepspeed"),
        ("c", file, "fsdp"),
    ]:
        train("vanilla", 3, tiny, run_name=name, init_from=source, strategy=strategy, lr=0, max_steps=1).ok()
        assert rows(run.with_name(name))[-1]["val_loss"] == pytest.approx(rows(run)[-1]["val_loss"], abs=1e-5)
    train("vanilla", 1, tiny, run_name="d", init_from=file, width=16).refused("does not fit")
    assert not run.with_name("d").exists()

    dcp_to_torch_save(run / "checkpoints/step_20", tmp_path / "whole.pt")  # torch's own tools read it too
    assert torch.equal(torch.load(tmp_path / "whole.pt")["model.tokens.weight"], model.tokens.weight)


def test_a_resumed_run_still_chooses_when_to_save(train, short, run):
    train("vanilla", 1, short, stop_after=2).ok()
    train("vanilla", 1, short, resume=True).ok()
    stored = json.loads((run / "flags.json").read_text())
    assert stored["checkpoint_every"] is stored["checkpoint_minutes"] is None
