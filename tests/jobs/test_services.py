"""join(), Checkpoints, Metrics and Batches in loops that know nothing of flags or tasks."""

import json
import textwrap

import pytest
from harness import ROOT, Forked, rows, steps_saved

START = """
import torch, multinode
import torch.distributed as dist
from torch import nn
job = multinode.join(accelerator="cpu")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
checkpoints = multinode.Checkpoints(job, "runs/run")
"""


@pytest.fixture
def loop(tmp_path):
    def loop(ranks, code, start=START):
        (tmp_path / "loop.py").write_text(start + textwrap.dedent(code))
        return Forked(tmp_path, "loop.py", ranks, {}).wait()

    return loop


@pytest.mark.quick
@pytest.mark.parametrize("ending", ["break", "raise ValueError('no')"])
def test_a_loop_that_is_left_early_claims_no_save(loop, run, ending):
    code = f"""
    for step in job.steps(checkpoints.restore({{"model": model}}), 9):
        if step == 5:
            {ending}
        if step % 2 == 0 or job.stopping:
            checkpoints.save(step, {{"model": model}})
    job.finish()
    """
    result = loop(2, code)
    assert steps_saved(run) == [2, 4] and "saved in" not in result.log and "Finished" not in result.log
    if ending == "break":
        assert "step 5, not saved. The newest checkpoint is runs/run/checkpoints/step_4" in result.ok().log
    else:
        result.failed("failed at step 5", "ValueError: no")


@pytest.mark.quick
@pytest.mark.parametrize(
    "script", ["vanilla.py", "lightning_train.py", "examples/own_loop.py", "examples/own_lightning.py"]
)
def test_rank_0_sets_no_variable_while_ranks_connect_to_its_store(loop, script):
    """The store's thread reads the environment then. The crash itself is too rare to wait for."""
    code = f"""
    import os, runpy, sys, time
    import torch.distributed as dist
    store, connect = dist.TCPStore, dist.init_process_group
    def watch(event, args):
        if event == "os.putenv":
            time.sleep(0.3)  # the other rank gets ahead, if it may
            if os.path.exists("connecting"):
                print("Set while a rank connects:", args[0], flush=True)
    def make_store(*args, **options):
        sys.addaudithook(watch)
        return store(*args, **options)
    def connect_and_leave(*args, **options):
        open("connecting", "w").close()
        connect(*args, **options)
        print("Connected.", flush=True)
        dist.barrier()
        os._exit(0)
    dist.TCPStore, dist.init_process_group = make_store, connect_and_leave
    sys.argv += ["--accelerator=cpu"]
    runpy.run_path({str(ROOT / script)!r}, run_name="__main__")
    """
    log = loop(2, code, start="").ok().log
    assert "Connected." in log and "Set while" not in log, log


def test_every_kind_of_state_resumes_sharded_on_other_ranks(loop, run, tmp_path):
    code = """
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group(job.backend)
    if job.world_size == 3:
        fully_shard(model)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler, counts = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), {"seen": 0}
    state = {"net": model, "adam": optimizer, "scheduler": scheduler, "counts": counts}
    done = checkpoints.restore(state)
    metrics = multinode.Metrics(job, "runs/run", done=done)
    data = multinode.Batches(job, torch.randn(50, 4), batch_size=2, global_batch_size=12, seed=1)
    batches = data.after(done)
    for step in job.steps(done, LAST):
        loss = model(torch.cat([batch.data for batch in next(batches)])).square().mean()
        loss.backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        counts["seen"] += 12
        metrics.add(step, loss=loss)
        metrics.log(step, seen=counts["seen"])
    checkpoints.save(step, state)
    job.finish()
    """
    loop(1, code.replace("LAST", "9").replace("runs/run", "once"), START.replace("runs/run", "once")).ok()
    for ranks, last in [(2, 3), (3, 6), (1, 9)]:
        loop(ranks, code.replace("LAST", str(last))).ok()
    for key in ("loss", "seen"):
        assert [row[key] for row in rows(run)] == pytest.approx(
            [row[key] for row in rows(tmp_path / "once")], abs=1e-6
        )
    assert json.loads((run / "checkpoints/step_9/checkpoint.json").read_text())["format"] == 2


def test_state_per_rank_resumes_only_on_as_many(loop):
    code = """
    mine = {"rank": job.rank}
    state = {"model": model, "mine": multinode.PerRank(mine)}
    if checkpoints.restore(state):
        assert mine == {"rank": job.rank + 10}
    mine["rank"] += 10
    checkpoints.save(1, state)
    job.finish()
    """
    loop(2, code).ok()
    assert "Resuming from step 1" in loop(2, code).ok().log
    loop(1, code).refused("'mine' for 2 ranks")


@pytest.mark.quick
@pytest.mark.parametrize(
    "code, message",
    [
        ("checkpoints.restore({'model': model, 'args': job})", "cannot save 'args'"),
        ("checkpoints.restore({'sgd': torch.optim.SGD(model.parameters())})", "in no module of the state"),
        ("[checkpoints.save(step, {'model': model}) for step in (2, 1)]", "has step 2 already"),
        ("checkpoints.restore({'sgd': torch.optim.SGD(model.parameters()).state_dict()})", "itself"),
    ],
)
def test_state_that_would_be_lost_is_refused(loop, code, message):
    loop(1, code).refused(message)


@pytest.mark.quick
def test_ranks_that_disagree_are_named(loop):
    code = "import os, multinode; multinode.join(accelerator='cpu', same={'lr': os.environ['RANK']})"
    loop(2, code, start="").refused("disagree on lr: rank 1 on")


@pytest.mark.quick
def test_two_optimizers_each_get_their_own_counters_back(loop):
    code = """
    first, second = torch.optim.SGD(model[0].parameters()), torch.optim.SGD(model[2].parameters())
    state = {"model": model, "other": first, "optimizer": second}
    if checkpoints.restore(state):
        assert (first.state[model[0].bias], second.state[model[2].bias]) == ({"step": 7}, {"step": 9})
    first.state[model[0].bias]["step"], second.state[model[2].bias]["step"] = 7, 9
    checkpoints.save(1, state)
    job.finish()
    """
    loop(1, code).ok()
    assert "Resuming from step 1" in loop(1, code).ok().log


@pytest.mark.quick
def test_lists_and_dictionaries_are_restored_in_place(loop):
    code = """
    ema, losses, seen = [weight.detach().clone() for weight in model.parameters()], [], set()
    first = ema[0]
    state = {"weights": model.state_dict(), "ema": ema, "more": {"losses": losses, "seen": seen}}
    state["later"] = {"weights": model.state_dict(), "score": torch.tensor(0)}  # two placeholders
    if checkpoints.restore(state):
        assert state["later"]["score"] == 0.5 and (state["later"]["weights"]["0.bias"] == 9).all()
        assert (first == 3).all() and (model[0].bias == 4).all() and (losses, seen) == ([0.5], {7})
    else:
        first.fill_(3), model[0].bias.detach().fill_(4), losses.append(0.5), seen.add(7)
        state["later"] = {"weights": {"0.bias": torch.full((5,), 9.0)}, "score": torch.tensor(0.5)}
    checkpoints.save(1, state)
    job.finish()
    """
    loop(1, code).ok()
    assert "Resuming from step 1" in loop(1, code).ok().log


@pytest.mark.quick
def test_a_second_loop_after_a_signal_counts_no_steps_that_never_ran(loop, run):
    code = """
    import signal
    for first, last in ((0, 6), (6, 12)):
        for step in job.steps(first, last):
            if step == 2:
                signal.raise_signal(signal.SIGTERM)
    checkpoints.save(job.step, {"model": model})
    job.finish()
    """
    assert "Stopped at step 2," in loop(1, code).ok().log and steps_saved(run) == [2]
