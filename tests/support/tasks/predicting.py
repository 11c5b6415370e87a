"""Points in a .npy file, with columns of every kind. $FAULT strikes at the sample that $AT names."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from multinode import Task


class Points:
    def __init__(self, values):
        self.values = torch.as_tensor(values, dtype=torch.float32)
        self.ids = [f"point {index}" for index in range(len(values))]

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index], index


class Predicting(Task):
    def build_model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))

    def datasets(self):
        return Points(torch.randn(40, 3)), torch.utils.data.Subset(Points(torch.randn(9, 3)), range(9))

    def dataset_to_predict(self, data):
        return Points(np.load(data))

    def loss(self, model, batch):
        return (model(batch[0]) - batch[0][:, :2]).square().mean()

    def predict(self, model, batch):
        points, indices = batch
        fault = os.environ.get("FAULT") if int(os.environ.get("AT", 0)) in indices else None
        if fault in ("SIGKILL", "SIGTERM"):
            os.kill(os.getpid(), getattr(signal, fault))
        if fault == "hang":
            time.sleep(600)
        if fault == "hold" and not Path("struck").exists():  # until the test's signal has come
            from multinode.cluster import signals

            Path("struck").touch()
            while not signals.received:
                time.sleep(0.05)
        columns = {"output": model(points), "noise": torch.rand(len(points))}
        columns["note"] = [None if index < 20 else "late" for index in indices]
        columns["boxes"] = [{"corners": torch.ones(index % 3, 2), "count": index % 3} for index in indices]
        return columns | {"mean": {"mean": points.mean()}, "more": {"more": indices}}.get(fault, {})
