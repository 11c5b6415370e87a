"""Our services for transformers' Trainer and its subclasses: join(), and the Autosave callback."""

from multinode import packages

packages.require("multinode.hf", "torch", "safetensors")

from multinode.checkpoint import Checkpoints
from multinode.cluster.joining import join
from multinode.hf.autosave import Autosave

__all__ = ["Autosave", "Checkpoints", "join"]
