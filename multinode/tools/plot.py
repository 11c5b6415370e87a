"""multinode plot: the curves of some runs, as one picture."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from multinode.errors import InputError
from multinode.packages import need
from multinode.recipe.folder import find_run

MOST_POINTS = 10_000  # the most points that are drawn of one curve; the picture is 1,100 pixels wide


def main(runs: list[Path], output: Path) -> None:
    figures = need("matplotlib.figure", "plotting")
    histories = {folder.path: thinned(folder.metrics.rows()) for folder in map(find_run, runs)}
    if not any(histories.values()):
        raise InputError(f"{runs[0]} has logged no step yet")
    tokens = all("tokens_per_s" in row for rows in histories.values() for row in rows if "loss" in row)
    panels = {"loss": "training loss", "val_loss": "validation loss", "lr": "learning rate"}
    panels |= {"tokens_per_s": "tokens per second"} if tokens else {"samples_per_s": "samples per second"}
    unique = len({path.name for path in histories}) == len(histories)

    figure = figures.Figure(figsize=(11, 6.5), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(2, 2, sharex=True).flat, panels.items(), strict=True):
        for number, (path, rows) in enumerate(histories.items()):
            points = {row["step"]: row[key] for row in rows if key in row}
            # Each line is thinner than the last, so that curves which lie on each other all show.
            width = 1.2 + 0.8 * (len(histories) - 1 - number) * (not key.endswith("_per_s"))
            name = (path.name if unique else str(path)).replace("$", r"\$")
            dots = {"marker": "o", "markersize": 3 + width} if len(points) < 10 else {}
            axes.plot(list(points), list(points.values()), linewidth=width, label=f" {name}", **dots)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    axes.set_ylim(bottom=0)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    try:
        figure.savefig(output, dpi=100)
    except ValueError as error:
        raise InputError(f"--output={output}: {error}") from None
    print(f"Wrote {output}")


def thinned(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Every n-th training line and every n-th validation, so that a long run need not fit in memory."""
    kept: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
    seen, stride, last = dict.fromkeys(kept, 0), dict.fromkeys(kept, 1), {}
    for row in rows:
        training = "loss" in row
        if seen[training] % stride[training] == 0:
            kept[training].append(row)
        if len(kept[training]) > MOST_POINTS:
            kept[training], stride[training] = kept[training][::2], 2 * stride[training]
        seen[training] += 1
        last[training] = row
    return [*kept[True], *kept[False], *last.values()]
