"""Describes what an EAGLE-3 drafter needs beyond llama.cpp's graph, and how its GGUF records that.

eagle3-gguf does most of those operations on the CPU, outside the graph. The GGUF's keys call them "host
steps". They are recorded as metadata only, because llama.cpp refuses a tensor that its graph does not use.
The options inside a layer need eagle3-gguf's own graph. They are listed among the steps too, so that a
release without that graph refuses the file.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any, Literal

from eagle3_convert.drafters import layer_options
from eagle3_convert.drafters.taps import are_taps
from eagle3_convert.eagle3.dialects import TAP_COUNT
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import lossy_text
from eagle3_convert.readers.gguf_header import GgufHeader, Metadata
from eagle3_convert.writers import metadata

EAGLE3_ARCHITECTURE = "eagle3"

# Only for this architecture does llama-server read the last tap before the final norm, as trainers do.
_LAST_TAP_IN_LLAMA_SERVER = "gpt-oss"
_DESCRIPTIONS = {
    "taps": "more than three taps",
    "last_tap": "a tap after the last layer",
    "norm_each_tap": "a norm on each tap (fc_norm)",
    "norm_all_taps": "norm_before_fc over other than three taps",
    "fc_bias": "a bias on fc",
    "norm_output": "a normed state between depths (norm_output)",
    "sliding_window": "a sliding window",
    **layer_options.DESCRIPTIONS,
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wiring:
    """Describes how a drafter is fed: with the target's hidden states, and with its own at later depths."""

    taps: tuple[int, ...]
    target_width: int  # the target's hidden size
    feature_norm: Literal["each_tap", "all_taps"] | None = None  # Its gains are folded into fc.
    fc_bias: tuple[float, ...] = ()
    norm_output: bool = False
    sliding_window: int = 0
    last_tap: bool = False  # whether it has a tap after the last layer that llama-server would misread
    layer_options: tuple[str, ...] = ()  # With any of these, it needs our own graph.

    @staticmethod
    def misreads_last_tap(taps: tuple[int, ...], target_layers: int | None, architecture: str) -> bool:
        """Tells whether one of the taps is after the last layer, and llama-server would misread it."""
        return target_layers in taps and architecture != _LAST_TAP_IN_LLAMA_SERVER

    @property
    def graph_width(self) -> int:
        """Returns the target hidden size that is declared to llama.cpp.

        Its encoder takes three taps of that size, so any other number of taps is padded with zeros to fit.
        """
        return math.ceil(len(self.taps) / TAP_COUNT) * self.target_width

    @property
    def host_steps(self) -> list[str]:
        """Returns the names of everything that the drafter needs beyond llama.cpp's graph."""
        needed = {
            **dict.fromkeys(self.layer_options, True),
            "taps": len(self.taps) > TAP_COUNT,
            "last_tap": self.last_tap,
            f"norm_{self.feature_norm}": self.feature_norm,
            "fc_bias": self.fc_bias,
            "norm_output": self.norm_output,
            "sliding_window": self.sliding_window,
        }
        return [step for step, is_needed in needed.items() if is_needed]

    def trouble_in_llama_server(self) -> str | None:
        """Returns why stock llama-server is unfit for the drafter, or None if it is fit."""
        if not (steps := self.host_steps):
            return None
        fails_to_load = "taps" in steps or set(self.layer_options) - {"activation"}
        outcome = "cannot run it" if fails_to_load else "would draft badly with it"
        if steps == ["sliding_window"]:
            outcome += f" past {self.sliding_window} tokens"
        return f"{outcome}, because it has {' and '.join(_DESCRIPTIONS[step] for step in steps)}"

    def warn_of_host_steps(self) -> None:
        """Logs a warning if the drafter needs something that stock llama-server lacks."""
        if trouble := self.trouble_in_llama_server():
            needed = "eagle3-gguf's own graph" if self.layer_options else "eagle3-gguf"
            logger.warning("This drafter needs %s. Stock llama-server %s.", needed, trouble)

    def metadata(self) -> Metadata:
        """Returns the GGUF metadata, with keys that lack the architecture's prefix."""
        # llama.cpp needs three taps, so the last is repeated if there are fewer. fc ignores the repeats.
        three = metadata.integers((*self.taps, *self.taps[-1:] * TAP_COUNT)[:TAP_COUNT])
        values = {
            "target_layers": three,
            "extract_layers": three,  # the name that llama.cpp's messages give it
            "target_hidden_size": metadata.count(self.graph_width),
        }
        if self.host_steps:
            values["host.steps"] = metadata.texts(self.host_steps)
        if len(self.taps) != TAP_COUNT:
            values["host.taps"] = metadata.integers(self.taps)
        if self.fc_bias:
            values["host.fc_bias"] = metadata.numbers(self.fc_bias)
        if self.sliding_window:
            values["host.sliding_window"] = metadata.count(self.sliding_window)
        return values

    @classmethod
    def read(cls, header: GgufHeader) -> "Wiring":
        """Reads the wiring from a GGUF, and refuses one whose keys are malformed or name an unknown step."""

        def require(holds: bool, key: str, what: str) -> None:
            if not holds:
                raise Eagle3Error(
                    f"{header.name} cannot be run: its eagle3.{key} must {what}. Convert it again."
                )

        def listed(key: str, kind: type) -> list[Any]:
            items = header.get(f"eagle3.{key}", [])
            require(isinstance(items, list) and all(type(item) is kind for item in items), key, "be a list")
            return list(items)

        three = header.get("eagle3.target_layers")
        require(are_taps(three) and len(three) == TAP_COUNT, "target_layers", f"list {TAP_COUNT} layers")
        taps, bias = listed("host.taps", int) or three, listed("host.fc_bias", float)
        require(are_taps(taps), "host.taps", "list a few layers")
        fits = len(bias) in (0, header.count("embedding_length")) and all(map(math.isfinite, bias))
        require(fits, "host.fc_bias", "have a number for each channel")
        width, rest = divmod(header.count("target_hidden_size"), math.ceil(len(taps) / TAP_COUNT))
        require(not rest, "target_hidden_size", "fit its taps")
        steps = [lossy_text(step) for step in listed("host.steps", bytes)]
        if unknown := [step for step in steps if step not in _DESCRIPTIONS]:
            raise Eagle3Error(
                f"{header.name} needs the step {unknown[0][:40]!r}, which is new. Update eagle3-gguf."
            )
        return cls(
            tuple(taps),
            width,
            "each_tap" if "norm_each_tap" in steps else "all_taps" if "norm_all_taps" in steps else None,
            tuple(bias),
            "norm_output" in steps,
            header.count("host.sliding_window", 0),
            "last_tap" in steps,
            tuple(option for option in layer_options.DESCRIPTIONS if option in steps),
        )
