"""Our services for a Lightning project: join(), placement() for the Trainer, and the Autosave callback."""

from multinode import packages

packages.require("multinode.lightning", "lightning", "torch", "safetensors")

from multinode.checkpoint import Checkpoints
from multinode.cluster.joining import join
from multinode.lightning.autosave import Autosave
from multinode.lightning.environment import JobEnvironment, placement, quiet
from multinode.lightning.strategy import JobStrategy

__all__ = ["Autosave", "Checkpoints", "JobEnvironment", "JobStrategy", "join", "placement", "quiet"]
