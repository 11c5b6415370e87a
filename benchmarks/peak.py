"""vanilla.py on CPUs, writing each rank's peak of tensor memory to peak_<rank>.json, in bytes.

python benchmarks/peak.py --devices=2 --max_steps=2 [flags]

The profiler reports every allocation, from before the model is built until the last step ends.
"""

import json
import runpy
import tempfile
import threading
from pathlib import Path
from typing import Any
from unittest import mock

from torch.profiler import ProfilerActivity, profile

from multinode import recipe
from multinode.cluster.job import parts_of
from multinode.copies import SCRIPTS_VERSION


def peak_of(events: list[dict[str, Any]]) -> int:
    live: dict[int, int] = {}  # sizes, by address
    peak = 0
    for event in sorted((event for event in events if event["name"] == "[memory]"), key=lambda e: e["ts"]):
        address, size = event["args"]["Addr"], event["args"]["Bytes"]
        live.pop(address, None)
        if size > 0:
            # The profiler misses what gloo's own threads free. That shows once its memory is used again.
            live = {at: held for at, held in live.items() if at + held <= address or at >= address + size}
            live[address] = size
            peak = max(peak, sum(live.values()))
    return peak


def stop(phase: str, step: int) -> None:
    if phase in ("saving", "validating") and not stopped.is_set():
        stopped.set()
        profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
        Path(f"peak_{job.rank}.json").write_text(json.dumps(peak_of(events)))


launch = recipe.start(version=SCRIPTS_VERSION)
script = runpy.run_path(str(Path(__file__).parents[1] / "vanilla.py"))
job, profiler = launch.connect(), profile(activities=[ProfilerActivity.CPU], profile_memory=True)
stopped = threading.Event()
parts_of(job).phases.on_mark(stop)
profiler.start()
with mock.patch.object(recipe.Launch, "connect", return_value=job):
    script["main"](launch)
