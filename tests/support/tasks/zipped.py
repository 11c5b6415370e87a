"""Datasets that open their zip file at the first sample. Each process that does so is listed in `readers`."""

import functools
import zipfile

import torch
from torch.utils.data import IterableDataset, get_worker_info

from multinode import Task


class Indexed:
    def __init__(self, size):
        self.size = size

    @functools.cached_property
    def file(self):
        with open("readers", "a") as readers:
            print("worker" if get_worker_info() else "rank", file=readers)
        return zipfile.ZipFile("samples.zip")

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert self.file.read(str(index)) == bytes([index]) * 9000
        return torch.tensor([index / 50])


class Streamed(IterableDataset):
    def __init__(self, size):
        self.samples = Indexed(size)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class Zipped(Task):
    kind: str = "indexed"

    def prepare(self):
        with zipfile.ZipFile("samples.zip", "w") as file:
            for index in range(50):
                file.writestr(str(index), bytes([index]) * 9000)

    def datasets(self):
        dataset = Streamed if self.kind == "stream" else Indexed
        return dataset(50), dataset(5)  # so the second of two ranks needs padding to validate

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def loss(self, model, batch):
        return model(batch).square().mean()
