"""Holds the settings that a user gives in place of a drafter's own."""

from collections.abc import Sequence
from dataclasses import dataclass

from eagle3_convert.drafters.taps import MAX_TAPS, are_taps
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.config import CheckpointConfig


@dataclass(frozen=True)
class Overrides:
    """Replacements for a drafter's own settings. None leaves a setting as it is."""

    taps: Sequence[int] | None = None  # the layers whose inputs feed the drafter
    rope_base: float | None = None
    norm_before_residual: bool | None = None
    norm_output: bool | None = None

    def __post_init__(self) -> None:
        if self.taps is not None and not (
            are_taps(self.taps) and all(0 <= tap < 1 << 16 for tap in self.taps)
        ):
            raise Eagle3Error(f"--taps is not valid. Give 1 to {MAX_TAPS} layer inputs, such as 2,16,29.")
        if self.rope_base is not None:
            CheckpointConfig({"--rope-base": self.rope_base}, "The command").number("--rope-base")

    def __bool__(self) -> bool:
        return bool(self.flags())

    def flags(self) -> list[str]:
        """Returns the command-line arguments that give these overrides to `convert`."""
        flags = [] if self.taps is None else ["--taps", ",".join(map(str, self.taps))]
        flags += [] if self.rope_base is None else ["--rope-base", f"{self.rope_base:.10g}"]
        switches = {"norm-before-residual": self.norm_before_residual, "norm-output": self.norm_output}
        return flags + [f"--{'' if on else 'no-'}{name}" for name, on in switches.items() if on is not None]

    def refuse_norms(self, name: str) -> None:
        """Refuses the norm switches for the drafter `name`, which is of a kind that has none."""
        if flags := [flag for flag in self.flags() if "norm-" in flag]:
            raise Eagle3Error(f"{flags[0]} is for EAGLE-3 drafters, and {name} is not one. Drop it.")


NO_OVERRIDES = Overrides()
