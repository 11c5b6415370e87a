"""Our services for transformers' Trainer and its subclasses: join(), and the Autosave callback."""

from multinode.checkpoint import Checkpoints
from multinode.cluster.joining import join
from multinode.hf.autosave import Autosave

__all__ = ["Autosave", "Checkpoints", "join"]
