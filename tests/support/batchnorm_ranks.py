"""Two ranks hold a synchronized layer against torch's own in float64, on the whole batch, on $DEVICE."""

import copy
import itertools
import os

import torch
import torch.distributed as dist
from torch import nn

from multinode.tasks import batchnorm

dist.init_process_group("gloo")  # which also lets two ranks share one GPU
rank, device = dist.get_rank(), os.environ.get("DEVICE", "cpu")
KINDS = [
    (nn.BatchNorm1d, (8, 5), torch.contiguous_format),
    (nn.BatchNorm1d, (8, 5, 3), torch.contiguous_format),
    (nn.BatchNorm2d, (8, 5, 3, 4), torch.contiguous_format),
    (nn.BatchNorm2d, (8, 5, 3, 4), torch.channels_last),
    (nn.BatchNorm3d, (8, 5, 2, 3, 2), torch.channels_last_3d),
]
# The type of the input, its mean, and the tolerance. The sum of squares in fp32 would fail on a mean of 100.
INPUTS = [(torch.float64, 1, 1e-10), (torch.float32, 1, 1e-5), (torch.float32, 100, 1e-4)]
INPUTS += [(torch.bfloat16, 1, 2e-2), (torch.float16, 1, 2e-3)]

for (kind, shape, layout), (dtype, mean, tolerance), cut in itertools.product(KINDS, INPUTS, [0, 1, 4]):
    torch.manual_seed(0)
    x, gradient = (torch.randn(shape) + mean).to(dtype), torch.randn(shape).to(dtype)
    whole = kind(5, momentum=0.1 if cut else None).double()
    nn.init.uniform_(whole.weight, 0.5, 1)
    nn.init.normal_(whole.bias)
    layer = copy.deepcopy(whole).to(device, torch.promote_types(dtype, torch.float32))
    batchnorm.synchronize(layer, dist.group.WORLD, may_branch=False)
    layer = copy.deepcopy(layer)  # a copy must use its own weights and buffers

    ours = slice(cut, None) if rank else slice(cut)
    own_x = x[ours].to(device, memory_format=layout, copy=True).requires_grad_()
    (own_y := layer(own_x)).backward(gradient[ours].to(device))
    (y := whole(x := x.double().requires_grad_())).backward(gradient.double())
    dist.all_reduce(layer.weight.grad)
    dist.all_reduce(layer.bias.grad)

    assert own_y.dtype == dtype and (own_y.is_contiguous(memory_format=layout) or not own_y.numel())
    torch.testing.assert_close(
        [own_y, own_x.grad, layer.weight.grad, layer.bias.grad, *layer.buffers()],
        [y[ours], x.grad[ours], whole.weight.grad, whole.bias.grad, *whole.buffers()],
        rtol=tolerance,
        atol=tolerance,
        check_dtype=False,
        check_device=False,
        msg=lambda text, case=(shape, layout, dtype, mean, cut): f"{case}: {text}",
    )
dist.barrier()
