"""Muon's update against torch's, which parameters get it, and where it is refused."""

import copy

import pytest
import torch
from torch import nn

from multinode import InputError, ParameterGroups, Task
from multinode.optim import muon
from multinode.recipe.flags import Flags, checks
from multinode.recipe.flags.settings import Settings
from multinode.recipe.muon import make_muon, split_groups
from multinode.tasks.gpt import GPTTask

pytestmark = pytest.mark.quick


def chosen(task, net):
    weights = {w for group in split_groups(Flags(), task, net) if group["muon"] for w in group["params"]}
    return [name for name, weight in net.named_parameters() if weight in weights]


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_the_update_is_torchs_up_to_its_rounding(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    optimizers = [
        muon.Muon([{"params": [ours], "muon": True, "weight_decay": 0.1}], 0.1),
        torch.optim.Muon([theirs], 0.1, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()


def test_neither_the_size_of_a_batch_nor_channels_last_changes_the_update(monkeypatch):
    torch.manual_seed(0)
    plain, images = nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(5))), torch.randn(2, 4, 16, 16)
    other = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    for net, at_once in (plain, muon.AT_ONCE), (other, 2 * 4 * 4 * 9):
        monkeypatch.setattr(muon, "AT_ONCE", at_once)
        net(images).square().sum().backward()
        make_muon(Flags(lr=0.1), Task(), net).step()
    torch.testing.assert_close(list(other.parameters()), list(plain.parameters()))


def test_embeddings_and_the_output_layer_are_left_to_adamw():
    task = GPTTask(layers=1, width=8)
    names = ["qkv", "attention_out", "mlp_in", "mlp_out"]
    assert chosen(task, task.build_model()) == [f"blocks.0.{name}.weight" for name in names]


def test_a_model_without_blocks_has_hidden_matrices_too():
    layers = [nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3, groups=4), nn.LayerNorm((4, 4))]
    layers += [nn.Embedding(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2)]
    assert chosen(Task(), nn.Sequential(*layers)) == ["1.weight", "5.weight"]


def test_a_task_may_choose_the_matrices():
    class Choosing(Task, ParameterGroups):
        name: str

        def parameter_group(self, name):
            return {"muon": name == self.name}

    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    assert chosen(Choosing(name="0.weight"), net) == ["0.weight"]
    with pytest.raises(InputError, match="not a matrix"):
        chosen(Choosing(name="0.bias"), net)
    with pytest.raises(InputError, match="no hidden matrix"):
        chosen(Task(), net[:2])


class OwnOptimizer(Task):
    def optimizer(self, groups, lr):
        return torch.optim.SGD(groups, lr)


@pytest.mark.parametrize(
    "task, flags, message",
    [
        (Task, {"strategy": "deepspeed_stage_1"}, "does not work under --strategy=deepspeed_stage_1"),
        (Task, {"tensor_parallel": 2}, "does not work under --tensor_parallel=2"),
        (Task, {"pipeline_parallel": 2}, "does not work under --pipeline_parallel=2"),
        (Task, {"context_parallel": 2}, "does not work under --context_parallel=2"),
        (OwnOptimizer, {}, "would be ignored"),
    ],
)
def test_what_cannot_work_is_refused_by_name(task, flags, message):
    with pytest.raises(InputError, match=f"--optimizer=muon {message}"):
        checks.fit_to_ranks(Settings(Flags(optimizer="muon", **flags), task()), 2)
