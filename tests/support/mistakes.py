"""Make each mistake that the simulated GPU must catch. simulated_cuda.py runs this, in one process."""

import pytest
import torch
import torch.nn.functional as F
from simulated import DeviceError, steps

torch.manual_seed(0)
torch.cuda.manual_seed(0)
weight = torch.ones(3, device="cuda", requires_grad=True)
loss = weight.sum()

for mixture in (
    lambda: loss + torch.zeros(3),
    lambda: torch.stack([loss, torch.zeros(())]),
    lambda: torch.zeros(()).add_(loss),
):
    with pytest.raises(DeviceError, match="got tensors of two devices"):
        mixture()
assert (loss + torch.zeros(())).is_cuda  # CUDA takes this one for a plain number

with pytest.raises(DeviceError, match="a generator of its own, which was never seeded"):
    torch.rand(3, generator=torch.Generator())


def in_backward():
    product = (weight * 2).sum()
    product.register_hook(lambda gradient: gradient * gradient.item())
    product.backward()


for wait in (
    lambda: loss.item(),
    lambda: loss.tolist(),
    lambda: bool(loss > 0),
    lambda: loss.cpu(),
    lambda: torch.tensor([1.0], device=loss.device),
    lambda: loss[loss > 0],
    lambda: torch.cuda.synchronize(),
    in_backward,
):
    steps.__init__()
    steps.begin(1)  # a launch's first step may wait
    wait()
    steps.begin(2)
    wait()
    with pytest.raises(DeviceError, match=r"step 2 logs nothing, but waits .*\n.*mistakes\.py:\d+"):
        steps.begin(3)

with torch.cuda.stream(torch.cuda.Stream()):
    pass

queries, shared = torch.ones(1, 4, 2, 8, device="cuda"), torch.ones(1, 2, 2, 8, device="cuda")
F.scaled_dot_product_attention(queries, shared, shared, enable_gqa=True)
