"""The images task beside timm's own train.py, and at ImageNet's number of files.

python -m benchmarks.images loader PHOTOS          images a second on one core
python -m benchmarks.images speed PHOTOS --timm=CHECKOUT
python -m benchmarks.images files PHOTOS           the start and the memory with 1.3 million files
python -m benchmarks.images accuracy DATA --timm=CHECKOUT   on two test nodes, which needs root

PHOTOS is any folder of JPEG files. DATA has train/ and test/, with class folders in them.
For `accuracy` on CPUs, timm's train.py must be edited to give DDP device_ids=None.
"""

import argparse
import csv
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks import cluster, timing
from benchmarks.timing import LOG_EVERY, ROOT, words

A100 = 2470  # images a second through ResNet-50, by NVIDIA's figure
RANDAUGMENT = "rand-m9-mstd0.5-inc1"


def link_classes(photos: Path, folder: Path, classes: int, each: int) -> Path:
    """Class folders of hard links, which take no space. Each class has copies of its own."""
    files = sorted(file for file in photos.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    sources, copies = itertools.cycle(files), max(1, min(each, len(files) // classes))
    for label in range(classes):
        (place := folder / f"n{label:08d}").mkdir(parents=True)
        names = [place / f"n{label:08d}_{number}.JPEG" for number in range(each)]
        for number, name in enumerate(names):
            if number < copies:
                shutil.copy(next(sources), name)
            else:
                os.link(names[number % copies], name)
    return folder


def loader(options: argparse.Namespace, scratch: Path) -> None:
    """The work of a loader worker, by this process's CPU time. The contenders take turns, a batch each."""
    import timm
    import torch

    from multinode.data import seed_everything
    from multinode.tasks.images import ImagesTask
    from multinode.tools import pack

    torch.set_num_threads(1)
    folder = link_classes(options.data, scratch / "folder", 10, 100)
    pack.main(folder, scratch / "packed", None, None, 2048)

    def ours(data: Path, **flags: Any) -> Any:
        task = ImagesTask(data=data, val_data=data, model="resnet50", **flags)
        dataset = task.datasets()[0]

        def sample(index: int) -> Any:
            seed_everything(index)
            return dataset[index]

        return lambda indices: task.collate(list(map(sample, indices)))

    def theirs(augment: str | None) -> Any:
        dataset = timm.data.create_dataset("", str(folder))
        dataset.transform = timm.data.create_transform(
            224, True, color_jitter=None, auto_augment=augment, interpolation="bicubic", use_prefetcher=True
        )

        def sample(index: int) -> Any:
            seed_everything(index)  # for the same crops and operations as ours
            return dataset[index]

        return lambda indices: timm.data.loader.fast_collate(list(map(sample, indices)))

    contenders = {
        "crop": ours(folder),
        "crop, packed": ours(scratch / "packed"),
        "crop, timm's": theirs(None),
        "RandAugment": ours(folder, augment="randaugment"),
        "RandAugment, timm's": theirs(RANDAUGMENT),
        "RandAugment, Mixup and CutMix": ours(folder, augment="randaugment", mixup=0.2, cutmix=1.0),
    }
    seconds = dict.fromkeys(contenders, 0.0)
    for first in range(0, 1000, 50):
        for name, make_batch in contenders.items():
            started = time.process_time()
            make_batch(range(first, first + 50))
            seconds[name] += time.process_time() - started
    for name, total in seconds.items():
        print(f"{name}: {1000 / total:.0f} images a second, so {A100 * total / 1000:.1f} cores for an A100")


def ours_and_timms(options: argparse.Namespace, data: Path, out: Path, **same: Any) -> list[timing.Command]:
    """The flags that give both the same model, transforms, optimizer and workers."""
    same |= {"model": options.model, "workers": options.workers, "lr": 1e-3}
    ours = words(task="images", data=data, out_dir=out, accelerator=options.device, wandb="disabled", **same)
    ours += words(image_size=options.size, batch_size=options.batch_size, label_smoothing=0.1, eval_every=0)
    ours += words(weight_decay=0.05, beta2=0.999, warmup_steps=0, min_lr_ratio=0, log_every=LOG_EVERY)
    theirs = [f"--data-dir={data}", "--val-split=test", *words(output=out, device=options.device, **same)]
    theirs += [f"--img-size={options.size}", f"--batch-size={options.batch_size}", "--smoothing=0.1"]
    theirs += ["--opt=adamw", "--weight-decay=0.05", "--clip-grad=1", "--warmup-epochs=0"]
    theirs += ["--color-jitter=0", "--train-interpolation=bicubic", "--channels-last", "--sched-on-updates"]
    theirs += [f"--log-interval={LOG_EVERY}", f"--num-classes={len(list((data / 'train').iterdir()))}"]
    if options.device == "cuda":
        theirs += ["--amp", "--amp-dtype=bfloat16", "--pin-mem"]
    return [[str(ROOT / "vanilla.py"), *ours], [str(options.timm.resolve() / "train.py"), *theirs]]


def speed(options: argparse.Namespace, scratch: Path) -> None:
    link_classes(options.data, scratch / "data/train", 10, options.batch_size * (options.steps + 1) // 10 + 1)
    link_classes(options.data, scratch / "data/test", 10, 1)
    # We leave the workers their cores by default, and timm does not. This gives both the same threads.
    os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) - options.workers))
    ours, theirs = ours_and_timms(options, scratch / "data", scratch / "runs", epochs=1)
    commands = {"ours": [sys.executable, *ours], "timm": [sys.executable, *theirs]}
    timing.report(timing.race(commands), "ours", "timm")


def files(options: argparse.Namespace, scratch: Path) -> None:
    """The memory is the proportional set size of the rank and its workers, in which a page counts once."""
    small, large = (link_classes(options.data, scratch / str(each), 1000, each) for each in (1, 1300))
    flags = words(task="images", width=4, batch_size=8, max_steps=100, eval_samples=8, log_every=1)
    flags += words(accelerator="cpu", out_dir=scratch / "runs")
    for data, workers in [(small, 1), (large, 1), (large, 1), (small, 4), (large, 4)]:
        command = [sys.executable, "vanilla.py", *flags, *words(data=data, workers=workers)]
        started, first, memory = time.perf_counter(), 0.0, 0
        for step, pid in timing.progress(command):
            first = first or time.perf_counter() - started
            if step == 70:
                family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
                memory = sum(process.memory_full_info().pss for process in family)
        count = 1000 * int(data.name)
        print(f"{count:,} files, {workers} workers: {first:.1f} s to the first step, {memory / 1e6:.0f} MB")


def accuracy(options: argparse.Namespace, scratch: Path) -> None:
    data = options.data.resolve()
    ours, theirs = ours_and_timms(options, data, scratch, epochs=options.epochs, seed=options.seed)
    ours += words(weights="pretrained", min_crop=0.5, eval_samples=0, run_name="ours")
    theirs += ["--pretrained", "--scale", "0.5", "1", "--experiment=timm", f"--val-interval={options.epochs}"]
    srun = ["srun", "--nodes=2", "--ntasks-per-node=1", "--export=ALL"]
    place = ["env", "MASTER_ADDR=gcn1", "MASTER_PORT=29517", "GLOO_SOCKET_IFNAME=eno1np0", "HF_HUB_OFFLINE=1"]
    list(timing.progress([sys.executable, *ours, "--dry_run"]))  # downloads the weights, as the nodes cannot
    with cluster.two_nodes():
        cluster.on("login", *place, *srun, sys.executable, *ours)
        last = json.loads((scratch / "ours/metrics.jsonl").read_text().splitlines()[-1])
        print(f"Ours: top-1 {last['val_accuracy']:.1%}, top-5 {last['val_top5_accuracy']:.1%}", flush=True)
        cluster.on("login", *place, *srun, sys.executable, *theirs)
    *_, timms = csv.DictReader((scratch / "timm/summary.csv").read_text().splitlines())
    print(f"timm: top-1 {float(timms['eval_top1']):.1f}%, top-5 {float(timms['eval_top5']):.1f}%")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (loader, speed, files, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("--timm", type=Path, help="a clone of huggingface/pytorch-image-models")
    defaults = {"model": "resnet18.a1_in1k", "device": "cpu", "size": 64, "batch_size": 32, "workers": 1}
    for name, default in (defaults | {"steps": 120, "epochs": 2, "seed": 42}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    arguments = parser.parse_args()
    if arguments.part in ("speed", "accuracy") and not arguments.timm:
        parser.error(f"{arguments.part} needs --timm")
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["MULTINODE_CACHE"] = f"{temporary}/cache"
        parts[arguments.part](arguments, Path(temporary))
