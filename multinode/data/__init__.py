"""The order of the samples, and batches that give the same loss curve on any number of ranks."""

from multinode.data.batches import Batch, Batches, StepBatches, seed_everything
from multinode.data.mixture import Mixture
from multinode.data.sampler import StepSampler

__all__ = ["Batch", "Batches", "Mixture", "StepBatches", "StepSampler", "seed_everything"]
