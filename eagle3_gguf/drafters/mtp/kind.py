"""The entry for MTP heads in the table of drafters. A head is a layer that reads the target's final state."""

from __future__ import annotations

from typing import TYPE_CHECKING

from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.kind import DrafterKind, DrafterSizes
from eagle3_gguf.drafters.mtp.checks import WITHOUT_BRANCHES, check_mtp_target, has_usable_head
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.drafters.stepping import WholeTextDrafter, context_sizes
from eagle3_gguf.llama.taps import FINAL_STATE

if TYPE_CHECKING:
    from eagle3_gguf.llama.model import LlamaModel
    from eagle3_gguf.llama.target_context import TargetContext


def _make(model: LlamaModel, target: TargetContext, sizes: DrafterSizes) -> Drafter:
    from eagle3_gguf.llama.draft_context import LlamaDraftContext  # This loads llama.cpp.

    if model.final_width != target.model.final_width:
        raise TargetFacts.from_header(target.model.header).mismatch(
            model.header.name, "their hidden sizes differ"
        )
    branches = model.header.architecture not in WITHOUT_BRANCHES
    sizes = sizes if branches else sizes._replace(width=1)
    context = LlamaDraftContext(
        model, target, **context_sizes(sizes), state_width=model.final_width, of_head=True, can_share=branches
    )
    return WholeTextDrafter(context, width=sizes.width, window=sizes.window)


MTP: DrafterKind[LlamaModel] = DrafterKind(
    recognises=lambda _, as_head: as_head,
    check=check_mtp_target,
    taps=lambda _: [FINAL_STATE],
    make=_make,
    spec_type=lambda _: "draft-mtp",
    is_held_by=has_usable_head,
)
