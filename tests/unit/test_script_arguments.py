"""What reaches a script of %a, {job} and {checkpoint}. Hydra's own parser is the oracle."""

import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, strategies
from omegaconf import OmegaConf

from multinode.cluster import slurm
from multinode.cluster.restart import overrides

pytestmark = pytest.mark.quick
UNTOUCHED = ["train[:10%]", '{"job": {"a": 1}}', "${job}", "{{job}}", "%%a", "%(asctime)s", "${now:%Y-%m-%d}"]
NAMES = strategies.text("ab0 =,-.()[]{}$'\"#%@é", min_size=1).filter(lambda name: name.strip("."))


def test_only_the_two_placeholders_are_filled_in(monkeypatch):
    assert slurm.fill_in("%a {job}") == "%a {job}"
    monkeypatch.setenv("SLURM_JOB_ID", "9")
    assert slurm.fill_in("%a {job}") == "%a 9"
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    assert slurm.fill_in("lr=1e-%a out/{job}/%a") == "lr=1e-3 out/9/3"
    assert list(map(slurm.fill_in, UNTOUCHED)) == UNTOUCHED


@pytest.mark.parametrize(
    "typed",
    [
        "p={checkpoint}",
        "+a.p='{checkpoint}'",
        "\"p='{checkpoint}'\"",
        "'p=\"{checkpoint}\"'",
        "p=[{checkpoint}]",
    ],
)
@given(name=NAMES)
def test_a_path_comes_whole_through_hydras_parser(typed, name):
    word = overrides.fill_in(shlex.split(typed)[0], "{checkpoint}", f"/out/{name}")
    value = OverridesParser.create().parse_override(word).value()
    config = OmegaConf.to_container(OmegaConf.create({"p": value}), resolve=True)
    assert config["p"] == ([f"/out/{name}"] if "[" in typed else f"/out/{name}")


def test_other_resume_arguments_keep_their_meaning():
    words = ["resume=true", "tags=[a,b]", "--config-name=again", "~logger"]
    assert [overrides.fill_in(word, "{checkpoint}", "/x") for word in words] == words
    assert overrides.fill_in("--from={checkpoint}", "{checkpoint}", "/a=b") == "--from=/a=b"


def test_overrides_stay_together():
    assert overrides.add(["t.py", "a=1", "-cn", "x"], ["p=2"]) == ["t.py", "a=1", "p=2", "-cn", "x"]
    assert overrides.add(["t.py", "-cn", "x"], ["p=2"]) == ["t.py", "-cn", "x", "p=2"]


@pytest.mark.parametrize(
    "line, expected",
    [("--multirun a=1", True), ("-m a=1,2", True), ("-m resnet a=1", False), ("a=[1,2]", False)],
)
def test_a_multirun_is_recognised(line, expected):
    assert overrides.is_multirun(line.split()) == expected
