"""multinode tokenize against the bare batched tokenizer, and its memory: python -m benchmarks.tokenizing"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from multinode.formats import listing

# The texts are in memory before its clock starts, and it writes nothing.
BARE = """
import json, sys, time, transformers
texts = [json.loads(line)["text"] for line in open(sys.argv[1])]
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2]).backend_tokenizer
started = time.perf_counter()
for start in range(0, len(texts), 1000):
    [one.ids for one in tokenizer.encode_batch(texts[start : start + 1000])]
print(time.perf_counter() - started)
"""


def write_corpus(path: Path, megabytes: int) -> None:
    text = "".join(file.read_text() for file in listing.find_text(None))
    rows = [json.dumps({"text": text[start : start + 3000]}) + "\n" for start in range(0, len(text), 3000)]
    with path.open("w") as file:  # JSON is ASCII, so a character is a byte
        file.writelines(
            itertools.islice(itertools.cycle(rows), megabytes * 10**6 * len(rows) // sum(map(len, rows)))
        )


def main(sizes: list[int], tokenizer: str, folder: Path) -> None:
    for size in sizes:
        write_corpus(text := folder / "text.jsonl", size)
        command = [
            sys.executable,
            "-m",
            "multinode",
            "tokenize",
            text,
            folder / str(size),
            "--tokenizer",
            tokenizer,
        ]
        started = time.perf_counter()
        _, status, usage = os.wait4(
            subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL).pid, 0
        )
        seconds = time.perf_counter() - started
        if status:
            sys.exit("multinode tokenize failed")
        print(
            f"{size} MB: {seconds:.1f} s with its start-up, and a peak of {usage.ru_maxrss / 1024:.0f} MB",
            flush=True,
        )
        if size == sizes[0]:
            bare = float(subprocess.check_output([sys.executable, "-c", BARE, text, tokenizer]))
            print(f"The bare tokenizer takes {bare:.1f} s, so ours has {bare / seconds:.2f} times its speed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[100, 1000], help="in MB")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    with tempfile.TemporaryDirectory() as scratch:
        main(**vars(parser.parse_args()), folder=Path(scratch))
