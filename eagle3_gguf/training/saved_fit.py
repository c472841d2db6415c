"""This module saves a fit's state to disk, so that the same command can resume it after a kill."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import atomic_output
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.recipe import Shape
from eagle3_gguf.training.tables import Tables
from eagle3_gguf.training.trainer import AccuracyCheck, FitProgress, TrainingState

_VERSION = 1
_MOMENTUM = "momentum."


def write_tensors(path: Path, tensors: dict[str, Tensor], stated: dict[str, str]) -> None:
    """Writes a safetensors file atomically, with `stated` as its metadata."""
    with atomic_output(path, sum(each.nbytes for each in tensors.values())) as partial:
        partial.touch()
        usual = partial.stat().st_mode  # safetensors makes its files private, so the usual mode is restored.
        try:
            save_file(
                {name: each.detach().cpu().contiguous() for name, each in tensors.items()}, partial, stated
            )
        except SafetensorError as error:
            raise Eagle3Error(
                f"Cannot write {path} ({error}). Free some space, and run this again."
            ) from error
        partial.chmod(usual)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """Returns copies of a file's tensors.

    Views would keep the file mapped, and Windows could then neither replace nor delete it.
    """
    return {name: each.clone() for name, each in load_file(path).items()}


class SavedFit:
    """The files of one unfinished fit.

    `key` is a digest of the run's settings, so a run with other settings neither resumes nor replaces them.
    """

    def __init__(self, folder: Path, key: str) -> None:
        self._state, self._tables = (folder / f"fit-{key}{part}.safetensors" for part in ("", "-tables"))

    def exists(self) -> bool:
        return self._state.exists()

    def has_siblings(self) -> bool:
        """Returns whether the folder holds an unfinished fit with other settings."""
        return any(path != self._tables for path in self._state.parent.glob("fit-*-tables.safetensors"))

    def save(self, fit: TrainingState) -> None:
        if not self.exists():  # The tables are large and never change, so they are written once.
            write_tensors(self._tables, vars(fit.tables), {})
        tensors = fit.network.state_dict() | {_MOMENTUM + name: each for name, each in fit.momenta.items()}
        metadata = {"version": _VERSION, "shape": asdict(fit.network.shape), "progress": asdict(fit.progress)}
        write_tensors(self._state, tensors, {key: json.dumps(value) for key, value in metadata.items()})

    def load(self) -> TrainingState:
        try:
            with safe_open(self._state, "pt") as file:
                metadata = {key: json.loads(value) for key, value in (file.metadata() or {}).items()}
            if metadata["version"] > _VERSION:
                raise Eagle3Error(f"{self._state} was saved by a newer release. Update eagle3-gguf.")
            tensors, network = _read_tensors(self._state), Network(Shape(**metadata["shape"]))
            network.load_state_dict({name: tensors.pop(name) for name in network.state_dict()})
            momenta = {name.removeprefix(_MOMENTUM): each for name, each in tensors.items()}
            checks = [AccuracyCheck(**each) for each in metadata["progress"].pop("checks")]
            return TrainingState(
                network,
                Tables(**_read_tensors(self._tables)),
                momenta,
                FitProgress(**metadata["progress"], checks=checks),
            )
        except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise Eagle3Error(
                f"Cannot resume the fit in {self._state} ({error}). Delete it, and the fit will start again."
            ) from error

    def delete(self) -> None:
        for path in (self._state, self._tables):
            with suppress(OSError):
                path.unlink()
