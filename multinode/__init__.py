"""Train a PyTorch model on several nodes. Importing this package does not import torch."""

from multinode.errors import InputError
from multinode.flags import flag
from multinode.tasks import Task

__all__ = ["InputError", "Task", "flag"]
