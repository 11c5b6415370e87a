"""W&B through its real client, offline or against a stand-in, and the progress bar."""

import http.server
import json
import os
import pty
import subprocess
import sys
import threading

import bare
import pytest
from harness import SCRIPTS, rows, words
from wandb.proto import wandb_internal_pb2

from multinode.metrics.wandb import Wandb


def records(file):
    """W&B's log is LevelDB's: blocks of 32 kB, in which each piece of a record has a 7-byte header."""
    data, position, record = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record += data[position + 7 : position + 7 + size]
        position += 7 + size
        position += -position % 2**15 if -position % 2**15 < 7 else 0
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(record)
            record = b""


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.fixture(autouse=True)
def auto(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")


def test_offline_a_resumed_run_is_the_same_run(train, tiny, run):
    first = train("vanilla", 2, tiny, stop_after=7, project_name="mine").ok()
    assert "W&B is offline (no API key" in first.log and "wandb sync runs/run/wandb/" in first.log
    train("lightning", 2, tiny, resume=True).ok()
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    everything = [record for file in files for record in records(file)]
    runs = [record.run for record in everything if record.HasField("run")]
    assert len(files) == 2 and len({(r.run_id, r.project, r.display_name) for r in runs}) == 1
    assert (runs[0].project, runs[0].display_name, values(runs[0].config.update)["lr"]) == (
        "mine",
        "run",
        3e-3,
    )
    history = [values(record.history.item) for record in everything if record.HasField("history")]
    assert [row["_step"] for row in history] == list(range(1, 21))
    assert [row["loss"] for row in history] == [row["loss"] for row in rows(run) if "loss" in row]
    assert history[-1]["val_loss"] == rows(run)[-1]["val_loss"]


def test_with_a_key_but_no_network_it_goes_offline(train, tiny):
    log = train("vanilla", 1, tiny, stop_after=1, env={"WANDB_API_KEY": "0" * 40}).ok().log
    assert "W&B is offline (cannot reach http://127.0.0.1:9)" in log


def test_a_server_that_refuses_does_not_end_training(train, tiny, run):
    asked = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.send_error(401)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        log = train("vanilla", 1, tiny, wandb="online", env=env).ok().log
        server.shutdown()
    assert "/graphql" in asked and "W&B is offline" in log
    bare.follows(run, tiny)


def test_a_client_that_fails_does_not_end_training(train, tiny, run):
    assert "W&B failed" in train("vanilla", 1, tiny, env={"WANDB_MODE": "x"}).ok().log
    bare.follows(run, tiny)


def test_the_printed_command_takes_in_a_run_that_began_online(shell, tmp_path):
    tracker = Wandb("disabled", tmp_path, bool)
    tracker.online = True
    *command, runs = tracker.sync_command().split()
    assert "--include-online" in command and runs.endswith("/wandb/run-*")
    assert "--include-online" in shell(*command, "--help").wait().ok().log


def test_a_terminal_gets_a_bar(tiny, tmp_path):
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "40"], stdin=theirs, check=True)
    flags = words(tiny | {"batch_size": 24, "wandb": "disabled", "max_steps": 6})
    subprocess.run([sys.executable, SCRIPTS["vanilla"], *flags], cwd=tmp_path, stdout=theirs, check=True)
    shown = os.read(ours, 2**16).decode()
    assert "100%|" in shown and "6/6" in shown and "ms/step" not in shown
