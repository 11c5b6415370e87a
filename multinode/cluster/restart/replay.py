"""Run a script from the copy that a run has kept: python RUN/code/1 script.py [its arguments]

This file is that folder's __main__.py, so it must not import multinode. Each module keeps its original path
as `__file__`, since it may use that path to find data. Only the source text comes from the copy.
"""

import hashlib
import importlib.machinery
import importlib.util
import json
import linecache
import os
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


class KeptLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, file: str, content: bytes) -> None:
        super().__init__(name, file)
        self.content = content

    def get_code(self, name: str | None = None) -> CodeType:
        # Tracebacks, Triton and TorchScript read a function's source from linecache.
        lines = importlib.util.decode_source(self.content).splitlines(keepends=True)
        linecache.cache[self.path] = len(self.content), None, lines, self.path
        return compile(self.content, self.path, "exec", dont_inherit=True)


class KeptFinder:
    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder, self.files, self.modules = folder, record["files"], record["modules"]

    def is_unchanged(self, file: str) -> bool:
        digest = os.path.isfile(file) and hashlib.sha256(Path(file).read_bytes()).hexdigest()
        return bool(digest == self.files[file]["sha256"])

    def refuse_changed(self, file: str) -> None:
        if not self.is_unchanged(file):
            print(
                f"multinode: {file} has changed since this job started, and cannot be run from "
                f"{self.folder}. To go on with today's files, submit the job again.",
                file=sys.stderr,
            )
            sys.exit(2)

    def loader(self, name: str, file: str) -> importlib.machinery.SourceFileLoader:
        if not self.files[file]["copy"]:
            self.refuse_changed(file)
        if self.is_unchanged(file):
            return importlib.machinery.SourceFileLoader(name, file)
        return KeptLoader(name, file, (self.folder / self.files[file]["copy"]).read_bytes())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not (file := self.modules.get(name)):
            return None
        inside = [os.path.dirname(file)] if file.endswith("/__init__.py") else None
        return importlib.util.spec_from_file_location(
            name, file, loader=self.loader(name, file), submodule_search_locations=inside
        )


def main() -> None:
    folder = Path(__file__).absolute().parent
    record = json.loads((folder / "code.json").read_text())
    finder, script = KeptFinder(folder, record), record["script"]
    modules = set(record["modules"].values())  # a module is checked only when it is imported
    for file, about in record["files"].items():
        # A profiler, or another program that runs the script, reads the script's original file and not the
        # copy.
        if (not about["copy"] and file not in modules) or file == record["wrapped"]:
            finder.refuse_changed(file)

    os.environ["MULTINODE_CODE"] = str(folder)
    sys.meta_path.insert(0, finder)
    module = ModuleType("__main__")
    module.__file__ = script
    if sys.argv[1] == "-m":
        module.__package__ = (
            sys.argv[2] if script.endswith("/__main__.py") else sys.argv[2].rpartition(".")[0]
        )
        sys.path[0], sys.argv = os.getcwd(), [script, *sys.argv[3:]]
    else:
        sys.path[0], sys.argv = os.path.dirname(os.path.realpath(script)), sys.argv[1:]
    sys.modules["multinode_replay"], sys.modules["__main__"] = sys.modules["__main__"], module
    exec(finder.loader("__main__", script).get_code("__main__") or "", vars(module))


if __name__ == "__main__":
    main()
