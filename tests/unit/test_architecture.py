"""The lists of docs/architecture.md are true, and a job has only the names that the manual shows."""

import ast
import re
from unittest import mock

import pytest
from harness import ROOT

from multinode.cluster.job import Job

PACKAGE, PAGE = ROOT / "multinode", (ROOT / "docs/architecture.md").read_text()
SOURCES = {str(file.relative_to(PACKAGE)): file.read_text() for file in PACKAGE.rglob("*.py")}
EFFECTS = (
    r"os\.environ(\[.*\] = |\.(update|setdefault|pop)\()|mallopt|gc\.(disable|freeze)\(\)\n|set_num_threads"
)
NOT_PRIVATE = {"_replace", "_asdict", "_fields", "_thread", "_exit", "_getframe", "_current_frames", "_parts"}


def listed(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return {
        file for row in re.findall(r"^\| (.*?) \|", section, re.M) for file in re.findall(r"`(\S+\.py)`", row)
    }


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        names = [node.attr] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        yield from (part for name in names for part in name.split(".") if re.match(r"_[^_]", part))


@pytest.mark.quick
def test_each_file_that_uses_a_private_name_is_listed():
    users = {file for file, source in SOURCES.items() if set(private_names(source)) - NOT_PRIVATE}
    assert users <= listed("Other libraries' private names") <= SOURCES.keys()


@pytest.mark.quick
def test_each_file_that_changes_the_process_is_listed():
    writers = {file for file, source in SOURCES.items() if re.search(EFFECTS, source)}
    assert writers <= listed("What we change in your process") <= SOURCES.keys()


@pytest.mark.quick
def test_a_job_has_the_names_that_the_manual_shows():
    parts = mock.MagicMock()
    parts.group.ranks.hosts = ["node"]
    names = {name for name in dir(Job(parts)) if not name.startswith("_")}
    manual = (ROOT / "docs/own-code.md").read_text()
    assert len(names) == 15 and all(re.search(rf"job\.{name}\b|`{name}`", manual) for name in names)
