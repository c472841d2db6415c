"""The entry for Gemma 4's assistant in the table of drafters."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3_convert.assistant.drafter_format import SPEC_TYPE
from eagle3_convert.assistant.facts import ASSISTANT_ARCHITECTURE, check_assistant_target, check_shared_cache
from eagle3_gguf.drafters.assistant.checks import check_assistant_file
from eagle3_gguf.drafters.assistant.drafter import AssistantDrafter
from eagle3_gguf.drafters.kind import DrafterKind, DrafterSizes
from eagle3_gguf.llama.load_rules import LoadRules
from eagle3_gguf.llama.taps import FINAL_STATE

if TYPE_CHECKING:
    from eagle3_gguf.llama.model import LlamaModel
    from eagle3_gguf.llama.target_context import TargetContext

_RULES = LoadRules(check_assistant_file)


def _load(path: Path, gpu_layers: int, **options: Any) -> LlamaModel:
    from eagle3_gguf.llama.model import LlamaModel  # This loads llama.cpp.

    # To llama.cpp, all of an assistant's layers are an MTP head.
    return LlamaModel(path, gpu_layers, with_head=True, rules=_RULES, **options)


def _make(model: LlamaModel, target: TargetContext, sizes: DrafterSizes) -> AssistantDrafter:
    from eagle3_gguf.drafters.assistant.context import AssistantContext  # This loads llama.cpp.

    context = AssistantContext(model, target, rows=sizes.slots * sizes.width, threads=sizes.threads)
    return AssistantDrafter(context, slots=sizes.slots, width=sizes.width)


ASSISTANT: DrafterKind[LlamaModel] = DrafterKind(
    recognises=lambda header, _: header.architecture == ASSISTANT_ARCHITECTURE,
    check=check_assistant_target,
    taps=lambda _: [FINAL_STATE],
    make=_make,
    spec_type=lambda _: SPEC_TYPE,
    window=lambda model: model.trained_context,
    kept_positions=lambda sizes: sizes.slots,
    load_rules=_RULES,
    load=_load,
    check_layers=check_shared_cache,
    reads_target_cache=True,
)
