"""Write the diffs in standalone/README.md from the scripts. `make docs` runs this."""

import difflib
import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "standalone"
README = FOLDER / "README.md"
BLOCK = re.compile(r"^```diff\n--- (\S+)\n\+\+\+ (\S+)\n.*?^```$", re.MULTILINE | re.DOTALL)


def below_the_imports(name):
    text = (FOLDER / name).read_text()
    return text[re.search(r"^(def |class |@)", text, re.MULTILINE).start() :].splitlines()


def diff(block):
    old, new = block.groups()
    lines = difflib.unified_diff(below_the_imports(old), below_the_imports(new), old, new, n=1, lineterm="")
    return "\n".join(
        ["```diff", *("@@" if line.startswith("@@") else line.rstrip() for line in lines), "```"]
    )


def current_readme():
    return BLOCK.sub(diff, README.read_text())


if __name__ == "__main__":
    README.write_text(current_readme())
