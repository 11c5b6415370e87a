"""The gpt task, with mistakes that only a GPU would show. MISTAKES names them, with commas between."""

import os

import torch
from torch.utils._device import DeviceContext

from multinode.tasks.gpt import GPTTask

MISTAKES = os.environ["MISTAKES"].split(",")

# These two take away what keeps the initial weights right under Lightning, wherever the product does it.
if "gpu_never_seeded" in MISTAKES:
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = lambda seed: None
if "gpu_stays_default" in MISTAKES:

    def enter_any_but_the_cpu(context, device):
        context.device = torch.get_default_device() if device.type == "cpu" else device
        context.prev_mode = None

    DeviceContext.__init__ = enter_any_but_the_cpu

IN_THE_LOSS = {
    "host_vector": lambda loss: loss + torch.zeros(3),
    "host_number_stacked": lambda loss: torch.stack([loss, torch.zeros(())]),
    "host_number_changed": lambda loss: torch.zeros(()).add_(loss),
    "host_number": lambda loss: loss + torch.zeros(()),  # CUDA allows this one
    "own_generator": lambda loss: torch.rand(3, generator=torch.Generator()),
    "item": lambda loss: loss.item(),
    "tolist": lambda loss: loss.tolist(),
    "condition": lambda loss: bool(loss > 0),
    "to_host": lambda loss: loss.cpu(),
    "to_device": lambda loss: torch.tensor([1.0], device=loss.device),
    "mask": lambda loss: loss[loss > 0],
    "synchronize": lambda loss: torch.cuda.synchronize(),
    "in_backward": lambda loss: loss.register_hook(lambda gradient: gradient * gradient.item()),
}


class Careless(GPTTask):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        for name in MISTAKES if model.training else []:
            if name in IN_THE_LOSS:
                IN_THE_LOSS[name](loss)
        return loss
