"""The flags, run folder and plan of vanilla.py and lightning_train.py. This does not import torch."""

from multinode.recipe.flags.checks import refuse_pipeline
from multinode.recipe.launch import Launch, start

__all__ = ["Launch", "refuse_pipeline", "start"]
