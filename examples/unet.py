"""A U-Net that maps one field to another, from an HDF5 file of any size. It needs h5py and pyarrow.

python vanilla.py --task=examples/unet.py --run_name=unet --data=flow.h5 --inputs=source --targets=potential
multinode predict runs/unet --data=new.h5 --output=predictions

Each of the file's two arrays is samples x height x width, or samples x channels x height x width. Without
--data, it learns Poisson's equation from fields that it makes up.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
import torchmetrics
from torch import Tensor, nn

from multinode import ExactMetrics, InputError, Task, flag

MADE_UP = Path("poisson.h5")


def open_file(path: Path) -> h5py.File:
    return h5py.File(path, "r", locking=False)  # a shared file system may have no locks


class Fields:
    """Some rows of these arrays. A row is read only when it is needed."""

    def __init__(self, path: Path, names: list[str], rows: range) -> None:
        self.path, self.names, self.ids = path, names, rows  # `multinode predict` writes the ids

    @cached_property
    def file(self) -> h5py.File:
        return open_file(self.path)  # at the first sample, so that each loader worker opens its own

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> list[Tensor]:
        fields = [
            torch.from_numpy(self.file[name][self.ids[index]].astype(np.float32)) for name in self.names
        ]
        return [field if field.dim() == 3 else field[None] for field in fields]


def all_rows(path: Path, names: list[str]) -> range:
    with open_file(path) as file:
        for name in names:
            if name not in file or getattr(file[name], "ndim", 0) not in (3, 4):
                raise InputError(f"{path} has no array '{name}' of fields. It holds {', '.join(file)}.")
        shapes = [file[name].shape for name in names]
    if len({(shape[0], *shape[-2:]) for shape in shapes}) > 1:
        raise InputError(f"the arrays of {path} must have the same samples and grid, and are {shapes}")
    return range(shapes[0][0])


def convolutions(before: int, after: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (before, after):
        layers += [nn.Conv2d(channels, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.GELU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, widths: list[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(convolutions, [inputs, *widths], widths))
        self.up = nn.ModuleList(convolutions(3 * width, width) for width in reversed(widths[:-1]))
        self.head = nn.Conv2d(widths[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.down):
            x = block(nn.functional.avg_pool2d(x, 2, ceil_mode=True) if level else x)
            skips.append(x)
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = block(torch.cat([nn.functional.interpolate(x, skip.shape[-2:]), skip], dim=1))
        return self.head(x)


class FieldToField(Task, ExactMetrics):
    data: Path | None = flag(None, f"an HDF5 file; by default {MADE_UP}, which is made if need be")
    inputs: str = flag("source", "the array that the model is given")
    targets: str = flag("potential", "the array that it learns, whose values should be of order 1")
    in_channels: int = flag(1, "of the inputs", at_least=1)
    out_channels: int = flag(1, "of the targets", at_least=1)
    width: int = flag(16, "channels on the finest grid; they double on each coarser one", at_least=1)
    levels: int = flag(4, "grids, each half as fine as the last", at_least=1)

    def prepare(self) -> None:
        if not self.data and not MADE_UP.exists():
            write_poisson(MADE_UP)

    def data_files(self) -> list[Path]:
        return [self.data or MADE_UP]

    def datasets(self) -> tuple[Fields, Fields]:
        path, names = self.data or MADE_UP, [self.inputs, self.targets]
        rows = all_rows(path, names)
        cut = len(rows) * 9 // 10  # not at random, since neighbouring rows of a simulation are often alike
        with open_file(path) as file:
            ins, outs = (file[name].shape[1] if file[name].ndim == 4 else 1 for name in names)
        if (ins, outs) != (self.in_channels, self.out_channels):
            raise InputError(f"{path} needs --in_channels={ins} --out_channels={outs}")
        return Fields(path, names, rows[:cut]), Fields(path, names, rows[cut:])

    def build_model(self) -> nn.Module:
        widths = [self.width * 2**level for level in range(self.levels)]
        return UNet(self.in_channels, self.out_channels, widths)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(model(inputs), targets)

    def make_metrics(self) -> dict[str, Any]:
        # The root of the mean over all samples is not the mean of each batch's root.
        return {"rmse": torchmetrics.MeanSquaredError(squared=False)}

    def predictions(self, model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
        inputs, targets = batch
        return model(inputs).flatten(), targets.flatten()

    def dataset_to_predict(self, data: Path) -> Fields:
        return Fields(data, [self.inputs], all_rows(data, [self.inputs]))  # this file needs no targets

    def predict(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"field": model(batch[0])}


def write_poisson(path: Path, samples: int = 1000, size: int = 32) -> None:
    """Smooth random sources on a periodic grid, and their potentials, which a Fourier transform gives."""
    waves = np.fft.fftfreq(size, 1 / size)
    squares = waves[:, None] ** 2 + waves**2
    squares[0, 0] = np.inf  # a periodic source must have the mean 0
    noise = np.random.default_rng(0).normal(size=(samples, size, size))
    spectrum = np.fft.fft2(noise) * np.exp(-squares / 50)
    with h5py.File(partial := path.with_suffix(".partial"), "w", locking=False) as file:
        for name, field in (
            ("source", np.fft.ifft2(spectrum)),
            ("potential", np.fft.ifft2(spectrum / squares)),
        ):
            file[name] = (field.real / field.real.std()).astype(np.float32)
    partial.rename(path)
