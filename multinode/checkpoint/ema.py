"""--ema: an exponential moving average of the weights. Each rank averages the shards that it holds."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from multinode.checkpoint.state import Chunk, Sharded, TrainedOnly, Weights, weights_of


class Ema(Sharded):
    """Computes the same average as AveragedModel, which cannot copy a model sharded by FSDP or ZeRO."""

    def __init__(self, decay: float) -> None:
        self.move = get_ema_multi_avg_fn(decay)
        self.average: list[Chunk] = []  # empty until the first step
        self.live: list[Tensor] = []
        self.swapped = False

    def follow(self, model: nn.Module | Weights | TrainedOnly) -> None:
        """Call this once the model is distributed."""
        self.model = model

    def weights(self) -> tuple[Weights, list[Chunk]]:
        weights = weights_of(self.model)
        trained = [name for name, weight in weights.parameters.items() if weight.requires_grad]
        return weights, [chunk for name in trained for chunk in weights.parameter_chunks(name)]

    def start(self) -> None:
        self.average = [chunk._replace(tensor=chunk.tensor.clone()) for chunk in self.weights()[1]]

    def update(self) -> None:
        if not self.average:
            return self.start()
        self.live = self.live or [chunk.tensor for chunk in self.weights()[1]]
        self.move([chunk.tensor for chunk in self.average], self.live, None)

    @torch.no_grad()
    def swap(self, swapped: bool) -> None:
        """Swap the average into the model if `swapped` is true, and the live weights back if it is false."""
        if swapped == self.swapped:
            return
        self.swapped, (weights, chunks) = swapped, self.weights()
        for live, average in zip(chunks, self.average, strict=False):
            kept = live.tensor.clone()
            live.tensor.copy_(average.tensor)
            average.tensor.copy_(kept)
        weights.after_loading()

    def chunks(self) -> list[Chunk]:
        return self.average

    def before_loading(self, saved: Mapping[str, Tensor]) -> None:
        if saved:
            self.start()
