"""W&B through its real client, offline or against a stand-in, and the progress bar."""

import contextlib
import gzip
import http.server
import json
import os
import pty
import subprocess
import sys
import threading

import bare
import psutil
import pytest
from harness import SCRIPTS, TASKS, beyond, column, rows, wait_for, words

from multinode.metrics import wandb_parts
from multinode.metrics.history import History
from multinode.metrics.wandb import Wandb


def records(file):
    return [record for record, _ in wandb_parts.records(file)]


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.fixture(autouse=True)
def auto(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")


class Service(http.server.BaseHTTPRequestHandler):
    """Stands in for W&B's service, with one run. As there, a line replaces the one at its offset."""

    def do_POST(self):
        body, lines = self.rfile.read(int(self.headers["Content-Length"])), self.server.lines
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if history := request.get("files", {}).get("wandb-history.jsonl"):
            lines.update(enumerate(history["content"], history["offset"]))
        run = {"id": "1", "name": "run", "project": {"name": "project", "entity": {"name": "entity"}}}
        stored = {"historyLineCount": len(lines), "historyTail": json.dumps([lines.get(len(lines) - 1)])}
        stored |= {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]", "wandbConfig": '{"t": 1}'}
        stored |= {"summaryMetrics": "{}", "config": "{}"}
        answers = {
            "RunResumeStatus": {"model": {"bucket": run | stored if lines else None}},
            "UpsertBucket": {"upsertBucket": {"bucket": run}},
            "CreateRunFiles": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}},
            "Viewer": {"viewer": {"id": "1", "entity": "entity"}},
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": answers.get(request.get("operationName"), {})}).encode())


@pytest.fixture
def service():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.lines = {}
        server.env = {"WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def uploaded(service):
    lines = [json.loads(line) for _, line in sorted(service.lines.items())]
    return [(line["_step"], line["loss"]) for line in lines]


@pytest.fixture
def synced(shell, service, run):
    """The steps and losses that the service has after the command that we print."""

    def synced():
        shell("wandb", "sync", *run.glob("wandb/offline-run-*"), env=service.env).wait().ok()
        return uploaded(service)

    return synced


def clients(process):
    return [child for child in process.children(recursive=True) if child.name() == "wandb-core"]


def test_offline_a_resumed_run_is_the_same_run(train, tiny, run, synced):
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
    assert synced() == list(enumerate(column(run, "loss"), 1))


@pytest.mark.parametrize("mode", ["offline", beyond("online")])
def test_term_to_every_process_loses_no_step(python, tiny, run, held, service, synced, mode):
    flags = tiny | {"task": TASKS / "faulty.py", "batch_size": 24, "eval_every": 0, "wandb": mode}
    job = python("vanilla", flags, env=service.env | {"FAULT": "hold:0:4"})
    held()
    wait_for(lambda: "W&B" in job.log)
    for process in job.processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # W&B's helpers end as soon as their parent does
            process.terminate()
    log = job.wait().ok().log
    assert "Traceback" not in log and "W&B failed" not in log, log
    steps = synced() if mode == "offline" else uploaded(service)
    assert steps == list(enumerate(column(run, "loss"), 1)) and len(steps) >= 4


def log_steps(tracker, steps):
    for step in steps:
        for writer in (History(tracker.folder), tracker):
            writer.write({"step": step, "loss": step / 2})


def test_a_run_that_goes_online_sends_what_the_service_lacks(run, service, synced, monkeypatch):
    for name, value in service.env.items():
        monkeypatch.setenv(name, value)
    run.mkdir(parents=True)
    for mode, steps in [("offline", [1, 2]), ("online", [3, 4]), ("online", [4, 5])]:
        log_steps(tracker := Wandb(mode, run, bool, id="run"), steps)
        tracker.close()
        tracker.end_client()
    assert uploaded(service) == synced() == [(step, step / 2) for step in range(1, 6)]


@pytest.mark.parametrize("steps", [3, 600])  # nothing has left the client's buffer, or a part has
def test_a_killed_client_loses_no_step_and_repeats_none(run, synced, steps):
    run.mkdir(parents=True)
    tracker = Wandb("offline", run, bool, id="run")
    log_steps(tracker, range(1, steps + 1))
    wait_for(lambda: tracker.rows.empty() and any(run.glob("wandb/*/*.wandb")))
    wait_for(lambda: steps == 3 or next(run.glob("wandb/*/*.wandb")).stat().st_size > 2**15)
    (client,) = clients(psutil.Process())
    client.kill()
    log_steps(tracker, range(steps - 1, steps + 3))  # as after a restart, two steps come again
    tracker.close()
    tracker.end_client()
    assert synced() == [(step, step / 2) for step in range(1, steps + 3)]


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
