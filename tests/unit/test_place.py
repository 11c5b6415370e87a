"""A loader that is opened again at a saved place gives what a plain one gives in an unbroken run."""

import io
import itertools
import random

import numpy as np
import pytest
import torch
from one_rank import OneRank
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from multinode.checkpoint import extras, generators
from multinode.data import loaders, stream_libraries
from multinode.data.reader import sampling
from multinode.errors import InputError

WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


class Sampler:
    def __init__(self, draw, **attributes):
        vars(self).update(attributes, draw=draw)

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(self.draw(self))


def count_first(self):
    self.epoch += 1
    return random.Random(self.epoch).sample(range(12), 12)


def count_last(self):
    yield from random.Random(self.epoch).sample(range(12), 12)
    self.epoch += 1


def shuffle_own(self):
    self.rng.shuffle(self.order)
    return self.order


class Lazy(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Files(Dataset):
    def __init__(self, samples):
        self.samples, self.cache = samples, [None] * 12

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.cache[index] = torch.zeros(1)
        return self.samples[index][1]


def sampled(draw, attributes, **options):
    loader = DataLoader(Noisy(), 3, sampler=Sampler(draw, **attributes), **options)
    return lambda: loader


def shuffled(order, make, anew=False):
    """Returns the lines before an epoch's inner loop."""
    loader = make(order)

    def begin_epoch():
        (random.shuffle if isinstance(order, list) else np.random.shuffle)(order)
        return make(order) if anew else loader

    return begin_epoch


def peeked():
    loader = DataLoader(range(12), 3, shuffle=True, persistent_workers=True, **WORKER)
    next(iter(loader))
    return lambda: loader


def twelve():
    return list(range(12))


SCRIPTS = {
    "a count at the start": lambda: sampled(count_first, {"epoch": 0}),
    "a count at the end": lambda: sampled(count_last, {"epoch": 0}),
    "a count and a worker": lambda: sampled(count_first, {"epoch": 0}, **WORKER),
    "Python's generator": lambda: sampled(shuffle_own, {"rng": random.Random(0), "order": twelve()}),
    "numpy's": lambda: sampled(shuffle_own, {"rng": np.random.default_rng(0), "order": np.arange(12)}),
    "numpy's older": lambda: sampled(shuffle_own, {"rng": np.random.RandomState(0), "order": twelve()}),
    "torch's": lambda: sampled(lambda s: torch.randperm(12, generator=s.g), {"g": torch.Generator()}),
    "a list as sampler": lambda: shuffled(twelve(), lambda o: DataLoader(Noisy(), 3, sampler=o)),
    "an array as sampler": lambda: shuffled(np.arange(12), lambda o: DataLoader(Noisy(), None, sampler=o)),
    "a list in a sampler": lambda: shuffled(
        twelve(), lambda o: DataLoader(Noisy(), 3, sampler=SubsetRandomSampler(o))
    ),
    "a new Subset": lambda: shuffled(twelve(), lambda o: DataLoader(Subset(Noisy(), o), 3), anew=True),
    "an array in a Subset": lambda: shuffled(np.arange(12), lambda o: DataLoader(Subset(Noisy(), o), 3)),
    "a list as dataset": lambda: shuffled(list(torch.arange(12.0)), lambda o: DataLoader(o, 3)),
    "a dataset's list": lambda: shuffled(
        [(f"{n}.png", n) for n in range(12)], lambda o: DataLoader(Files(o), 3)
    ),
    "a list of indices": lambda: shuffled(np.arange(12).reshape(4, 3).tolist(), lambda o: o),
    "a list of batches": lambda: shuffled(list(np.arange(12.0).reshape(4, 3)), lambda o: o),
    "a subclass": lambda: lambda: Lazy(Noisy(), 3, shuffle=True),
    "workers that were running": peeked,
}


def train(script, saved=None, stops=(), check_order=True):
    """Returns the batches of three epochs, the places after those in `stops`, and the warnings."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    job, begin_epoch, seen, places = OneRank(), script(), [], []
    place = loaders.Place(job, check_order, lambda: float("inf"))
    for epoch in range(saved["epoch"] if saved else 0, 3):
        if saved:
            generators.restore(saved["at start"], job.device)
        at_start = generators.capture(job.device)
        loader = begin_epoch()
        (reader,) = place.follow([loader]) if stops or saved else [loader]
        if saved:
            place.adapt(saved)
            with place.resuming(saved, len(loader)):
                batches, saved = iter(reader), None
        else:
            batches = iter(reader)
        for batch in batches:
            seen.append((np.asarray(batch).tolist(), torch.rand(()).item(), random.random()))
            if len(seen) in stops:
                state = place.state_dict(len(loader)) | {"epoch": epoch, "at start": at_start}
                places.append(extras.read(io.BytesIO(extras.serialize(state))))
    return seen, places, [text for text in job.said if text.startswith("Warning")]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_resume_and_a_second_one_change_nothing(name):
    script = SCRIPTS[name]
    unbroken = train(script)[0]
    stops = [1, len(unbroken) // 2, len(unbroken) // 3 * 2, len(unbroken) - 2]
    seen, places, _ = train(script, stops=stops)
    assert seen == unbroken
    for stop, saved in zip(stops, places, strict=True):
        seen, (again,), warnings = train(script, saved, stops=[1])
        assert seen == unbroken[stop:] and not warnings
        assert train(script, again)[0] == unbroken[stop + 1 :]


def test_batches_that_were_cut_from_a_shuffled_list_complete_the_epoch():
    def script():
        return shuffled(twelve(), lambda order: [order[n : n + 3] for n in range(0, 12, 3)], anew=True)

    unbroken, (saved,), _ = train(script, stops=[6])
    assert train(script, saved)[0][:2] == unbroken[6:8]


def test_a_sampler_with_a_hidden_count_is_refused():
    def script():
        epochs = itertools.count()
        return sampled(lambda _: random.Random(next(epochs)).sample(range(12), 12), {})

    (saved,) = train(script, stops=[6])[1]
    with pytest.raises(InputError):
        train(script, saved)
    assert train(script, saved, check_order=False)[2] == [loaders.WARNINGS["order"]]


def test_a_sampler_that_draws_each_batch_from_the_global_generator_goes_on():
    def script():
        return sampled(lambda _: (random.randrange(12) for _ in range(12)), {})

    unbroken, (saved,), _ = train(script, stops=[6])
    assert train(script, saved)[0] == unbroken[6:]


def test_a_shuffle_that_cannot_be_put_back_is_named():
    def script():
        return shuffled(np.arange(12.0), lambda data: DataLoader(TensorDataset(torch.from_numpy(data)), 3))

    assert train(script, train(script, stops=[6])[1][0])[2] == [loaders.WARNINGS["batch"]]


def test_a_loader_with_a_state_names_a_sampler_that_has_none():
    def script():
        loader = stream_libraries.stateful_loader_class()(Noisy(), 3, sampler=Sampler(count_first, epoch=0))
        return lambda: loader

    assert train(script, train(script, stops=[6])[1][0])[2] == [loaders.WARNINGS["order"]]


def test_a_setting_of_the_sampler_is_not_saved_and_nor_is_a_cache():
    (saved,) = train(lambda: sampled(count_first, {"epoch": 0, "weights": [0.5] * 12}), stops=[6])[1]
    assert saved["loaders"][0]["opens"]["order"] == {"loader.sampler.epoch": 1}
    loader = DataLoader(Files([(0, n) for n in range(12)]), 3, shuffle=True)
    assert not train(lambda: lambda: loader, stops=[2, 6])[1][1]["loaders"][0]["now"]["order"]


def test_an_exception_leaves_the_loader_and_the_generators_as_they_were():
    loader, before = DataLoader(range(4), 2), torch.get_rng_state()
    with pytest.raises(ZeroDivisionError), generators.preserved(), sampling(loader, [[3]]):
        torch.rand(1).item() / 0
    assert torch.equal(torch.get_rng_state(), before) and len(list(loader)) == 2
