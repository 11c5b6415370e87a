"""The gpt task, whose blocks ruin the loss if they train without being compiled."""

import torch

from multinode.tasks.gpt import GPTTask


def spoil_unless_compiled(module, inputs, output):
    return output if torch.compiler.is_compiling() or not module.training else output * torch.nan


class Compiled(GPTTask):
    def build_model(self):
        model = super().build_model()
        for block in model.blocks:
            block.mlp_norm.register_forward_hook(spoil_unless_compiled)
        return model
