"""Installing changes no package, so each part checks the versions that it needs."""

import tomllib

import pytest
from harness import ROOT
from packaging.requirements import Requirement

from multinode import packages

pytestmark = pytest.mark.quick
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_only_torch_has_a_bound_and_that_is_a_floor():
    needs = {need.name: str(need.specifier) for need in map(Requirement, PROJECT["dependencies"])}
    assert needs.pop("torch") == ">=2.1" and not any(needs.values())
    assert not needs.keys() & {"lightning", "wandb"}


def test_the_extras_have_the_bounds_that_are_checked():
    for need in map(Requirement, sum(PROJECT["optional-dependencies"].values(), [])):
        oldest, too_new = packages.BOUNDS.get(need.name, (None, None))
        floors = [bound.version for bound in need.specifier if bound.operator in (">=", "==")]
        assert floors == [oldest] * bool(oldest)
        assert bool(need.specifier) == bool(oldest) and ("999" in need.specifier) == (not too_new)


def test_the_newest_torch_is_the_one_that_the_tests_install():
    assert f"\ntorch=={packages.NEWEST_TORCH}." in (ROOT / "requirements-newest.txt").read_text()


@pytest.mark.parametrize(
    "package, version, fits",
    [
        ("torch", "2.5.1.post104", False),
        ("torch", "2.11.0a0+b4e4ee8", True),
        ("torch", "3.0.0", True),
        ("lightning", "2.5.5", False),
        ("lightning", "2.6.10", True),
        ("lightning", "2.7.0rc0", False),
        ("deepspeed", "0.20.3+unknown", True),
    ],
)
def test_a_version(monkeypatch, package, version, fits):
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    assert (packages.problem(package) is None) == fits


def test_only_a_newer_torch_is_called_untested():
    versions = ["", "2.1.2", f"{packages.NEWEST_TORCH}.9+cpu", "2.100.0", "3.0"]
    assert [len(packages.untested(version)) for version in versions] == [0, 0, 0, 1, 1]
