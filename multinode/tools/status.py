"""multinode status: how far a run is, how often it has restarted, and where its time went."""

import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

from multinode.cluster import records
from multinode.cluster.watch import timeline
from multinode.console import table
from multinode.recipe.folder import find_run, stored_flag

SHOWN = 10  # how many of the latest restarts are listed


def main(run: Path) -> None:
    folder = find_run(run)
    launches, saved = timeline.launches(folder.path), folder.checkpoints.steps()
    last = (launches or [{}])[-1]
    latest: dict[str, Any] = {}  # the last line that has each of these names
    for row in folder.metrics.rows():
        latest |= {name: row for name in ("step", "loss", "val_loss") if row.get(name) is not None}
    step = max(
        0,
        *saved[-1:],
        latest.get("step", {}).get("step", 0),
        last.get("step", 0) - (last.get("ended") != "done"),
    )
    length = stored_flag(folder.read(), "max_steps") if folder.flags.exists() else last.get("last")
    lines: list[tuple[str, object]] = [("run", folder.path), ("state", state(last, step == length))]
    lines.append(("progress", f"step {step}" + (f" of {length} ({step / length:.0%})" if length else "")))
    for name in ("loss", "val_loss"):
        if name in latest:
            lines.append((name, f"{latest[name][name]:.4f} at step {latest[name]['step']}"))
    lines.append(("checkpoint", f"step {saved[-1]}" if saved else "none"))
    if length and step < length and (pace := seconds_per_step(launches)):
        lines.append(("time left", f"{as_time(pace * (length - step))}, at the latest speed"))
    logged = records.logged(folder.path)
    print(table([*lines, ("restarts", len(logged))]))
    for entry in logged[-SHOWN:]:
        print(
            f"  {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(entry['time']))}  {entry['cause']} "
            f"({entry['action']})"
        )
    if total := sum((spent := time_spent(launches)).values()):
        shares = [
            (f"  {kind}", as_time(seconds), f"{seconds / total:6.1%}") for kind, seconds in spent.items()
        ]
        print(table([("wall time", as_time(total), "without waits in the queue"), *shares]))


def state(last: dict[str, Any], finished: bool) -> str:
    if last and not last["ended"] and time.time() - last["written"] < 3 * timeline.INTERVAL:
        return "running" + (f" in job {last['job']}" if last["job"] else "")
    if finished or not last or last["ended"] == "done":
        return "finished" if finished else "stopped"
    return f"stopped: {last['ended'] or 'rank 0 was lost'}"


def steps_of(launch: dict[str, Any]) -> int:
    return 0 if launch["from_step"] is None else launch["step"] - launch["from_step"]


def seconds_per_step(launches: list[dict[str, Any]]) -> float | None:
    """The latest seconds per step, including saves and validations, since those will recur."""
    paces = [
        (sum(one["seconds"].values()) - one["seconds"]["start-up"]) / steps_of(one)
        for one in launches
        if steps_of(one)
    ]
    return paces[-1] if paces else None


def time_spent(launches: list[dict[str, Any]]) -> dict[str, float]:
    spent: Any = Counter(
        dict.fromkeys(["training", "start-up", "saving", "validation", "repeated work", "failures"], 0)
    )
    for place, launch in enumerate(launches):
        spent.update(launch["seconds"])
        later = launches[place + 1 :]
        resumed = min((one["from_step"] for one in later if steps_of(one)), default=launch["step"])
        if steps_of(launch):
            repeated = launch["seconds"]["training"] * min(
                1, max(0, launch["step"] - resumed) / steps_of(launch)
            )
            spent.update({"training": -repeated, "repeated work": repeated})
        # A failure's cost runs from the last progress until the restart, or until the job's end.
        end = launch["written"] if launch["ended"] else 0
        if later and later[0]["restart"]:
            end = later[0]["started"]
        spent["failures"] += max(0, end - launch["until"])
    return dict(spent)


def as_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
