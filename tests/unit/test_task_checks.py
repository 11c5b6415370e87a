"""What counts as a mistake in a task, and what does not."""

import copy
import errno
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from multinode import InputError, Task
from multinode.cluster.ranks import Ranks
from multinode.cluster.watch import diagnosis, watchdog
from multinode.cluster.watch.state import State
from multinode.files import read_text
from multinode.tasks.loading import blame
from multinode.tasks.unused import UnusedCheck


@pytest.mark.parametrize("through_our_reader", [False, True])
@pytest.mark.parametrize(
    "number, kind", [(errno.ESTALE, "hardware"), (errno.EIO, "hardware"), (errno.ENOENT, "final")]
)
def test_a_file_system_that_fails_in_a_task_allows_a_restart(monkeypatch, through_our_reader, number, kind):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch, pytest.raises((OSError, InputError)) as raised, blame(Task):
        patch.setattr(Path, "open", fail)
        (read_text if through_our_reader else Path.read_text)(Path("data.txt"))
    state = State(error=watchdog.describe(raised.value))
    assert diagnosis.raised(0, state, Ranks(("a",), ("a",)), {}).kind == kind


def test_only_the_first_graph_is_walked_and_a_later_gap_is_found(monkeypatch):
    net, x, walks = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(2, requires_grad=True), []
    check, walk = UnusedCheck(Task(), net), UnusedCheck.walk
    monkeypatch.setattr(UnusedCheck, "walk", lambda *arguments: walks.append(walk(*arguments)))
    for _ in range(3):
        check(loss := net(x.detach().requires_grad_()).sum())
        loss.backward()
    assert len(walks) == 1 and copy.deepcopy(check).trained == 4

    check(loss := net(x).sum())
    torch.autograd.grad(loss, list(net.parameters()))  # as an edited script may

    net[0].bias = nn.Parameter(torch.ones(2))  # another parameter in its place is no gap
    check(loss := net(x).sum())
    loss.backward()

    net.zero_grad()
    check(loss := net[1](x).sum())
    with pytest.raises(InputError, match=r"0\.weight, 0\.bias"):
        loss.backward()
    assert net[1].weight.grad is None  # so no strategy has sent anything
