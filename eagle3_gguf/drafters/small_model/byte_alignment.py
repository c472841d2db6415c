"""Turns a small model's guesses into the tokens of a target with another vocabulary, by way of their bytes.

The two vocabularies cut a text in different places, which matters in two ways:

- The target's last token may end inside the token that the small model would have chosen. So the guesses from
  a few tokens earlier count too, if they run past the end of the text. This is token healing.
- The target's next token may span several of the small model's. So a guess that such a token is likely to
  start with is followed further, before the target's tokenizer is asked which token it is.
"""

import math
from collections import defaultdict
from functools import cached_property
from heapq import nlargest
from typing import NamedTuple

from eagle3_gguf.drafters.small_model.alignment import Prediction, TextEnd, Transcript
from eagle3_gguf.drafters.small_model.boundaries import TokenBoundaries
from eagle3_gguf.drafters.small_model.branches import Branches, Node
from eagle3_gguf.drafters.small_model.transcript import ByteTranscript
from eagle3_gguf.drafters.small_model.turns import TurnMarkup
from eagle3_gguf.drafters.small_model.vocabulary import Vocabulary, starts_a_word
from eagle3_gguf.llama.guess_picker import MAX_GUESSES
from eagle3_gguf.llama.model import LlamaModel

_RETOKENIZED = 3  # A draft may change how this many of the small model's tokens before it are cut.
_LOOKED_BACK = 3
_TINY = 1e-5
_NEGLIGIBLE = 0.01
_WORTH_A_PASS = 0.1  # A pass must be expected to move this much probability to a longer token.
# A text is foreign if this many of its latest tokens are neither ASCII nor in the small model's vocabulary.
_FOREIGN_TOKENS, _SAMPLED_TOKENS = 12, 32


class _Continuation(NamedTuple):
    """Some bytes that may follow the text, and the small model's token that ends them."""

    probability: float
    parent: Node
    token: int
    text: bytes


class ByteAlignment:
    """The `Alignment` of a model with a vocabulary of its own. Its tables are made when first needed."""

    needs_logits = True

    def __init__(self, target: LlamaModel, drafter: LlamaModel) -> None:
        self._models = target, drafter

    @cached_property
    def _target(self) -> Vocabulary:
        return Vocabulary(self._models[0])

    @cached_property
    def _drafter(self) -> Vocabulary:
        return Vocabulary(self._models[1])

    @cached_property
    def _markup(self) -> TurnMarkup:
        return TurnMarkup(self._target, self._drafter)

    @cached_property
    def _endings(self) -> set[int]:
        return set(self._drafter.model.ending_tokens)

    @cached_property
    def _boundaries(self) -> TokenBoundaries:
        return TokenBoundaries(self._target, self._drafter)

    def new_transcript(self) -> Transcript:
        return ByteTranscript(self._target, self._drafter, self._markup, self._boundaries)

    def is_foreign(self, text: list[int]) -> bool:
        pieces, known = self._target.pieces, self._drafter.token_of
        latest = [pieces[token] for token in text[-_SAMPLED_TOKENS:]]
        return sum([not piece.isascii() and piece not in known for piece in latest]) >= _FOREIGN_TOKENS

    def after(self, branches: Branches, place: TextEnd, token: int) -> TextEnd:
        node, text, pieces = place.node, self._target.pieces[token], self._drafter.pieces
        for _ in range(_RETOKENIZED):
            if node.length <= 1 or starts_a_word(pieces[node.token], text):
                break
            node, text = node.parent, pieces[node.token] + text
        return TextEnd(branches.follow(node, self._drafter.split_unfinished(text)), token)

    def predict(self, branches: Branches, place: TextEnd) -> Prediction:
        pieces, extension_chance = self._drafter.pieces, self._boundaries.extension_chance
        scores: dict[int, float] = defaultdict(float)
        wanted: list[tuple[float, Node]] = []
        pending, possible = self._healed_endings(branches, place.node), 1.0
        while pending:
            probability, parent, token, text = pending.pop()
            at_stake = probability * extension_chance(text) if text else probability
            node = branches.child(parent, token) if at_stake >= _NEGLIGIBLE else None
            if node and node.guesses:
                for token, part in [(token, probability * share) for token, share in node.guesses]:
                    piece, is_ending = pieces[token], token in self._endings
                    if not piece or (text and (is_ending or starts_a_word(text, piece))):
                        continue  # The target's token ends with `text`, which keeps this probability.
                    probability -= part
                    if is_ending:
                        scores[self._markup.end_of_turn] += part
                    elif not text and self._would_have_joined(place.token, piece):
                        possible -= part
                    else:
                        pending.append(_Continuation(part, node, token, text + piece))
            elif node and at_stake >= _WORTH_A_PASS:
                wanted.append((at_stake, node))
            if text and (first := self._first_token(text)) is not None:
                scores[first] += probability
        best = nlargest(MAX_GUESSES, scores, key=scores.__getitem__)
        guesses = [(token, scores[token] / max(possible, scores[token], _NEGLIGIBLE)) for token in best]
        return Prediction(guesses, [node for _, node in sorted(wanted, key=lambda each: -each[0])])

    def _healed_endings(self, branches: Branches, end: Node) -> list[_Continuation]:
        """Returns the ways in which the small model may have written the end of the text, summing to 1.

        In some its last token ends where the text does, and in the others that token runs on past the text.
        """
        pieces, node, text = self._drafter.pieces, end, b""
        usual: dict[Node, int] = {}  # for each of the last few nodes, the token that the tokenizer put next
        while len(usual) < _LOOKED_BACK and node.parent.logits is not None and not starts_a_word(b"", text):
            usual[node.parent], node, text = node.token, node.parent, pieces[node.token] + text
        starts, pending = [], [(1.0, node, text)]
        while pending:
            probability, node, text = pending.pop()
            if (logits := node.logits) is None or not node.guesses:
                continue
            best, share = node.guesses[0]
            peak = logits.item(best)
            within = {token for token, _ in node.guesses if pieces[token] and text.startswith(pieces[token])}
            within |= {usual[node]} if node in usual else set()
            # A rival of the usual last token must be nearly as likely. Earlier ones compete with a product.
            is_last = node is end.parent
            least = logits.item(end.token) + math.log(_NEGLIGIBLE) if is_last else peak + math.log(_TINY)
            for token in (*within, *self._boundaries.healing_tokens(text, logits, least)):
                part, piece = probability * share * math.exp(logits.item(token) - peak), pieces[token]
                if len(piece) < len(text):
                    pending.append((part, branches.child(node, token), text[len(piece) :]))
                else:
                    starts.append(_Continuation(part, node, token, piece[len(text) :]))
        if not (total := sum(start.probability for start in starts)) > 0:
            return [_Continuation(1.0, end.parent, end.token, b"")]
        return [start._replace(probability=start.probability / total) for start in starts]

    def _would_have_joined(self, token: int, piece: bytes) -> bool:
        """Returns whether the target would have written one of its tokens and the next bytes as one."""
        joined = self._target.pieces[token] + piece
        return joined in self._target.token_of and self._first_token(joined) != token

    def _first_token(self, text: bytes) -> int | None:
        return next(iter(self._target.split_unfinished(text)), None)
