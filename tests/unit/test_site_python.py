"""Which Python Snellius's site file loads."""

import re
import shutil

import pytest
from harness import ROOT

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("made_with, loaded", [(None, "3.12.3"), ("3.12.3", "3.12.3"), ("3.11.3", "3.11.3")])
def test_it_is_a_late_one_unless_the_environment_needs_the_old_one(shell, tmp_path, made_with, loaded):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    if made_with:
        (tmp_path / ".venv/bin").mkdir(parents=True)
        (tmp_path / ".venv/bin/python").touch(0o755)
        (tmp_path / ".venv/pyvenv.cfg").write_text(f"version = {made_with}\n")
    lines = 'module() { echo "$@"; }; source configs/site.sh; echo "in [$VIRTUAL_ENV]"'
    log = (
        shell(
            "bash", "-euc", lines, env={"MULTINODE_SITE": "snellius", "VIRTUAL_ENV": "", "PATH": "/usr/bin"}
        )
        .wait()
        .ok()
        .log
    )
    assert f" Python/{loaded}-" in log and f"in [{tmp_path / '.venv' if made_with else ''}]" in log
    assert ("run 'make install'" in log) == (loaded == "3.11.3")


@pytest.mark.parametrize(
    "path, variables, expected",
    [
        ("module", "LOADEDMODULES=x", "module"),
        ("bare module", "LOADEDMODULES=x", ".venv"),  # it has no torch
        ("module", "", ".venv"),  # as with pyenv
        ("base", "LOADEDMODULES=x CONDA_PREFIX=base", ".venv"),
        ("bare module", "LOADEDMODULES=x CONDA_PREFIX=conda", "conda"),
        ("bare module", "LOADEDMODULES=x VIRTUAL_ENV=active", "active"),
        ("conda", "VIRTUAL_ENV=active CONDA_PREFIX=conda", "conda"),
        ("active", "VIRTUAL_ENV=active CONDA_PREFIX=conda", "active"),
        ("conda", "CONDA_PREFIX=conda multinode_make=1", ".venv"),
        ("module", "CONDA_PREFIX=conda", "module"),  # put on PATH by hand
        ("bare module", "CONDA_PREFIX='bare module'", ".venv"),  # our scripts could not run in it
        ("bare module", "CONDA_PREFIX='bare module' multinode_project=$PWD", "bare module"),
    ],
)
def test_which_python_is_the_active_one(shell, tmp_path, path, variables, expected):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    for name in ("module", "bare module", "base", "conda", "active", ".venv"):
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / "bin/python").touch(0o755)
        (tmp_path / name / "bin/python").write_text("#!/bin/sh\n" + 'echo "$0"' * (name != "bare module"))
    (tmp_path / "base/condabin").mkdir()
    variables = re.sub(r"(_ENV|_PREFIX)=", rf"\1={tmp_path}/", variables)
    lines = f"PATH='{tmp_path / path}/bin':/usr/bin {variables}; source configs/site.sh; command -v python"
    log = shell("env", "-i", "/bin/bash", "-euc", lines).wait().ok().log
    assert log == f"{tmp_path / expected}/bin/python\n"
