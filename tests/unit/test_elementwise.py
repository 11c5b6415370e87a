"""Which optimizers may be given slices of weights."""

import pytest
import torch
from torch import nn, optim

from multinode import InputError
from multinode.strategies.engine import need_elementwise

pytestmark = pytest.mark.quick


def weights():
    return [nn.Parameter(torch.ones(shape)) for shape in [(300, 20), (300, 20), (5, 3)]]


class Changed(optim.AdamW):
    """AdamW, after a change to each gradient."""

    def __init__(self, change):
        super().__init__(weights())
        self.change = change

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad = self.change(weight.grad)
        super().step()


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
@pytest.mark.parametrize("name", ["Adam", "SGD", "RMSprop", "Adamax", "Adadelta", "NAdam", "RAdam", "ASGD"])
def test_torchs_elementwise_optimizers_are_taken(name, strategy):
    optimizer = getattr(optim, name)(weights(), foreach=True)
    assert need_elementwise(optimizer, strategy) is optimizer


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda: optim.Adafactor(weights()), "Adafactor cannot work on slices"),
        (lambda: optim.Muon(weights()), "Muon cannot work on slices"),
        (lambda: optim.LBFGS(weights()), "raised TypeError"),
        (lambda: Changed(lambda g: g / g.norm()), r"takes norm\(\)"),
        (lambda: Changed(lambda g: g / 2 if g.max() > 1e9 else g), r"takes max\(\)"),  # not yet in a trial
        (lambda: Changed(lambda g: g.flip(0)), "updated a slice differently"),
        (lambda: type("AdamW", (optim.Adafactor,), {})(weights()), "AdamW cannot work on slices"),
    ],
)
def test_one_that_needs_whole_weights_is_refused_whatever_its_name(make, reason, strategy):
    optimizer = make()
    optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)  # the rate is now 0
    with pytest.raises(InputError, match=reason):
        need_elementwise(optimizer, strategy)


def test_only_deepspeed_hides_how_many_dimensions_a_weight_has():
    optimizer = Changed(lambda g: g.sign() if g.dim() > 1 else g)
    need_elementwise(optimizer, "fsdp")
    with pytest.raises(InputError, match="updated a slice differently"):
        need_elementwise(optimizer, "deepspeed")


def test_only_deepspeed_takes_one_that_indexes_with_a_mask():
    need_elementwise(optim.Rprop(weights()), "deepspeed")
    with pytest.raises(InputError, match="Rprop cannot work on slices: it indexes"):
        need_elementwise(optim.Rprop(weights()), "fsdp")


def test_the_trial_leaves_no_trace():
    optimizer, steps, generator = optim.Adagrad(weights(), lr=0.5), [], torch.get_rng_state()
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    need_elementwise(optimizer, "fsdp")
    assert not steps and optimizer.param_groups[0]["lr"] == 0.5
    assert torch.equal(generator, torch.get_rng_state()) and len(optimizer.state) == 3
    for weight, state in optimizer.state.items():
        assert weight.grad is None and (weight == 1).all() and state["step"] == 0 and not state["sum"].any()
