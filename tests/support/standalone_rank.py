"""Run the script of standalone/ that $SCRIPT names in a forked rank, where multinode cannot be imported.

SIMULATE=1     puts it on the simulated GPU
SIGNAL=USR1:3  sends that signal to the last rank alone, in step 3
KILL=4         kills rank 0 while the checkpoint of step 4 is half written
DTYPES=1       prints the type of what each linear layer returns
"""

import contextlib
import os
import runpy
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER = Path(__file__).parents[2] / "standalone"


def before(owner, name, action):
    real = getattr(owner, name)

    def replacement(*args, **kwargs):
        action(*args)
        return real(*args, **kwargs)

    setattr(owner, name, replacement)


def simulate(model, run):
    import simulated_cuda
    from simulated import Rules, steps

    if "horovod" in os.environ["SCRIPT"]:
        import horovod.torch

        horovod.torch.nccl_built = lambda: True
    simulated_cuda.patch_libraries()
    simulated_cuda.patch_making()
    simulated_cuda.patch_tensors()
    simulated_cuda.patch_cuda()
    simulated_cuda.patch_groups()
    before(model, "learning_rate", lambda step, _: steps.begin(step))
    before(run.Log, "write", lambda *_: setattr(steps, "excused", True))
    return Rules()


def send_signal(step, _):
    name, _, when = os.environ["SIGNAL"].partition(":")
    if step == int(when) and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        os.kill(os.getpid(), signal.Signals[f"SIG{name}"])


def kill_in_save(run, step):
    if step == int(os.environ["KILL"]):
        for path in (run / f"checkpoints/partial_{step}").rglob("*"):
            if path.is_file():
                os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)  # the other ranks fail at their next exchange


def show_dtypes(module, inputs, output):
    if isinstance(module, torch.nn.Linear):
        print(f"A layer gave {output.dtype}.\n", end="", flush=True)


def main():
    sys.path.insert(0, str(FOLDER))
    sys.modules.update({name: None for name in ["multinode", *sys.modules] if name.startswith("multinode")})
    os.environ.setdefault("LOCAL_RANK", os.environ["RANK"])
    os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], GROUP_RANK="0")
    import model
    import run

    if "SIGNAL" in os.environ:
        before(model, "learning_rate", send_signal)
    if "KILL" in os.environ:
        before(run, "finish_checkpoint", kill_in_save)
    if "DTYPES" in os.environ:
        torch.nn.modules.module.register_module_forward_hook(show_dtypes)
    sys.argv[0] = str(FOLDER / f"{os.environ['SCRIPT']}.py")
    with simulate(model, run) if "SIMULATE" in os.environ else contextlib.nullcontext():
        runpy.run_path(sys.argv[0], run_name="__main__")
    assert not dist.is_initialized()


if __name__ == "__main__":
    main()
