"""Follows the target's text in another vocabulary, and tokenizes only its end again as it grows."""

from eagle3_gguf.drafters.small_model.boundaries import TokenBoundaries
from eagle3_gguf.drafters.small_model.turns import TurnMarkup, without_bos
from eagle3_gguf.drafters.small_model.vocabulary import Vocabulary, is_continuation

# A boundary between two tokens is taken as final once this many bytes follow it.
_SETTLED_AFTER = 16
# Without a boundary in common, as after a tokenizer that changes the text, it settles after this many tokens.
_MAX_UNSETTLED = 64


class ByteTranscript:
    """The `Transcript` of a model with a vocabulary of its own."""

    def __init__(
        self, target: Vocabulary, drafter: Vocabulary, markup: TurnMarkup, boundaries: TokenBoundaries
    ) -> None:
        self._target, self._drafter, self._markup, self._boundaries = target, drafter, markup, boundaries
        self.tokens: list[int] = []
        # Each of these is a place where both vocabularies end a token, as the number of tokens in each. The
        # third number counts the target's tokens that were known when the place was taken as final.
        self._settled = [(0, 0, 0)]

    def copy(self) -> "ByteTranscript":
        other = ByteTranscript(self._target, self._drafter, self._markup, self._boundaries)
        other.tokens, other._settled = list(self.tokens), list(self._settled)
        return other

    def update(self, text: list[int], unchanged: int) -> int:
        while self._settled[-1][2] > unchanged:
            self._settled.pop()
        self._boundaries.note_used(text[unchanged:])
        start, kept, _ = self._settled[-1]
        theirs = text[start:] if start else without_bos(self._target, text)
        rewritten = self._markup.rewrite(self._target.spell(theirs), is_start=not start)
        ours, model = self._drafter.split_unfinished(rewritten, once=True), self._drafter.model
        # A model can only guess after a token, so even an empty text gets one.
        first = [max(model.bos, 0)] if not start and (model.adds_bos or not ours) else []
        self.tokens[kept:] = first + ours
        if unsettled := self._unsettled(theirs, ours):
            self._settled.append((len(text) - unsettled[0], len(self.tokens) - unsettled[1], len(text)))
        return kept

    def _unsettled(self, theirs: list[int], ours: list[int]) -> tuple[int, int] | None:
        """Returns how many tokens of each list follow their last final boundary, or None if there is none."""
        their_end = our_end = b""
        their_count = our_count = 0
        while their_end.endswith(our_end) or our_end.endswith(their_end):
            if their_end == our_end and len(our_end) >= _SETTLED_AFTER and not is_continuation(our_end[0]):
                return their_count, our_count
            if len(their_end) <= len(our_end) and their_count < len(theirs) - 1:
                their_count += 1
                their_end = self._target.pieces[theirs[-their_count]] + their_end
            elif len(our_end) < len(their_end) and our_count < len(ours) - 1:
                our_count += 1
                our_end = self._drafter.pieces[ours[-our_count]] + our_end
            else:
                break
        return (0, 0) if len(theirs) > _MAX_UNSETTLED else None
