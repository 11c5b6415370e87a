"""The curve that every script and strategy must follow: one process, whole batches, plain PyTorch.

It takes only two things from the product: the initial weights, and the order of the samples.
"""

import functools
import math
from dataclasses import dataclass

import pytest
import torch
from harness import rows, words
from plain_muon import PlainMuon
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from multinode.data.sampler import sample_at
from multinode.recipe.flags import precedence
from multinode.tasks.module import TaskModule
from multinode.tasks.weights import build_model


@dataclass
class Curve:
    losses: list
    norms: list
    rates: list
    val_loss: float
    weights: dict
    samples: list


def curve(flags, skip=None, ema=0):
    """`skip` is a step that changes nothing. With `ema`, the weights at the end are the average."""
    shaping = {name: value for name, value in flags.items() if name not in ("run_name", "batch_size")}
    return train(tuple(words(shaping)), skip, ema)


@functools.cache
def train(argv, skip=None, ema=0):
    chosen = precedence.read(list(argv))
    flags, task = chosen.flags, chosen.task
    task.prepare()
    training, validation = task.datasets()
    net = build_model(task, flags.seed)
    TaskModule(task, net, flags.seed).materialize(torch.device("cpu"))

    trained = [weight for weight in net.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.dim() >= 2], "weight_decay": flags.weight_decay},
        {"params": [weight for weight in trained if weight.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = task.optimizer(groups, flags.lr) or torch.optim.AdamW(groups, betas=(0.9, flags.beta2))
    if flags.optimizer == "muon":
        optimizer = PlainMuon(net, groups, betas=(0.9, flags.beta2))
    losses, norms, rates, size = [], [], [], flags.global_batch_size
    samples, average = [], AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(ema))
    for step in range(1, flags.max_steps + 1):
        angle = math.pi * (step - flags.warmup_steps) / (flags.max_steps - flags.warmup_steps)
        rates.append(flags.lr * (step / flags.warmup_steps if angle <= 0 else 0.55 + 0.45 * math.cos(angle)))
        for group in optimizer.param_groups:
            group["lr"] = rates[-1]
        order = getattr(training, "sample_at", lambda place, seed: sample_at(place, len(training), seed))
        indices = [order(place, flags.seed) for place in range((step - 1) * size, step * size)]
        loss = task.loss(net, task.collate([training[index] for index in indices]))
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, flags.grad_clip).item())
        if step != skip:
            optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(net)
        samples.append(indices)
        losses.append(loss.item())
    assert sum(norm > flags.grad_clip for norm in norms) > len(norms) / 2, "clipping must be active"
    net = average.module if ema else net
    with torch.no_grad():
        val_loss = task.loss(net.eval(), task.collate([validation[i] for i in range(len(validation))])).item()
    return Curve(losses, norms, rates, val_loss, net.state_dict(), samples)


def follows(run, flags, loss=1e-5, norm=1e-4):
    """Each step once, on the bare loop's curve, and the same validation loss at the end."""
    expected, lines = curve(flags), rows(run)
    training = [row for row in lines if "loss" in row]
    assert [row["step"] for row in training] == list(range(1, len(expected.losses) + 1))
    assert [row["loss"] for row in training] == pytest.approx(expected.losses, abs=loss, rel=0)
    assert [row["grad_norm"] for row in training] == pytest.approx(expected.norms, rel=norm)
    assert [row["lr"] for row in training] == pytest.approx(expected.rates)
    validated = [row["step"] for row in lines if "val_loss" in row]
    assert validated == sorted(set(validated)) and validated[-1] == training[-1]["step"]
    assert lines[-1]["val_loss"] == pytest.approx(expected.val_loss, abs=loss, rel=0)
