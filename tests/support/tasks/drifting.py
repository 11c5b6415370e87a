"""The gpt task, where one number is a little off on rank 0. DRIFT says when: initialize, or loading."""

import os

import torch

from multinode.tasks.gpt import GPTTask


def drift(when, bias):
    if os.environ.get("DRIFT") == when and torch.distributed.get_rank() == 0:
        bias.data[5] += 1e-4


class Drifting(GPTTask):
    def initialize(self, name, module):
        super().initialize(name, module)
        if name != "norm":
            return
        drift("initialize", module.bias)
        load = torch.distributed.checkpoint.load

        def load_badly(*arguments, **options):
            load(*arguments, **options)
            drift("loading", module.bias)

        torch.distributed.checkpoint.load = load_badly
