"""The probe: all that runs of ours inside an unchanged script. It tells the monitor where the script is.

Python imports this file as it starts, because the monitor has put this folder on PYTHONPATH. The script
itself is then run by Python as ever. Nothing here imports torch, nor multinode, which may be the script's
own name.
"""

import _thread
import atexit
import faulthandler
import importlib.util
import json
import mmap
import os
import runpy
import signal
import sys
import time
import traceback
from types import TracebackType
from typing import Any

HERE = os.path.dirname(__file__)
LISTING_BEATS = 10  # listing the collectives takes 0.15 s, so it is done only after so many idle beats


class Probe:
    def __init__(self, pipe: int, counter: int) -> None:
        os.set_inheritable(pipe, False)
        self.pipe, self.pid = pipe, os.getpid()
        self.sending, self.looking = _thread.allocate_lock(), _thread.allocate_lock()
        self.stacks = runpy.run_path(os.path.join(HERE, "../../watch/stacks.py"))
        # The monitor shares this memory, so it knows the step also of a script that is killed or frozen.
        self.steps = memoryview(mmap.mmap(counter, 8)).cast("q")
        os.close(counter)

    def is_wanted(self) -> bool:
        """Not in a forked child, nor once multinode.join() has taken over."""
        return os.getpid() == self.pid and "MULTINODE_MONITOR" in os.environ

    def send(self, **message: Any) -> None:
        with self.sending, open(self.pipe, "w", closefd=False) as pipe:
            print(json.dumps(message), file=pipe)

    def beat(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the script's threads
        counts, stack, still, listed = None, "", 0, {}
        while self.is_wanted():
            before = counts, stack
            with self.looking:
                counts = [record["pg_status"] for record in flight_records(with_entries=False)]
                status = self.stacks["observe"](self.stacks["Status"](), with_stack=counts == before[0])
                stack = status.stack
                still = still + 1 if (counts, stack) == before else 0
                if still % LISTING_BEATS == 0:
                    listed = collectives() if still else {}
            news = {"stack": stack, "debugging": status.debugging, "still": still}
            self.send(state=news | listed | {"handles_usr1": callable(signal.getsignal(signal.SIGUSR1))})
            time.sleep(1)

    def stop(self) -> None:
        """A thread that is inside torch while Python shuts down would abort the process."""
        if os.getpid() == self.pid:
            self.looking.acquire(timeout=5)

    def report_exception(self, kind: type, error: BaseException, trace: TracebackType | None) -> None:
        """The monitors print the first rank's exception, and leave those that follow from it in the logs."""
        caught = trace and trace.tb_frame.f_back  # an interactive console also calls this hook
        if caught or not self.is_wanted() or kind is KeyboardInterrupt:
            sys.__excepthook__(kind, error, trace)
            return
        text = "".join(traceback.format_exception_only(error))
        self.send(raised=["".join(traceback.format_exception(error)), text])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Python asks this before each import. It finds nothing, and leaves once torch's optimizers exist."""
        optimizers = sys.modules.get("torch.optim.optimizer")
        # The hook comes after the step, since Lightning runs its forward and backward passes inside step().
        if register := getattr(optimizers, "register_optimizer_step_post_hook", None):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            register(self.count_step)

    def count_step(self, *_: object) -> None:
        if sys.modules["torch"].compiler.is_compiling():
            return
        if self.steps[0] == 0 and self.is_wanted() and trains_alone():
            self.send(alone="accelerate" in sys.modules)
            time.sleep(60)  # the monitor ends the script, before it can save over another rank's files
        self.steps[0] += 1


def trains_alone() -> bool:
    if os.environ.get("MULTINODE_INDEPENDENT_RANKS") == "1" or "horovod.torch" in sys.modules:
        return False
    dist = sys.modules["torch.distributed"]
    return WORLD_SIZE > 1 and not (dist.is_initialized() and dist.get_world_size() > 1)


# No public call tells which collective a rank is in, so these two functions use torch's private names.
# The tests of mismatched collectives fail if those change.


def flight_records(with_entries: bool) -> list[dict[str, Any]]:
    """What torch has recorded of this rank's collectives, for gloo and for NCCL."""
    # Not before the group exists: the first call reads settings that the script may have yet to make.
    if not getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)():
        return []
    module = sys.modules["torch._C._distributed_c10d"]
    dumps = [getattr(module, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")]
    return [json.loads(dump(with_entries, False)) for dump in dumps if dump]


def collectives() -> dict[str, Any]:
    """The number of the last collective that this rank has entered in each group, and the unfinished ones."""
    entries = [entry for record in flight_records(with_entries=True) for entry in record.get("entries", [])]
    entered, pending = {}, []
    for entry in entries:
        backend, _, name = entry["profiling_name"].partition(":")
        group_name, number = entry["process_group"][0], entry["collective_seq_id"]
        group = f"{backend} {group_name}"
        entered[group] = number
        if not entry["retired"] and not entry["is_p2p"]:
            world = sys.modules["torch.distributed.distributed_c10d"]._world
            found = [key for key, known in list(world.pg_names.items()) if known == group_name]
            members = list(world.pg_group_ranks.get(found[0], [])) if found else []
            pending.append([group, number, name, entry["input_sizes"], members])
    return {"entered": entered, "pending": pending}


def hide() -> None:
    """Leave the paths as they would be without us, and run any sitecustomize that this one has hidden."""
    sys.path.remove(HERE)
    if others := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
        os.environ["PYTHONPATH"] = others
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    else:
        sys.modules["sitecustomize"] = ours


WORLD_SIZE = int(os.environ["WORLD_SIZE"])  # a script may change the variable
probe = Probe(*map(int, os.environ.pop("MULTINODE_PROBE").split()))
faulthandler.enable(all_threads=False)  # without this, a crash in C code leaves no stack
sys.excepthook = probe.report_exception
sys.meta_path.insert(0, probe)
atexit.register(probe.stop)
_thread.start_new_thread(probe.beat, ())  # unlike a Thread, the script's own list of threads does not show it
hide()
