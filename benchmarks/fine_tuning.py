"""One epoch of chats of mixed length, by the hf task and by two peers: python -m benchmarks.fine_tuning

All three train on the answers of the same rows, in fp32, so their real tokens are the same. `pip install trl`
first. TRL's bf16 and recomputation are turned off, since they would slow it down on a CPU.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.timing import ROOT, words
from multinode.formats import listing
from multinode.metrics.history import History

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 512


def write_chats(path: Path, count: int) -> None:
    """Lengths are log-normal, as those of real chats roughly are."""
    generator, text = random.Random(0), listing.find_text(None)[0].read_text().split() * 50

    def message(role: str, median: float) -> list[dict[str, str]]:
        start = generator.randrange(1000)
        length = min(110, round(median * generator.lognormvariate(0, 0.8)) + 1)
        return [{"role": role, "content": " ".join(text[start : start + length])}]

    rows = [{"prompt": message("user", 15), "completion": message("assistant", 35)} for _ in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def ours(data: Path, name: str) -> float:
    flags = words(
        task="hf",
        model=MODEL,
        data=data,
        val_data=data,
        seq_len=LENGTH,
        batch_size=2,
        epochs=1,
        accelerator="cpu",
    )
    flags += words(log_every=1, eval_samples=1, out_dir=data.parent, run_name=name, wandb="disabled")
    subprocess.run([sys.executable, ROOT / "vanilla.py", *flags], check=True, capture_output=True)
    return sum(row.get("step_ms", 0) for row in History(data.parent / name).rows()) / 1000


def peer(name: str, data: Path) -> float:
    import datasets
    import torch
    import transformers

    rows = datasets.Dataset.from_list([json.loads(line) for line in data.read_text().splitlines()])
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    options: dict[str, Any] = {
        "output_dir": str(data.parent / name),
        "num_train_epochs": 1,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
    }

    def encode(row: dict[str, Any]) -> dict[str, list[int]]:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"][:LENGTH]
        return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}

    if name == "trl":
        import trl

        config = trl.SFTConfig(
            **options,
            packing=True,
            max_length=LENGTH,
            per_device_train_batch_size=2,
            bf16=False,
            gradient_checkpointing=False,
        )
        trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    else:
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(**options),
            collate,
            rows.map(encode, remove_columns=rows.column_names),
        )
    return trainer.train().metrics["train_runtime"]


def main(rows: int, rounds: int, folder: Path) -> None:
    write_chats(data := folder / "chats.jsonl", rows)
    ratios: dict[str, list[float]] = {"trainer": [], "trl": []}
    for turn in range(rounds):
        seconds = ours(data, f"ours_{turn}")
        for name in ratios:
            command = [sys.executable, "-m", "benchmarks.fine_tuning", f"--peer={name}", f"--data={data}"]
            theirs = float(subprocess.check_output(command, text=True).split()[-1])
            ratios[name].append(theirs / seconds)
            print(f"Round {turn + 1}: {seconds:.1f} s against {name}'s {theirs:.1f} s", flush=True)
    for name, values in ratios.items():
        print(f"{statistics.median(values):.2f} times the real tokens per second of {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        print(peer(args.peer, args.data))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(args.rows, args.rounds, Path(scratch))
