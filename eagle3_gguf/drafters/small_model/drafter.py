"""An ordinary model as a drafter. It needs the target's vocabulary, and nothing else of it."""

from dataclasses import replace
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.drafters.kind import SPARE_POSITIONS, DrafterKind, DrafterSizes
from eagle3_gguf.drafters.stepping import WholeTextDrafter, context_sizes
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.draft_context import LlamaDraftContext
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext

_SHARES_THE_CACHE = "gemma4-assistant"
_SHORTEST_CONTEXT = 2 * SPARE_POSITIONS


def _check(target: TargetFacts, header: GgufHeader) -> None:
    if header.architecture == _SHARES_THE_CACHE:
        raise Eagle3Error(f"{header.name} is a Gemma 4 assistant, which is not supported. Leave -md out.")
    if header.count("context_length") < _SHORTEST_CONTEXT:
        raise Eagle3Error(f"{header.name} reads under {_SHORTEST_CONTEXT} tokens. Give another model as -md.")
    target.check_same_words(TargetFacts.from_header(header))


class _ModelContext(LlamaDraftContext):
    """A recurrent model can return to the one state that it last held, and no other."""

    def __init__(self, model: LlamaModel, target: TargetContext, **sizes: int) -> None:
        self._held: dict[int, tuple[int, Any]] = {}  # by lane, with its length
        super().__init__(model, target, **sizes)

    def decode(self, batch: Batch, states: Rows) -> None:
        if max(batch.tokens) >= (size := self.model.vocabulary_size):  # special ones that only the target has
            batch = replace(batch, tokens=[token if token < size else 0 for token in batch.tokens])
        super().decode(batch, states)

    def hold(self, lane: int) -> None:
        if not self.can_roll_back:
            self._held[lane] = self.cached(lane), self.save_state(lane)

    def truncate(self, lane: int, length: int) -> None:
        held, state = self._held.pop(lane, (-1, None))
        if held == length < self.cached(lane):
            self.restore_state(lane, state)
        super().truncate(lane, length)


def _make(
    model: LlamaModel, target: TargetContext, sizes: DrafterSizes
) -> WholeTextDrafter[LlamaDraftContext]:
    model.require_text_generation("-md")
    sizes = sizes if model.can_roll_back else sizes._replace(width=1)
    context = _ModelContext(model, target, **context_sizes(sizes))
    # A model with learned positions has no others, and llama.cpp would abort.
    window = min(sizes.window, model.trained_context - SPARE_POSITIONS)
    return WholeTextDrafter(context, width=sizes.width, window=window)


KIND = DrafterKind(
    recognises=lambda *_: True,
    check=_check,
    taps=lambda _: [],
    make=_make,
    spec_type=lambda _: "draft-simple",
)
