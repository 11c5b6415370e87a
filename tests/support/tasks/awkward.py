"""A small language model with whichever awkward features --features lists.

It always has dictionary batches, and a dataset that does not divide by the batch.
"""

import os

import torch
from safetensors.torch import load_file
from torch import nn

from multinode import Task


class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features
        self.embedding = nn.Embedding(11, 7)
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))
        self.head = nn.Linear(7, 11)
        if "tied" in features:
            self.head.weight = self.embedding.weight
            self.layers[2].weight = self.layers[1].weight  # across two blocks
        if "frozen" in features:
            self.layers[0].requires_grad_(False)
            self.layers[1].bias.requires_grad_(False)
        if "buffers" in features:
            self.register_buffer("waves", torch.arange(7.0).cos(), persistent=False)
            self.register_buffer("scale", torch.rand(7) + 0.5)
            self.register_buffer("mask", torch.arange(7) > 0)
        if "batchnorm" in features:
            self.norm = nn.BatchNorm1d(7)
        if "unused" in features or "undeclared" in features:
            self.rare, self.never = nn.Linear(7, 7), nn.Linear(7, 7)
        if "scalar" in features:
            self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, ids):
        x = self.embedding(ids)
        if "buffers" in self.features:
            x = (x + self.waves) * self.scale * self.mask
        for layer in self.layers:
            x = x + layer(x).tanh_()  # in place, on a view that a block returned
        if "batchnorm" in self.features:
            x = self.norm(x.flatten(0, 1)).view_as(x)
        if "unused" in self.features and (ids == 10).any():  # in some batches, on some ranks
            x = x + self.rare(x) * (ids == 10)[..., None]
        return self.head(x) * getattr(self, "temperature", 1)


class Awkward(Task):
    features: str = "none"

    def __post_init__(self):
        self.unused_parameters = "unused" in self.features

    def build_model(self):
        model = Net(self.features)
        if "loaded" in self.features:
            model.embedding.load_state_dict(load_file(os.environ["EMBEDDING"]))
        return model

    def datasets(self):
        generator = torch.Generator().manual_seed(0)

        def sample(index):
            # A sample of one token has nothing to predict.
            length = int(torch.randint(1, 9, (), generator=generator)) if "ragged" in self.features else 5
            ids = torch.randint(3, (max(length, 3 * (index >= 101)),), generator=generator).cumsum(0) % 10
            return ids.index_fill(0, torch.tensor(0), 10) if index % 40 == 0 else ids

        samples = [sample(index) for index in range(120)]
        return samples[:101], samples[101 : 103 if "small_validation" in self.features else None]

    def collate(self, samples):
        ids = nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-100)
        return {"inputs": {"ids": ids[:, :-1].clamp(min=0)}, "targets": ids[:, 1:], "source": "made up"}

    def tokens(self, batch):
        return int((batch["targets"] >= 0).sum())

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(**batch["inputs"]).flatten(0, 1), batch["targets"].flatten())

    def optimizer(self, groups, lr):
        if "sgd" in self.features:
            return torch.optim.SGD(groups, lr, momentum=0.9)
        if "adafactor" in self.features:  # its state has other shapes than the weights
            return torch.optim.Adafactor(groups, lr)
