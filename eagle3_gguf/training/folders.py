"""This module guards a run's output folder. A run overwrites no model except its own unfinished export."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import read_json_object
from eagle3_gguf.training.export import CONFIG_FILE, WEIGHTS_FILE, write_json

_SUMMARY = "training.json"


def make_folder(folder: Path, flag: str) -> None:
    """Creates `folder`. If that fails, the message names `flag` as the way to choose another."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Eagle3Error(
            f"Cannot make {folder}: {error.strerror}. Choose another folder with {flag}."
        ) from error


@dataclass(frozen=True)
class OutputFolder:
    """The folder that receives the checkpoint, the GGUF and the summary of one run."""

    path: Path
    key: str  # a digest of the run's settings

    def check(self, *, is_resuming: bool) -> None:
        """Refuses a folder that is not writable, or that holds a model from another run."""
        path = self.path
        nearest = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
        if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
            raise Eagle3Error(f"Cannot write to {path}. Give -o a folder that you can write to.")
        held = [name for name in (CONFIG_FILE, WEIGHTS_FILE) if os.path.lexists(path / name)]
        held += [each.name for each in path.glob("*-eagle3-*.gguf")] if nearest == path else []
        if held and not (is_resuming and self._is_ours()):
            raise Eagle3Error(f"{path} already holds a model ({held[0]}). Choose another folder with -o.")

    def _is_ours(self) -> bool:
        with suppress(Eagle3Error):
            return read_json_object(self.path / _SUMMARY).get("run") == self.key
        return False

    def claim(self, summary: dict[str, Any]) -> None:
        """Creates the folder and writes the summary, which marks the folder as this run's."""
        self.check(is_resuming=True)  # The folder may have changed in the hour since the first check.
        make_folder(self.path, "-o")
        write_json(self.path / _SUMMARY, {"run": self.key} | summary)

    def add_to_summary(self, more: dict[str, Any]) -> None:
        write_json(self.path / _SUMMARY, read_json_object(self.path / _SUMMARY) | more)
