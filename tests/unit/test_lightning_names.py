"""A private method of Lightning that we replace must still exist, or ours would silently not be called."""

import importlib

import lightning as L
import pytest
from harness import FIVE, need_strategy
from lightning.pytorch.callbacks import ModelCheckpoint

from multinode.lightning import JobStrategy, model_checkpoints, position


@pytest.mark.parametrize("name", FIVE)
def test_a_strategys_private_methods_are_lightnings(name):
    need_strategy(name)
    strategy = importlib.import_module(f"multinode.strategies.{name}.{name}_strategy").Strategy
    theirs = [base for base in strategy.__mro__ if base.__module__.startswith("lightning.")]
    ours = [name for name, value in (vars(JobStrategy) | vars(strategy)).items() if callable(value)]
    private = [name for name in ours if name.startswith("_") and name != "__deepcopy__"]
    assert private and all(any(name in vars(base) for base in theirs) for name in private)


def test_the_methods_that_we_replace_on_loops_and_callbacks_exist():
    fit_loop = L.Trainer(accelerator="cpu", logger=False).fit_loop
    assert hasattr(fit_loop.epoch_loop, "_broadcast_sigterm_tensor")
    for in_epoch_loop, method, _ in position.PLACES.values():
        assert hasattr(fit_loop.epoch_loop if in_epoch_loop else fit_loop, method)
    assert all(hasattr(ModelCheckpoint, method) for method in model_checkpoints.SAVES)
