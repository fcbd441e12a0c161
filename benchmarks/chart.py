"""Draws the figures of `peers` as an SVG chart."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.errors import BenchmarkError

_COLOURS = ("#0072b2", "#56b4e9", "#e69f00", "#f0c870", "#009e73", "#999999", "#cc79a7")


def draw_chart(figure_files: Sequence[Path], output: Path) -> None:
    """A row for each model in the files that `peers --json` wrote, and a panel for each workload."""
    import matplotlib
    from matplotlib.figure import Figure

    rates: dict[str, dict[str, dict[str, float]]] = {}  # By model, workload and server.
    try:
        for path in figure_files:
            run = json.loads(path.read_bytes())
            processor = run["processor"]
            for workload, results in run["workloads"].items():
                medians = {name: each["median"] for name, each in results["tokens_per_second"].items()}
                rates.setdefault(Path(run["model"]).name, {})[workload] = medians
    except (ValueError, KeyError, TypeError) as error:
        raise BenchmarkError(f"{path} does not hold the figures of `peers`: {error!r}") from error

    figure = Figure(figsize=(10, 0.4 + 1.9 * len(rates)), layout="constrained")
    for row, (model, workloads) in zip(
        figure.subfigures(len(rates), squeeze=False).flat, rates.items(), strict=True
    ):
        row.suptitle(f"{model}, tokens per second", fontweight="bold")
        panels = row.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
        servers = list(dict.fromkeys(name for medians in workloads.values() for name in medians))
        for panel, (workload, medians) in zip(panels, workloads.items(), strict=True):
            bars = panel.barh(servers, [medians.get(name, 0) for name in servers], color=_COLOURS)
            panel.bar_label(
                bars,
                [f"{medians[name]:.0f}" if name in medians else "not run" for name in servers],
                padding=3,
            )
            panel.set(title=workload, xticks=[], xlim=(0, 1.25 * max(medians.values())))
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].invert_yaxis()
    figure.supxlabel(processor, fontsize="small")
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tercet"}):
        figure.savefig(output, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
