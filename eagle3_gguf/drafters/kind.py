"""How a kind of drafter is recognised, checked and made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from eagle3_convert.gguf_header import GgufHeader
from eagle3_convert.target_facts import TargetFacts
from eagle3_gguf.drafters.protocol import Drafter, Reach
from eagle3_gguf.llama.context import TargetContext
from eagle3_gguf.llama.model import Model

# For drafters that were trained on long text. Attending further costs more than it gains.
LONG_WINDOW = 4096
SPARE_POSITIONS = 64  # past the settled ones: for a chain or a rehearsal, and those not yet counted


class Sizes(NamedTuple):
    slots: int
    positions: int  # settled ones, in all slots together
    window: int
    threads: int
    batch_size: int
    width: int  # the most nodes at one depth
    depth: int  # the deepest that it will be asked to draft


def _long_window(model: Model) -> int:
    return min(model.trained_context, LONG_WINDOW)


@dataclass(frozen=True)
class Kind:
    # From its header, and whether that file's MTP head is what drafts.
    recognises: Callable[[GgufHeader, bool], bool]
    check: Callable[[TargetFacts, GgufHeader], None]  # that it suits a target, before any weights are fetched
    taps: Callable[[GgufHeader], list[int]]  # what it reads of the target
    make: Callable[[Model, TargetContext, Sizes], Drafter]
    spec_type: Callable[[GgufHeader], str]  # llama-server's name for it
    window: Callable[[Model], int] = _long_window  # by default
    reach: Callable[[Model], Reach] = lambda _: Reach()  # for the planner
    kept_positions: Callable[[Sizes], int] = lambda sizes: sizes.positions  # whose features it keeps
    is_held_by: Callable[[GgufHeader], bool] = lambda _: False  # a target, as part of its own file
