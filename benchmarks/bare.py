"""The baselines: the least loop that trains our GPT in plain PyTorch, or with one library's own calls.

It has no metrics, watchdog, checkpoints or exact order of samples. timing.py starts it.
"""

import argparse
import contextlib
import json
import os
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.timing import LOG_EVERY, ROOT
from multinode.tasks.gpt.model import GPT, initialize


def main(args: argparse.Namespace) -> None:
    strategy, rank = args.strategy, int(os.environ.get("RANK", os.environ.get("HOROVOD_RANK", 0)))
    if args.device == "cuda":
        torch.cuda.set_device(rank)
    if strategy not in ("none", "horovod"):
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    torch.manual_seed(0)
    model: Any = GPT(args.vocab_size, args.seq_len, args.layers, args.heads, args.width, 0.0, False)
    for name, module in model.named_modules():
        initialize(name, module, args.layers)
    model, optimizer = wrap(model.to(args.device), args)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    forward = torch.compile(loss_of) if args.compile == "True" else loss_of
    tokens, generator = np.memmap(f"{args.data}/train.bin", np.uint16, "r"), np.random.default_rng(rank)
    for step in range(1, args.max_steps + 1):
        for _ in range(args.accumulation):
            starts = generator.integers(len(tokens) - args.seq_len, size=args.batch_size)
            batch = torch.from_numpy(tokens[starts[:, None] + np.arange(args.seq_len + 1)].astype(np.int64))
            batch = batch.pin_memory().cuda(non_blocking=True) if args.device == "cuda" else batch
            with torch.autocast(args.device, torch.bfloat16, enabled=args.device == "cuda"):
                loss = forward(batch) / args.accumulation
            model.backward(loss) if strategy.startswith("deepspeed") else loss.backward()
        update(model, optimizer, strategy)
        if step % LOG_EVERY == 0 and rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def wrap(model: Any, args: argparse.Namespace) -> tuple[Any, Any]:
    def groups() -> list[dict[str, Any]]:
        matrices, rest = ([w for w in model.parameters() if (w.dim() > 1) == big] for big in (True, False))
        return [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0.0}]

    def adamw() -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups(), 1e-3, fused=True)

    if args.strategy == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model), adamw()
    if args.strategy == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(args.device, (dist.get_world_size(),))
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
    if args.strategy.startswith("deepspeed"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would compile for minutes
        file = ROOT / f"configs/deepspeed/{args.strategy.removeprefix('deepspeed_')}.json"
        config = json.loads(file.read_text()) | {"gradient_clipping": 1.0}
        config["train_micro_batch_size_per_gpu"] = args.batch_size
        return deepspeed.initialize(model=model, optimizer=adamw(), config=config)[:2]
    if args.strategy == "fairscale":
        from fairscale.nn.data_parallel import ShardedDataParallel
        from fairscale.optim import OSS

        optimizer = OSS(groups(), optim=torch.optim.AdamW, lr=1e-3, fused=True)
        return ShardedDataParallel(model, optimizer, reduce_buffer_size=0), optimizer  # so that it shards
    if args.strategy == "horovod":
        import horovod.torch as hvd

        hvd.init()
        return model, hvd.DistributedOptimizer(adamw(), model.named_parameters())
    return model, adamw()


def update(model: Any, optimizer: Any, strategy: str) -> None:
    if strategy.startswith("deepspeed"):
        model.step()
        return
    if strategy == "horovod":
        optimizer.synchronize()
    if strategy == "fairscale":
        optimizer.clip_grad_norm(1.0)
    else:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with optimizer.skip_synchronize() if strategy == "horovod" else contextlib.nullcontext():
        optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in (
        "layers",
        "heads",
        "width",
        "seq_len",
        "vocab_size",
        "batch_size",
        "max_steps",
        "accumulation",
    ):
        parser.add_argument(f"--{flag}", type=int, required=True)
    for flag in ("data", "strategy", "device", "compile"):
        parser.add_argument(f"--{flag}", required=True)
    main(parser.parse_args())
