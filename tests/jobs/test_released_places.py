"""A stored place in an epoch resumes as it did in the release that wrote it."""

import re
import shutil

import pytest
from harness import ROOT, Forked

RELEASED = ROOT / "tests/released"


def numbers(log, rank):
    return [float(word) for line in re.findall(rf"^rank {rank}: (.*)", log, re.M) for word in line.split()]


@pytest.mark.parametrize(
    "version, name, ranks, flags",
    [
        (2, "epochs_stopped", 2, {}),
        (2, "epochs_finished", 1, {}),
        (2, "project_loaders", 1, {}),
        (2, "project_stream", 1, {"stream": 1}),
        (3, "epochs_stopped", 2, {}),
        (3, "project_loaders", 1, {}),
        (3, "project_stream", 1, {"stream": 1}),
    ],
)
def test_a_stored_run_goes_on_as_in_its_own_release(tmp_path, run, version, name, ranks, flags):
    shutil.copytree(RELEASED / f"format_{version}_places" / name, run)
    script = RELEASED / "format_2_places" / f"{name.partition('_')[0]}.py"  # these wrote both formats
    log = Forked(tmp_path, script, ranks, flags).wait().ok().log
    for rank in range(ranks):
        expected = numbers((run / "resumed.txt").read_text(), rank)
        assert expected and numbers(log, rank) == pytest.approx(expected, rel=1e-5)
