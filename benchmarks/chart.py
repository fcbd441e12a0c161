"""Draws the figures of `peers` as an SVG chart."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.errors import BenchmarkError

_COLOURS = ("#0072b2", "#56b4e9", "#e69f00", "#f0c870", "#009e73", "#999999", "#cc79a7")


def draw_chart(figure_files: Sequence[Path], output: Path) -> None:
    """A row of panels for each file that `peers --json` wrote, and a panel for each workload."""
    import matplotlib
    from matplotlib.figure import Figure

    try:
        runs = [json.loads(path.read_bytes()) for path in figure_files]
        rows = [(Path(run["model"]).name, run["workloads"]) for run in runs]
    except (ValueError, KeyError, TypeError) as error:
        raise BenchmarkError(f"a file does not hold the figures of `peers`: {error!r}") from error
    figure = Figure(figsize=(10, 0.4 + 1.9 * len(rows)), layout="constrained")
    for row, (model, workloads) in zip(figure.subfigures(len(rows), squeeze=False).flat, rows, strict=True):
        row.suptitle(f"{model}, tokens per second", fontweight="bold", parse_math=False)
        panels = row.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
        for panel, (workload, results) in zip(panels, workloads.items(), strict=True):
            rates = {name: each["median"] for name, each in results["tokens_per_second"].items()}
            panel.bar_label(
                panel.barh(list(rates), list(rates.values()), color=_COLOURS), fmt="%.0f", padding=3
            )
            panel.set(title=workload, xticks=[], xlim=(0, 1.25 * max(rates.values())))
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].invert_yaxis()
    figure.supxlabel(runs[0]["processor"], fontsize="small")
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tercet"}):
        figure.savefig(output, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
