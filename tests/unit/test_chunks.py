"""How a checkpoint's tensors are cut up and shared out."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from multinode.checkpoint import save
from multinode.checkpoint.state import Chunk, boxes, chunks_of

pytestmark = pytest.mark.quick


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_boxes_cover_a_range_exactly(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    end = data.draw(st.integers(start, whole.numel()))
    covered = []
    for corner, size in boxes(tuple(shape), start, end):
        covered += whole[tuple(slice(a, a + n) for a, n in zip(corner, size, strict=True))].flatten().tolist()
    assert covered == list(range(start, end))


def share_out(held):
    """What each rank writes, and what it sent to the others."""
    sent = []
    for rank, chunks in enumerate(held):
        save.share_out(chunks, rank, lambda value: sent.append(value) or [value] * len(held))
    return [save.share_out(chunks, rank, lambda _: sent) for rank, chunks in enumerate(held)], sent


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 8))
def test_replicas_share_the_writing_evenly(sizes, ranks):
    weights = [chunks_of(f"model.{number}", torch.empty(size))[0] for number, size in enumerate(sizes)]
    shards = [[Chunk("optimizer.0.mean", (ranks,), (rank,), torch.empty(1))] for rank in range(ranks)]
    written, _ = share_out([weights + shard for shard in shards])
    assert all(chunks[-1] is shard[0] for chunks, shard in zip(written, shards, strict=True))
    assert sorted(chunk.key for chunks in written for chunk in chunks[:-1]) == sorted(w.key for w in weights)
    loads = [sum(len(chunk.tensor) for chunk in chunks) for chunks in written]
    assert max(loads) - min(loads) <= max(sizes)


def test_what_ranks_exchange_before_a_save_does_not_grow_with_the_model():
    weights = [chunks_of(f"model.{number}", torch.empty(2))[0] for number in range(1200)]
    assert len(pickle.dumps(share_out([weights] * 2)[1][0])) < 200
