"""The entry for ordinary draft models in the table of drafters."""

from __future__ import annotations

from typing import TYPE_CHECKING

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.kind import SPARE_POSITIONS, DrafterKind, DrafterSizes
from eagle3_gguf.drafters.protocol import Drafter
from eagle3_gguf.drafters.stepping import WholeTextDrafter, context_sizes

if TYPE_CHECKING:
    from eagle3_gguf.llama.model import LlamaModel
    from eagle3_gguf.llama.target_context import TargetContext

_USES_THE_TARGETS_KV_CACHE = "gemma4-assistant"
_MIN_CONTEXT = 2 * SPARE_POSITIONS


def _check(target: TargetFacts, header: GgufHeader) -> None:
    if header.architecture == _USES_THE_TARGETS_KV_CACHE:
        raise Eagle3Error(f"{header.name} is a Gemma 4 assistant, which is not supported. Leave -md out.")
    if header.count("context_length") < _MIN_CONTEXT:
        raise Eagle3Error(f"{header.name} reads under {_MIN_CONTEXT} tokens. Give another model as -md.")
    target.check_same_words(TargetFacts.from_header(header))


def _make(model: LlamaModel, target: TargetContext, sizes: DrafterSizes) -> Drafter:
    from eagle3_gguf.drafters.small_model.context import SmallModelContext  # This loads llama.cpp.

    model.require_text_generation("-md")
    sizes = sizes if model.can_roll_back else sizes._replace(width=1)
    context = SmallModelContext(model, target, **context_sizes(sizes))
    # A model with learned positions has none past its trained length, and llama.cpp would abort there.
    window = min(sizes.window, model.trained_context - SPARE_POSITIONS)
    return WholeTextDrafter(context, width=sizes.width, window=window)


SMALL_MODEL: DrafterKind[LlamaModel] = DrafterKind(
    recognises=lambda *_: True,
    check=_check,
    taps=lambda _: [],
    make=_make,
    spec_type=lambda _: "draft-simple",
)
