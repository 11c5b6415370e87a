"""The gpt task, whose first rank on the node BAD_NODE dies after a few steps."""

import os
import signal
import socket

from multinode.tasks.gpt import GPTTask


class BadNode(GPTTask):
    batches = 0

    def collate(self, samples):
        self.batches += 1
        if self.batches > 14 and (socket.gethostname(), os.environ.get("LOCAL_RANK")) == (
            os.environ.get("BAD_NODE"),
            "0",
        ):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().collate(samples)
