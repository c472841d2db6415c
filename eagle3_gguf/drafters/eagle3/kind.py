"""The entry for EAGLE-3 in the table of drafters."""

from __future__ import annotations

from typing import TYPE_CHECKING

from eagle3_convert.drafters.layer_options import own_graph_note
from eagle3_convert.eagle3.wiring import Wiring
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.config.limits import DEFAULT_DRAFT_WINDOW
from eagle3_gguf.drafters.eagle3.checks import (
    check_eagle3_file,
    check_eagle3_target,
    check_for_any_graph,
    eagle3_taps,
    own_graph_settings,
)
from eagle3_gguf.drafters.kind import DrafterKind, DrafterSizes
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.graph.choice import GraphChoice
from eagle3_gguf.llama.load_rules import LoadRules

if TYPE_CHECKING:
    from eagle3_gguf.graph.model import GraphModel
    from eagle3_gguf.llama.model import LlamaModel
    from eagle3_gguf.llama.target_context import TargetContext


def _make(model: LlamaModel | GraphModel, target: TargetContext, sizes: DrafterSizes) -> Drafter:
    from eagle3_gguf.drafters.eagle3.drafter import make_eagle3_drafter  # This loads llama.cpp.

    return make_eagle3_drafter(model, target, sizes)


def _without_tokenizer(header: GgufHeader) -> dict[str, int | bytes]:
    """Keeps llama.cpp from building a tokenizer, which the drafter never uses and which can outweigh it."""
    if not isinstance(tokens := header.get("tokenizer.ggml.tokens"), list):
        return {}
    return {"tokenizer.ggml.model": b"none", "eagle3.vocab_size": len(tokens)}


_RULES = LoadRules(check_eagle3_file, _without_tokenizer, loads_tokenizer=False, borrows_head=True)

EAGLE3: DrafterKind[LlamaModel | GraphModel] = DrafterKind(
    recognises=lambda header, _: header.architecture == "eagle3",
    check=check_eagle3_target,
    taps=eagle3_taps,
    make=_make,
    spec_type=lambda _: "draft-eagle3",
    # A drafter from our trainer says how long its texts were.
    window=lambda model: model.header.count("draft_window", 0) or DEFAULT_DRAFT_WINDOW,
    load_rules=_RULES,
    load=GraphChoice(
        _RULES,
        check_for_any_graph,
        lambda header: own_graph_note(Wiring.read(header).layer_options),
        own_graph_settings,
        is_faster_on_a_cpu=True,
    ),
    suits_llama_server=lambda _, header: not Wiring.read(header).layer_options,
)
