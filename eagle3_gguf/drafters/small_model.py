"""An ordinary model as a drafter. It needs the target's vocabulary, and nothing else of it."""

from dataclasses import replace
from typing import Any

from gguf import TokenType

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.gguf_header import GgufHeader
from eagle3_convert.target_facts import TargetFacts
from eagle3_gguf.drafters.kind import Kind, Sizes
from eagle3_gguf.drafters.stepping import WholeTextDrafter, context_sizes
from eagle3_gguf.llama.batch import Batch, Rows
from eagle3_gguf.llama.context import TargetContext
from eagle3_gguf.llama.draft_context import DraftContext
from eagle3_gguf.llama.model import Model

_SHARES_THE_CACHE = "gemma4-assistant"


def _words(facts: TargetFacts) -> dict[int, bytes]:
    """The tokens of text. Sizes of one family differ in their padding and in a few special tokens."""
    types = facts.tokenizer.get("tokenizer.ggml.token_type")
    kinds = types.value if types and isinstance(types.value, list) else []
    special = {id for id, kind in enumerate(kinds) if kind not in (TokenType.NORMAL, TokenType.BYTE)}
    return {id: token for id, token in enumerate(facts.tokens) if id not in special}


def _check(target: TargetFacts, header: GgufHeader) -> None:
    if header.architecture == _SHARES_THE_CACHE:
        raise Eagle3Error(f"{header.name} is a Gemma 4 assistant, which is not supported. Leave -md out.")
    own = TargetFacts.from_header(header)
    for one, other in ((target, own), (own, target)):
        tokens = other.tokens
        if (
            id := next((id for id, word in _words(one).items() if tokens[id : id + 1] != [word]), None)
        ) is not None:
            raise Eagle3Error(
                f"{header.name} cannot draft for {target.name}: their vocabularies differ, first at token "
                f"{id}. Give a smaller model of the same family as -md."
            )


class _ModelContext(DraftContext):
    """A recurrent model can return to the one state that it last held, and no other."""

    def __init__(self, model: Model, target: TargetContext, **sizes: int) -> None:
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


def _make(model: Model, target: TargetContext, sizes: Sizes) -> WholeTextDrafter[DraftContext]:
    model.require_text_generation("-md")
    sizes = sizes if model.can_roll_back else sizes._replace(width=1)
    context = _ModelContext(model, target, **context_sizes(sizes))
    return WholeTextDrafter(context, width=sizes.width, window=sizes.window)


KIND = Kind(
    "draft model",
    recognises=lambda *_: True,
    check=_check,
    taps=lambda _: [],
    make=_make,
    spec_type=lambda _: "draft-simple",
)
