"""Which Python Snellius's site file loads."""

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
    log = shell("bash", "-euc", lines, env={"MULTINODE_SITE": "snellius", "VIRTUAL_ENV": ""}).wait().ok().log
    assert f" Python/{loaded}-" in log and f"in [{tmp_path / '.venv' if made_with else ''}]" in log
    assert ("run 'make install'" in log) == (loaded == "3.11.3")
