"""A place in an epoch that was saved in format 2 resumes as it did in the release that wrote it."""

import re
import shutil

import pytest
from harness import ROOT, Forked

RUNS = ROOT / "tests/released/format_2_places"


def numbers(log, rank):
    return [float(word) for line in re.findall(rf"^rank {rank}: (.*)", log, re.M) for word in line.split()]


@pytest.mark.parametrize(
    "name, ranks, flags",
    [
        ("epochs_stopped", 2, {}),
        ("epochs_finished", 1, {}),
        ("project_loaders", 1, {}),
        ("project_stream", 1, {"stream": 1}),
    ],
)
def test_a_stored_run_goes_on_as_in_its_own_release(tmp_path, run, name, ranks, flags):
    shutil.copytree(RUNS / name, run)
    log = Forked(tmp_path, RUNS / f"{name.partition('_')[0]}.py", ranks, flags).wait().ok().log
    for rank in range(ranks):
        expected = numbers((run / "resumed.txt").read_text(), rank)
        assert expected and numbers(log, rank) == pytest.approx(expected, rel=1e-5)
