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


class Careless(GPTTask):
    pass
