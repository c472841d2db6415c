"""The description of a kind of drafter: how its file is recognised, checked, loaded and run.

A kind's description must be importable without llama.cpp, because pairs are checked before it is loaded.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.header_checks import check_borrowing
from eagle3_gguf.drafters.protocol import Drafter, DraftLimits, DraftModel
from eagle3_gguf.llama.load_rules import ORDINARY_MODEL, LoadRules

if TYPE_CHECKING:
    from eagle3_gguf.llama.devices import Placement
    from eagle3_gguf.llama.target_context import TargetContext

# The window of drafters that were trained on long text. Attending further costs more than it gains.
LONG_WINDOW = 4096
# A drafter's KV cache has this many cells past the committed ones, for a chain, a probe and new positions.
SPARE_POSITIONS = 64
# A drafter's window always keeps this many of a text's first positions.
ATTENTION_SINKS = 32
# At most this many uncached positions join the pass that drafts, since each gets a row of logits.
MAX_PIGGYBACKED = 12

_Model = TypeVar("_Model", bound=DraftModel)


class DrafterSizes(NamedTuple):
    """Says what a drafter's context must have room for."""

    slots: int
    positions: int  # committed ones, in all slots together
    window: int  # the most positions that one slot attends to
    threads: int
    batch_size: int
    width: int  # the most nodes at one depth
    depth: int  # the deepest that it will be asked to draft
    fp8_cache: bool = False  # whether it rounds its keys and values to FP8


class ModelLoader(Protocol):
    """Loads a drafter's weights. A `dry` load allocates nothing, and only works out the footprint."""

    def __call__(
        self, path: Path, gpu_layers: int, *, header: GgufHeader, placement: Placement | None,
        stock_kernels: bool, dry: bool,
    ) -> DraftModel: ...  # fmt: skip


def _long_window(model: DraftModel) -> int:
    return min(model.trained_context, LONG_WINDOW)


@dataclass(frozen=True)
class DrafterKind(Generic[_Model]):
    """Holds everything that the rest of the package knows about one kind of drafter."""

    # Tells this kind by a file's header, and by whether that file's MTP head is what drafts.
    recognises: Callable[[GgufHeader, bool], bool]
    # Refuses a target that the drafter was not made for. It runs before any weights are fetched.
    check: Callable[[TargetFacts, GgufHeader], None]
    # Returns the layers of the target whose hidden states it reads.
    taps: Callable[[GgufHeader], list[int]]
    # Makes its context, and returns the drafter.
    make: Callable[[_Model, TargetContext, DrafterSizes], Drafter]
    # Returns its name among llama-server's values of --spec-type.
    spec_type: Callable[[GgufHeader], str]
    # Returns the default of --draft-window.
    window: Callable[[_Model], int] = _long_window
    # Returns how deep the planner may ask it to draft.
    reach: Callable[[_Model], DraftLimits] = lambda _: DraftLimits()
    # Returns for how many positions it keeps the target's hidden states.
    kept_positions: Callable[[DrafterSizes], int] = lambda sizes: sizes.positions
    # Tells whether a target holds such a drafter in its own file.
    is_held_by: Callable[[GgufHeader], bool] = lambda _: False
    # llama.cpp loads the file by these rules, unless the kind brings its own `load`.
    load_rules: LoadRules = ORDINARY_MODEL
    load: ModelLoader | None = None
    # Tells whether llama-server can run it for a target. The arguments are the target's header and its own.
    suits_llama_server: Callable[[GgufHeader, GgufHeader], bool] = lambda *_: True
    # Refuses a target by what only its GGUF shows. The arguments are the target's header and its own.
    check_layers: Callable[[GgufHeader, GgufHeader], None] = lambda *_: None
    # Whether it attends to the target's KV cache. It then needs only the last position's hidden state.
    reads_target_cache: bool = False
    # Tells whether a file of this kind can round its keys and values to FP8.
    has_fp8_cache: Callable[[GgufHeader], bool] = lambda _: False

    def check_headers(self, target: GgufHeader, drafter: GgufHeader) -> None:
        """Runs `check`, and also makes sure that the target has all that the drafter borrows."""
        self.check(TargetFacts.from_header(target), drafter)
        self.check_layers(target, drafter)
        if self.load_rules.borrows_head:
            check_borrowing(target, drafter)
