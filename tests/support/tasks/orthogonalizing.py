"""The gpt task, which prints how many matrices Muon orthogonalizes on each rank."""

import os

from multinode.optim import muon
from multinode.tasks.gpt import GPTTask


def counting(matrices, orthogonalize=muon.orthogonalize):
    if matrices.size(1) <= matrices.size(2):  # the others come back here, transposed
        os.write(1, f"orthogonalized {len(matrices)} in {matrices.dtype}\n".encode())
    return orthogonalize(matrices)


muon.orthogonalize = counting


class Orthogonalizing(GPTTask):
    pass
