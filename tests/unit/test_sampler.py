"""The order of the samples, and moving a batch."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from multinode.data import batches, sampler

pytestmark = pytest.mark.quick


@given(st.integers(1, 600), st.integers(0, 2**63 - 1), st.integers(0, 5))
def test_an_epoch_has_each_sample_once(size, seed, epoch):
    assert sorted(sampler.sample_at(epoch * size + place, size, seed) for place in range(size)) == list(
        range(size)
    )


def test_the_order_never_changes_and_is_shuffled():
    # Stored runs resume by it.
    assert [sampler.sample_at(place, 1000, 42) for place in (0, 1, 2, 1000)] == [146, 538, 777, 671]
    shuffled = torch.tensor([sampler.sample_at(place, 5000, 1) for place in range(5000)]).float()
    assert abs(torch.corrcoef(torch.stack([shuffled[1:], shuffled[:-1]]))[0, 1]) < 0.05


@given(st.integers(1, 10**4), st.integers(0, 300))
def test_validation_samples_are_distinct_and_spread(size, count):
    chosen = sampler.evenly_spread(size, count)
    assert len(set(chosen)) == len(chosen) == min(count or size, size)
    assert size - 1 - math.ceil(size / len(chosen)) <= chosen[-1] < size


@pytest.mark.parametrize("options", [{}, {"slots": True}, {"frozen": True}, {"slots": True, "frozen": True}])
def test_a_batch_may_be_any_kind_of_dataclass(options):
    batch = dataclasses.make_dataclass("Pair", ["x", "name"], **options)(torch.ones(2), "a")
    moved = batches.to_device(batch, torch.device("meta"))
    assert moved.x.is_meta and moved.name == "a" and not batch.x.is_meta
