"""The gpt task, with a fault on one rank. FAULT=kind:rank:pass strikes once, and leaves the file `struck`."""

import ctypes
import errno
import os
import signal
import time
from pathlib import Path

import torch

from multinode.cluster import signals
from multinode.tasks.gpt import GPTTask

KIND, RANK, PASS = os.environ.get("FAULT", "none:0:0").split(":")
STRUCK = Path("struck")
ARMED = not STRUCK.exists()


def ours(kind):
    return (
        (ARMED or kind.startswith("always_"))
        and kind == KIND
        and RANK in ("all", str(torch.distributed.get_rank()))
    )


def read_from_a_dead_disk():
    time.sleep(1000)


class Faulty(GPTTask):
    passes = 0

    def prepare(self):
        if ours("slow_preparation"):
            time.sleep(int(PASS))
        super().prepare()

    def datasets(self):
        if ours("fork"):  # each child then stops inside fork(), before it runs any Python
            STRUCK.touch()
            libc = ctypes.CDLL(None)
            libc["__register_atfork"](None, None, libc.pause, None)
        if ours("stale"):
            STRUCK.touch()
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return super().datasets()

    def collate(self, samples):
        if self.passes >= int(PASS) and ours("stuck"):
            STRUCK.touch()
            read_from_a_dead_disk()
        if len(samples) > 1 and not STRUCK.exists() and ours("slow_first_batch"):
            time.sleep(int(PASS))
            STRUCK.touch()
        if len(samples) > 1 and torch.utils.data.get_worker_info() and ours("worker_exception"):
            raise KeyError("no such sample")
        return super().collate(samples)

    def strike_validation(self):
        with STRUCK.open("a") as batches:
            batches.write("x")
        if KIND == "validation_exception":
            raise ValueError("a validation sample is wrong")
        while KIND == "validation_stuck" or not signals.received:
            time.sleep(0.05)

    def loss(self, model, batch):
        if self.passes >= int(PASS) and ours("other_branch"):
            return model.head(model.tokens(batch)).mean()
        loss = super().loss(model, batch)
        if not model.training:
            time.sleep(0.4 * ours("slow_validation"))
            if self.passes >= int(PASS) and KIND.startswith("validation_") and ours(KIND):
                self.strike_validation()
            return loss
        self.passes += 1
        if self.passes >= int(PASS) and ours("no_gradient"):
            return loss * 0
        time.sleep(0.1 * ours("slow_steps"))
        if self.passes >= int(PASS) and ours("always_nan"):
            return loss * torch.nan
        if self.passes != int(PASS) or not ours(KIND) or KIND.startswith("validation_"):
            return loss
        STRUCK.touch()
        while KIND == "hold" and not signals.received:
            time.sleep(0.05)
        time.sleep(2 * (KIND == "hold"))  # a real step and save take time, in which nothing may kill them
        if KIND in ("STOP", "KILL"):
            os.kill(os.getpid(), signal.Signals[f"SIG{KIND}"])
        if KIND == "locked":
            ctypes.PyDLL(None).sleep(14)  # PyDLL keeps the interpreter's lock during a call
        if KIND == "segfault":
            ctypes.string_at(0)
        time.sleep(2 * (KIND == "pause"))
        if KIND == "device":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        if KIND in ("exception", "always_exception"):
            raise ValueError("a sample is wrong")
        if KIND == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if KIND == "breakpoint":
            breakpoint()
        if KIND == "nan_gradient":
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss * torch.nan if KIND == "nan" else loss
