"""This module plots a benchmark's report: speed by task, and acceptance by depth."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import atomic_output

_FORMATS = ("png", "svg", "pdf")
_DEPTHS = 8


def check_plot(path: Path) -> None:
    """Refuses a plot that could not be written. Call it before the benchmark, which may take many minutes."""
    if path.suffix.lower().removeprefix(".") not in _FORMATS:
        raise Eagle3Error(f"Cannot draw {path}. Give --plot a name that ends in .png, .svg or .pdf.")
    folder = Path(os.path.realpath(path)).parent
    if os.path.isdir(path) or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise Eagle3Error(f"Cannot write {path}. Give --plot a file in a folder that you can write to.")
    if importlib.util.find_spec("matplotlib") is None:
        raise Eagle3Error("--plot needs matplotlib. Run `pip install matplotlib`.")


def _bars(report: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Returns the name, the label and the colour of each contender to plot."""
    bars = [("plain", "ours, no drafts", "#e8b79e"), ("ours", "ours", "#c8501e")]
    if "peer_best" in report:
        bars.insert(0, (report["peer_best"]["contender"], "llama-server's best", "#666666"))
    if "peer" in report["overall"] and report["settings"]["draft"]:
        bars.insert(0, ("peer", "llama-server, same drafter", "#bbbbbb"))
    return bars


def plot_benchmark(report: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    groups = [*report["tasks"].items(), ("overall", report["overall"])]
    settings, bars = report["settings"], _bars(report)
    # Math parsing is off because names may hold dollar signs.
    with rc_context({"text.parse_math": False}), atomic_output(path) as partial:
        figure = Figure(figsize=(12, 4.2), layout="constrained")
        speed, acceptance = figure.subplots(1, 2, width_ratios=(2, 1))
        for number, (name, label, colour) in enumerate(bars):
            positions = [index + 0.8 * (number + 0.5) / len(bars) - 0.4 for index in range(len(groups))]
            heights = [group[name]["tokens_per_second"] or 0 for _, group in groups]
            speed.bar(positions, heights, 0.8 / len(bars), label=label, color=colour)
        speed.set_xticks(range(len(groups)), [task for task, _ in groups], rotation=20, ha="right")
        speed.set(title="Speed by task", ylabel="tokens a second")
        speed.margins(y=0.12)
        speed.legend(ncols=len(bars), loc="upper left", frameon=False, fontsize="small")

        for index, (task, group) in enumerate(groups, 1):
            percentages = [100 * rate for rate in group["ours"]["acceptance_by_depth"][:_DEPTHS]]
            style: dict[str, Any] = (
                {"color": "black", "linewidth": 2} if index == len(groups) else {"alpha": 0.7}
            )
            acceptance.plot(range(1, len(percentages) + 1), percentages, marker=".", label=task, **style)
        acceptance.set(title="Acceptance by depth", xlabel="depth", ylabel="% of drafted rounds")
        acceptance.set(xticks=range(1, _DEPTHS + 1), ylim=(0, 100))
        acceptance.legend(frameon=False, fontsize="small")
        figure.suptitle(
            f"{settings['model']} on {settings['device']}, {settings['threads']} threads, "
            f"temperature {settings['temperature']:g}"
        )
        figure.savefig(partial, format=path.suffix.lower().removeprefix("."), dpi=90)
