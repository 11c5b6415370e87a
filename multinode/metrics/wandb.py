"""Weights & Biases, from rank 0. It runs in a thread, so that nothing it does can hold up or end training."""

import contextlib
import netrc
import os
import queue
import shlex
import sys
import threading
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from multinode.console import say

PATIENCE = 30  # seconds, to connect and again to finish


class Wandb:
    """`names` goes to wandb.init(). `last_of_step(row)` is true for the last row of a step."""

    def __init__(
        self, mode: str, folder: Path, last_of_step: Callable[[Mapping[str, Any]], bool], **names: Any
    ) -> None:
        self.mode, self.folder, self.last_of_step, self.names = mode, folder, last_of_step, names
        self.rows: queue.SimpleQueue[tuple[dict[str, Any], bool] | None] = queue.SimpleQueue()
        self.imported, self.online = threading.Event(), False
        self.thread = threading.Thread(target=self.work, name="wandb", daemon=True)
        if mode == "disabled" or (mode == "auto" and os.environ.get("WANDB_MODE") == "disabled"):
            return
        self.thread.start()
        self.imported.wait(PATIENCE)  # a loader worker forked in the middle of an import can deadlock

    def write(self, row: Mapping[str, Any]) -> None:
        if self.thread.is_alive():
            self.rows.put((dict(row), self.last_of_step(row)))

    def close(self) -> None:
        self.rows.put(None)
        if self.thread.is_alive():
            self.thread.join(PATIENCE)
        if self.thread.is_alive():
            say(f"W&B has not finished after {PATIENCE} s. To send the rest: {self.sync_command()}")

    def work(self) -> None:
        try:
            hook = sys.excepthook
            run = self.start()
            sys.excepthook = hook  # the client's own prints a traceback for any error, on top of our message
            # After a crash, some steps are trained twice. W&B has them already.
            mark = self.folder / "wandb" / "last_step"
            sent = int(mark.read_text() or 0) if mark.exists() else -1
            while item := self.rows.get():
                row, complete = item
                if row["step"] > sent:
                    run.log(row, step=row["step"], commit=complete)
                    mark.write_text(str(row["step"] - (not complete)))
            run.finish()
        except Exception as error:
            say(f"Warning: W&B failed ({error!r}). Training goes on, and metrics.jsonl has everything.")
        finally:
            self.imported.set()

    def start(self) -> Any:
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        self.imported.set()

        def init(mode: Any) -> Any:
            # Left alone, the client would take over the output streams.
            settings = wandb.Settings(console="off", init_timeout=PATIENCE / 2, login_timeout=PATIENCE / 2)
            self.online = mode == "online"
            resume: Any = "allow" if self.online else None
            return wandb.init(**self.names, dir=self.folder, mode=mode, resume=resume, settings=settings)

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
        # Without that option, wandb skips a run that began online.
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
        pass  # any answer shows a network
    except OSError:
        return f"cannot reach {url}"
    return None
