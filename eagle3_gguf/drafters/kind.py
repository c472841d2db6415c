"""How a kind of drafter is recognised, checked and made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.protocol import Drafter, DraftLimits
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext

# For drafters that were trained on long text. Attending further costs more than it gains.
LONG_WINDOW = 4096
SPARE_POSITIONS = 64  # past the settled ones: for a chain or a rehearsal, and those not yet counted


class DrafterSizes(NamedTuple):
    slots: int
    positions: int  # settled ones, in all slots together
    window: int
    threads: int
    batch_size: int
    width: int  # the most nodes at one depth
    depth: int  # the deepest that it will be asked to draft


def _long_window(model: LlamaModel) -> int:
    return min(model.trained_context, LONG_WINDOW)


@dataclass(frozen=True)
class DrafterKind:
    # From its header, and whether that file's MTP head is what drafts.
    recognises: Callable[[GgufHeader, bool], bool]
    check: Callable[[TargetFacts, GgufHeader], None]  # that it suits a target, before any weights are fetched
    taps: Callable[[GgufHeader], list[int]]  # what it reads of the target
    make: Callable[[LlamaModel, TargetContext, DrafterSizes], Drafter]
    spec_type: Callable[[GgufHeader], str]  # llama-server's name for it
    window: Callable[[LlamaModel], int] = _long_window  # by default
    reach: Callable[[LlamaModel], DraftLimits] = lambda _: DraftLimits()  # for the planner
    kept_positions: Callable[[DrafterSizes], int] = lambda sizes: sizes.positions  # whose features it keeps
    is_held_by: Callable[[GgufHeader], bool] = lambda _: False  # a target, as part of its own file
