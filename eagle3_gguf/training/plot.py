"""This module plots a fit's held-out accuracy against its time."""

import importlib.util
import logging
from collections.abc import Sequence
from pathlib import Path

from eagle3_convert.files.outputs import atomic_output
from eagle3_gguf.training.trainer import AccuracyCheck

logger = logging.getLogger(__name__)


def plot_accuracy(checks: Sequence[AccuracyCheck], path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        logger.warning("The plot needs matplotlib (`pip install matplotlib`). training.json has its figures.")
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for depth, accuracies in enumerate(zip(*(check.accuracy for check in checks), strict=True), 1):
        percent = [100 * accuracy for accuracy in accuracies]
        axes.plot([check.minutes for check in checks], percent, marker=".", label=f"depth {depth}")
    axes.set(title="Held-out accuracy", xlabel="minutes of fitting", ylabel="% of first guesses right")
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    with atomic_output(path) as partial:
        figure.savefig(partial, format="png", dpi=90)
