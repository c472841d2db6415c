"""This module lists the usual faults of a conversion, and searches among them."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from eagle3_convert.drafters.changes import can_change_rope_base
from eagle3_convert.drafters.overrides import NO_OVERRIDES, Overrides
from eagle3_convert.drafters.taps import usual_taps
from eagle3_convert.formats import DRAFTER_FORMATS
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.transformer.rope import DEFAULT_BASE
from eagle3_gguf.check.scoring import AcceptanceScore
from eagle3_gguf.drafters.registry import kind_of_file
from eagle3_gguf.llama.model import LlamaModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Suspect:
    """A setting of the drafter that may be wrong, with its current value and another one to try."""

    setting: str  # a field of `Overrides`
    now: object
    better: object

    def applied_to(self, overrides: Overrides) -> Overrides:
        return replace(overrides, **{self.setting: self.better})  # type: ignore[arg-type]


def _other_taps(taps: tuple[int, ...], layers: int) -> Iterator[tuple[int, ...]]:
    for shift in (1, -1):
        yield tuple(tap + shift for tap in taps)
        if len(taps) > 1:  # llama.cpp's converter gets the last tap wrong for some trainers.
            yield (*taps[:-1], taps[-1] + shift)
    if len(taps) == len(usual := usual_taps(layers)):
        yield usual


def suspects_of(drafter: GgufHeader, target: LlamaModel) -> list[Suspect]:
    """Returns the settings that are worth trying for this drafter.

    A draft model, an MTP head and an assistant have none, because no converter had to guess how they connect
    to the target.
    """
    drafter_format = DRAFTER_FORMATS.get(drafter.architecture)
    if drafter_format is None or kind_of_file(drafter).reads_target_cache:
        return []
    own = tuple(kind_of_file(drafter).taps(drafter))
    # DeepSeek-V4.1 does not expose its last layer's output.
    last = target.layers - (target.header.architecture == "deepseek41")
    reachable = {*range(1, last + 1), *own}  # Not every target offers tap 0.
    others = dict.fromkeys(_other_taps(own, target.layers))
    suspects = [Suspect("taps", own, taps) for taps in others if taps != own and reachable.issuperset(taps)]
    switches = drafter_format.norm_switches(drafter)
    suspects += [Suspect(setting, value, not value) for setting, value in switches.items()]
    if can_change_rope_base(drafter):
        base = drafter.get(f"{drafter.architecture}.rope.freq_base", DEFAULT_BASE)
        target_base = target.header.get(f"{target.header.architecture}.rope.freq_base", DEFAULT_BASE)
        suspects += [
            Suspect("rope_base", base, other) for other in sorted({DEFAULT_BASE, target_base} - {base})
        ]
    return suspects


def search(
    suspects: list[Suspect], score: Callable[[Overrides], AcceptanceScore], first: AcceptanceScore
) -> tuple[list[Suspect], Overrides, AcceptanceScore]:
    """Applies the best suspect that clearly helps, then tries the other settings on top of it, and so on.

    `first` is the score with no changes. Returns the faults, the overrides that fix them, and the final
    score.
    """
    found: list[Suspect] = []
    fix, best = NO_OVERRIDES, first
    while suspects:
        scores = {}
        for suspect in suspects:
            scores[suspect] = score(suspect.applied_to(fix))
            logger.debug("%s: %.3f against %.3f", suspect, scores[suspect].length, best.length)
        if not (helping := [each for each in suspects if scores[each].beats(best)]):
            break
        found.append(chosen := max(helping, key=lambda each: scores[each].length))
        fix, best = chosen.applied_to(fix), scores[chosen]
        suspects = [each for each in suspects if each.setting != chosen.setting]
    return found, fix, best
