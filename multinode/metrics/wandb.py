"""Weights & Biases, from rank 0. It runs in a thread, so that nothing it does can hold up or end training."""

import contextlib
import itertools
import netrc
import os
import queue
import shlex
import sys
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from multinode import packages
from multinode.console import say
from multinode.metrics.history import History

PATIENCE = 30  # seconds that W&B gets to connect, and again to finish
RESTARTS = 2  # how often the client is restarted; at the time limit, Slurm may send TERM twice


class Wandb:
    """`names` goes to wandb.init(). `last_of_step(row)` is true for the last row of a step."""

    def __init__(
        self, mode: str, folder: Path, last_of_step: Callable[[Mapping[str, Any]], bool], **names: Any
    ) -> None:
        self.mode, self.folder, self.last_of_step, self.names = mode, folder, last_of_step, names
        self.rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self.imported, self.online = threading.Event(), False
        self.thread = threading.Thread(target=self.work, name="wandb", daemon=True)
        if mode == "disabled" or (mode == "auto" and os.environ.get("WANDB_MODE") == "disabled"):
            return
        if problem := packages.problem("wandb"):
            say(f"This run is not logged to W&B, which {problem}")
            return
        self.thread.start()
        self.imported.wait(PATIENCE)  # a loader worker forked in the middle of an import can deadlock

    def write(self, row: Mapping[str, Any]) -> None:
        if self.thread.is_alive():
            self.rows.put(dict(row))

    def close(self) -> None:
        self.rows.put(None)
        if self.thread.is_alive():
            self.thread.join(PATIENCE)
        if self.thread.is_alive():
            say(f"W&B has not finished after {PATIENCE} s. To send the rest: {self.sync_command()}")

    def work(self) -> None:
        try:
            for _ in range(RESTARTS):
                try:
                    return self.send()
                except Exception:
                    # The client writes through a process of its own, which dies of the TERM that Slurm sends
                    # to every process. We are still training or saving then, so we start another.
                    self.end_client()
            self.send()
        except Exception as error:
            say(f"Warning: W&B failed ({error!r}). Training goes on, and metrics.jsonl has everything.")
            self.end_client()
        finally:
            self.imported.set()

    def send(self) -> None:
        """Log what W&B lacks of metrics.jsonl, and then each new row, until close() is called."""
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        from multinode.metrics import wandb_parts

        self.imported.set()
        sent, hook = wandb_parts.repair(self.folder), sys.excepthook
        run = self.start(wandb)
        sys.excepthook = hook  # the client's hook would print a traceback on top of our error message
        if self.online:
            sent = run.step - 1  # the service knows best what it has
            wandb_parts.mark_synced(self.folder)  # the offline steps are about to be sent from metrics.jsonl

        # W&B takes each step once, and renumbers one that comes again, as steps do after a crash. So a step
        # that still awaits its validation is held back, if need be until the run is resumed.
        held: dict[str, Any] = {}
        for row in itertools.chain(History(self.folder).rows(), self.new_rows()):
            if held and row["step"] > held["step"]:
                run.log(held, step=held["step"], commit=True)
                sent, held = held["step"], {}
            if row["step"] > sent and row["step"] >= held.get("step", 0):
                held |= row
                if self.last_of_step(row):
                    run.log(held, step=held["step"], commit=True)
                    sent, held = held["step"], {}
        run.finish()

    def new_rows(self) -> Iterator[dict[str, Any]]:
        yield from iter(self.rows.get, None)
        self.rows.put(None)  # if the client dies now, its replacement must see the end of the rows too

    def end_client(self) -> None:
        """Shut the client down now. If its process has died, its exit handler would print a traceback."""
        with contextlib.suppress(Exception, SystemExit):
            sys.modules["wandb"].teardown()
        with contextlib.suppress(psutil.Error):  # the process may still be writing its file
            cores = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
            psutil.wait_procs(cores, PATIENCE / 6)

    def start(self, wandb: Any) -> Any:
        def init(mode: Any) -> Any:
            # Left alone, the client would take over the output streams.
            settings = wandb.Settings(console="off", init_timeout=PATIENCE / 2, login_timeout=PATIENCE / 2)
            self.online = mode == "online"
            # Offline, "allow" is stored for `wandb sync`. Without it, each job's part would replace the last.
            return wandb.init(**self.names, dir=self.folder, mode=mode, resume="allow", settings=settings)

        reason = why_offline(self.mode)
        if not reason:
            try:
                run = init("online")
                say(f"W&B: {run.url}")
                return run
            except wandb.Error as error:
                reason = str(error).partition("\n")[0]
                wandb.teardown()
        run = init("offline")
        say(f"W&B is offline ({reason}). To upload later: {self.sync_command()}")
        return run

    def sync_command(self) -> str:
        folder = shlex.quote(str(self.folder / "wandb"))
        # Without --include-online, `wandb sync` skips a run that began online.
        return (
            f"wandb sync --include-online {folder}/run-*"
            if self.online
            else f"wandb sync {folder}/offline-run-*"
        )


def why_offline(mode: str) -> str | None:
    if mode == "offline" or (mode == "auto" and os.environ.get("WANDB_MODE") in ("offline", "dryrun")):
        return "as asked"
    url = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    key = os.environ.get("WANDB_API_KEY")
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        key = key or str(
            netrc.netrc(os.environ.get("NETRC")).hosts.get(urllib.parse.urlsplit(url).netloc, "")
        )
    if not key:  # the client would prompt for one
        return "no API key; see `wandb login`"
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except urllib.error.HTTPError:
        pass  # even an error from the server shows that it can be reached
    except OSError:
        return f"cannot reach {url}"
    return None
