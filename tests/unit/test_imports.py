"""`make lint` checks the layers. This checks what importing costs, and the names that stay."""

import importlib
import re
import subprocess
import sys

import pytest
from harness import ROOT

pytestmark = pytest.mark.quick


def test_importing_the_package_imports_no_torch():
    code = "import sys, multinode, multinode.recipe; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_public_names_exist():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Public names")[2]
    rows = [re.findall(r"`([\w.]+)`", line) for line in table.splitlines() if line.startswith("| `multinode")]
    assert len(rows) >= 4
    for module, *names in rows:
        assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []
