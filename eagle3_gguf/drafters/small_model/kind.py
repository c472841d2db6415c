"""The entry for ordinary draft models in the table of drafters."""

from __future__ import annotations

from typing import TYPE_CHECKING

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts, header_tokens
from eagle3_gguf.drafters.kind import SPARE_POSITIONS, DrafterKind, DrafterSizes
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.drafters.small_model.alignment import SameTokens

if TYPE_CHECKING:
    from eagle3_gguf.llama.model import LlamaModel
    from eagle3_gguf.llama.target_context import TargetContext

_MIN_CONTEXT = 2 * SPARE_POSITIONS
_TOKENS_FOR_ONE = 2  # The window allows for a vocabulary that needs this many tokens for one of the target's.
_WINDOW = 2048


def _check(target: TargetFacts, header: GgufHeader) -> None:
    if header.count("context_length") < _MIN_CONTEXT:
        raise Eagle3Error(
            f"{header.name} has a context length under {_MIN_CONTEXT} tokens. Give another model as -md."
        )
    header_tokens(header)  # This refuses a file with no tokenizer.


def _make(model: LlamaModel, target: TargetContext, sizes: DrafterSizes) -> Drafter:
    # These load llama.cpp.
    from eagle3_gguf.drafters.small_model.byte_alignment import ByteAlignment
    from eagle3_gguf.drafters.small_model.context import SmallModelContext
    from eagle3_gguf.drafters.small_model.drafter import SmallModelDrafter

    model.require_text_generation("-md")
    is_same = _has_same_vocabulary(target.model.header, model.header)
    width = sizes.width if model.can_roll_back else 1
    # A model with learned positions has none past its trained length, and llama.cpp would abort there.
    window = min(sizes.window, model.trained_context - SPARE_POSITIONS)
    window = min(window, sizes.positions * (1 if is_same else _TOKENS_FOR_ONE))
    context = SmallModelContext(
        model,
        target,
        cells=sizes.slots * (window + width * 2 * SPARE_POSITIONS),
        lanes=sizes.slots * width,
        batch_size=max(sizes.batch_size, sizes.slots * width),
        threads=sizes.threads,
        guessed_tokens=(target.model if is_same else model).vocabulary_size,
    )
    alignment = SameTokens() if is_same else ByteAlignment(target.model, model)
    return SmallModelDrafter(context, alignment, width=width, window=window)


def _has_same_vocabulary(target: GgufHeader, drafter: GgufHeader) -> bool:
    return TargetFacts.from_header(target).first_different_token(TargetFacts.from_header(drafter)) is None


SMALL_MODEL: DrafterKind[LlamaModel] = DrafterKind(
    recognises=lambda *_: True,
    check=_check,
    taps=lambda _: [],
    make=_make,
    spec_type=lambda _: "draft-simple",
    suits_llama_server=_has_same_vocabulary,
    window=lambda model: min(model.trained_context, _WINDOW),
)
