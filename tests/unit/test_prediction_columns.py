"""What a task may give as a column, or as the ids."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from torch.utils.data import Subset

from multinode.formats.predictions import as_column
from multinode.tools.predict import ids_of

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("shape", [(2,), (2, 3), (2, 3, 1, 2), (2, 0, 4)])
def test_an_array_keeps_its_shape_and_its_order(shape):
    values = np.asfortranarray(np.random.default_rng(0).normal(size=shape))
    assert as_column(values).to_pylist() == as_column(list(values)).to_pylist() == values.tolist()


def test_paths_become_text():
    assert as_column([Path("a/b"), "caf\udce9", None]).to_pylist() == ["a/b", "caf\\udce9", None]


def test_ids_from_pandas_go_by_position():
    dataset = Subset([], [0, 1])
    dataset.ids = pandas.Series(["a", "b"], index=[1, 0])
    assert ids_of(dataset)[0] == "a"
