"""The entry for block drafters in the table of drafters."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from eagle3_convert.block.facts import QWEN3, BlockFacts
from eagle3_convert.drafters.layer_options import own_graph_note
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.config.limits import MAX_INT32
from eagle3_gguf.drafters.block.checks import check_block_file, check_block_target
from eagle3_gguf.drafters.block.drafter import MAX_WAITING, BlockDrafter
from eagle3_gguf.drafters.block.graph_settings import own_graph_settings
from eagle3_gguf.drafters.kind import LONG_WINDOW, SPARE_POSITIONS, DrafterKind, DrafterSizes
from eagle3_gguf.drafters.protocol import DraftLimits
from eagle3_gguf.graph.choice import GraphChoice
from eagle3_gguf.llama.load_rules import LoadRules

if TYPE_CHECKING:
    from eagle3_gguf.graph.model import GraphModel
    from eagle3_gguf.llama.model import LlamaModel
    from eagle3_gguf.llama.target_context import TargetContext

_MAX_ROWS_ON_A_CPU = 8  # Each row costs time there, and a pass seldom has room for more drafts.

logger = logging.getLogger(__name__)


def _make(model: LlamaModel | GraphModel, target: TargetContext, sizes: DrafterSizes) -> BlockDrafter:
    # These load llama.cpp.
    from eagle3_gguf.drafters.block.context import BlockContext
    from eagle3_gguf.drafters.block.graph import BlockGraphContext
    from eagle3_gguf.drafters.block.lattice_context import LatticeContext
    from eagle3_gguf.drafters.block.lattice_drafter import LatticeDrafter
    from eagle3_gguf.llama.model import LlamaModel

    facts = BlockFacts.read(model.header)
    if sizes.depth > facts.most_drafts and not model.dry:
        logger.warning(
            "This drafter's block holds %d drafts, so chains are cut to that length.", facts.most_drafts
        )
    batch_size = max(sizes.batch_size, sizes.slots, facts.block_size)
    cells = sizes.positions + sizes.slots * SPARE_POSITIONS + batch_size
    room = {"cells": cells, "lanes": sizes.slots, "batch_size": batch_size, "threads": sizes.threads}
    stock = LatticeContext if facts.lattice_method else BlockContext
    context = (
        stock(model, target, fp8_cache=sizes.fp8_cache, **room)
        if isinstance(model, LlamaModel)
        else BlockGraphContext(model, target, **room)
    )
    drafter = LatticeDrafter if facts.lattice_method else BlockDrafter
    return drafter(context, depth=sizes.depth, width=sizes.width, window=sizes.window)


def _window(model: LlamaModel | GraphModel) -> int:
    """Returns twice the sliding window of a backbone that always has one, so that a text can roll back."""
    facts = BlockFacts.read(model.header)
    return max(LONG_WINDOW, facts.sliding_window) if facts.backbone == QWEN3 else 2 * facts.sliding_window


def _limits(model: LlamaModel | GraphModel) -> DraftLimits:
    facts = BlockFacts.read(model.header)
    is_whole = model.offloaded or facts.needs_whole_block
    rows = facts.block_size if is_whole else min(facts.block_size, _MAX_ROWS_ON_A_CPU)
    return DraftLimits(rows - facts.first_draft_row, in_one_pass=True)


def _wider_window(header: GgufHeader) -> dict[str, int | bytes]:
    """Widens llama.cpp's sliding window by a block, where the drafter applies the true window itself."""
    if not (facts := BlockFacts.read(header)).window_on_host:
        return {}
    return {"dflash.attention.sliding_window": min(facts.window_on_host + facts.block_size, MAX_INT32)}


_RULES = LoadRules(check_block_file, _wider_window, borrows_head=True)

BLOCK: DrafterKind[LlamaModel | GraphModel] = DrafterKind(
    recognises=lambda header, _: header.architecture == "dflash",
    check=check_block_target,
    taps=lambda header: list(BlockFacts.read(header).taps),
    make=_make,
    spec_type=lambda header: BlockFacts.read(header).spec_type,
    window=_window,
    reach=_limits,
    kept_positions=lambda sizes: sizes.slots * MAX_WAITING,
    load_rules=_RULES,
    load=GraphChoice(
        _RULES,
        check_block_file,
        lambda header: own_graph_note(BlockFacts.read(header).layer_options),
        own_graph_settings,
        is_faster_on_a_cpu=False,
    ),
    suits_llama_server=lambda _, header: not BlockFacts.read(header).layer_options,
    has_fp8_cache=lambda header: BlockFacts.read(header).is_deepseek,
)
