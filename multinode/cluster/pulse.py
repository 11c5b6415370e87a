"""A small process beside each rank, which sends a byte a second on the rank's links unless that is frozen.

The watchdog's heartbeat comes from a Python thread, which stands still during any call that holds the
interpreter's lock. The pulse goes on meanwhile. So if it stops, the rank is frozen or cut off for certain,
and the others need not wait for the whole timeout. This file is also that process's script.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

BYTE = b"\0"  # no JSON has it, so it may arrive in the middle of a message


class Pulse:
    def __init__(self, descriptors: list[int]) -> None:
        command = [sys.executable, "-I", "-S", __file__, *map(str, descriptors)]
        # Without the rank's variables, no tool takes it for a rank. A Python from a module needs this one.
        env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        # Slurm signals every process of a job. The child inherits this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        reader, writer = os.pipe()
        self.process = subprocess.Popen(command, stdin=reader, pass_fds=descriptors, env=env)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(reader)
        # It must end with the rank, since its copies of the links would hide the rank's death.
        self.pipe = os.fdopen(writer, "wb", buffering=0)
        os.register_at_fork(after_in_child=self.pipe.close)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def is_frozen(pid: int) -> bool:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] == b"T"  # a debugger's stop is a small t


def main(descriptors: list[int]) -> None:
    while not select.select([sys.stdin], [], [], 1)[0]:  # until the rank has closed the pipe
        if not is_frozen(os.getppid()):
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    os.write(descriptor, BYTE)
    os._exit(0)  # at once, so that the others learn of a death before they blame a broken collective


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]])
