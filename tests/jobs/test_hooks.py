"""What a task opts in to by inheriting from a hook."""

import pytest
from harness import PAIRS, TASKS, column, sample
from safetensors.torch import load_file

from multinode.recipe.flags import precedence
from multinode.tools import export

AGAIN = {"resume": True, "accelerator": "cpu"}


@pytest.fixture
def pairs(short):
    kept = {
        name: short[name] for name in short if name not in ("data", "layers", "heads", "width", "seq_len")
    }
    return kept | {"task": TASKS / "contrastive.py", "grad_clip": 0.01, "warmup_steps": None}


@pytest.mark.parametrize(
    "script, strategy", sample(PAIRS, lambda *pair: pair in [("vanilla", "deepspeed"), ("lightning", "fsdp")])
)
def test_a_tasks_hooks_give_one_curve_and_exact_metrics(train, pairs, run, script, strategy):
    train("vanilla", 1, pairs, run_name="alone", batch_size=24).ok()
    train(script, 3, pairs, strategy=strategy, batch_size=8).ok()
    for name in ("loss", "grad_norm", "lr", "length", "val_loss", "val_f1", "val_auroc"):
        assert column(run, name) == pytest.approx(column(run.parent / "alone", name), abs=1e-5) != []
    assert column(run, "lr")[:2] == pytest.approx([3e-3, 1.5e-3])

    from sklearn.metrics import f1_score, roc_auc_score

    export.main(run, run / "weights.safetensors", merge=False)
    task = precedence.read([f"--task={pairs['task']}"]).task
    (model := task.build_model()).load_state_dict(load_file(run / "weights.safetensors"))
    scores, labels = task.predictions(model, task.collate(task.datasets()[1]))
    expected = f1_score(labels, scores > 0.5), roc_auc_score(labels, scores.detach())
    assert (column(run, "val_f1")[-1], column(run, "val_auroc")[-1]) == pytest.approx(expected)
    assert not model["frozen_by_its_rate"].weight.ne(1).any()


def test_a_loss_over_the_global_batch_refuses_accumulation(train, pairs):
    train("vanilla", 2, pairs, batch_size=6).refused("cannot accumulate", "--batch_size=12")
