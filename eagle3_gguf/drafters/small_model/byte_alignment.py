"""Turns a small model's guesses into the tokens of a target with another vocabulary, by way of their bytes.

The two vocabularies cut a text in different places, which matters in two ways:

- The target's last token may end inside the token that the small model would have chosen. So the guesses from
  a few tokens earlier count too, if they run past the end of the text.
- The target's next token may span several of the small model's. So a guess that such a token is likely to
  start with is followed further, before it is given a name.
"""

import math
from collections import defaultdict
from functools import cached_property
from heapq import nlargest
from typing import NamedTuple

from eagle3_gguf.drafters.small_model.alignment import Outlook, Place, Transcript
from eagle3_gguf.drafters.small_model.branches import Branches, Node
from eagle3_gguf.drafters.small_model.seams import Seams
from eagle3_gguf.drafters.small_model.transcript import ByteTranscript
from eagle3_gguf.drafters.small_model.turns import TurnMarkup
from eagle3_gguf.drafters.small_model.vocabulary import Vocabulary, starts_a_word
from eagle3_gguf.llama.guess_picker import MAX_GUESSES
from eagle3_gguf.llama.model import LlamaModel

_RETOKENIZED = 3  # A draft may change how this many of the small model's tokens before it are cut.
_LOOKED_BACK = 3
_OVERHANGS = 4  # the most tokens that are considered, at each of those places
_TINY = 1e-12
_NEGLIGIBLE = 0.01
_WORTH_A_PASS = 0.1  # A pass must be expected to move this much probability to a longer token.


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
    def _seams(self) -> Seams:
        return Seams(self._target, self._drafter)

    def new_transcript(self) -> Transcript:
        return ByteTranscript(self._target, self._drafter, self._markup)

    def after(self, branches: Branches, place: Place, token: int) -> Place:
        node, text, pieces = place.node, self._target.pieces[token], self._drafter.pieces
        for _ in range(_RETOKENIZED):
            if node.length <= 1 or starts_a_word(pieces[node.token], text):
                break
            node, text = node.parent, pieces[node.token] + text
        return Place(branches.follow(node, self._drafter.split_unfinished(text)), token)

    def outlook(self, branches: Branches, place: Place) -> Outlook:
        pieces, token_of, goes_on = self._drafter.pieces, self._target.token_of, self._seams.goes_on
        last = self._target.pieces[place.token]
        scores: dict[int, float] = defaultdict(float)
        wanted: list[tuple[float, Node]] = []
        pending, total = self._starts(place), 1.0
        while pending:
            probability, parent, token, text = pending.pop()
            at_stake = probability * goes_on(text) if text else probability
            node = branches.child(parent, token) if text and at_stake >= _NEGLIGIBLE else place.node
            if at_stake >= _NEGLIGIBLE and node.guesses:
                for token, part in [(token, probability * share) for token, share in node.guesses]:
                    piece = pieces[token]
                    if not text and token in self._endings:
                        scores[self._markup.end_of_turn] += part
                    elif (
                        not text
                        and last + piece in token_of
                        and self._first_token(last + piece) != place.token
                    ):
                        total -= part  # The target would have written the two as one token.
                    elif piece and token not in self._endings and not (text and starts_a_word(text, piece)):
                        pending.append(_Continuation(part, node, token, text + piece))
                    else:
                        continue
                    probability -= part
            elif at_stake >= _WORTH_A_PASS:
                wanted.append((at_stake, node))
            if text and (first := self._first_token(text)) is not None:
                scores[first] += probability
        ranked = sorted(scores.items(), key=lambda guess: -guess[1])[:MAX_GUESSES]
        wanted.sort(key=lambda each: -each[0])
        guesses = [(token, score / max(total, score, _NEGLIGIBLE)) for token, score in ranked]
        return Outlook(guesses, [node for _, node in wanted])

    def _starts(self, place: Place) -> list[_Continuation]:
        """Returns the ways in which the small model may have written the end of the text, summing to 1.

        One ends where the text does. In the others, its last token runs on past the text.
        """
        node, end, pieces = place.node, b"", self._drafter.pieces
        starts = [_Continuation(1.0, node.parent, node.token, b"")]
        scale = 1.0  # the probability of the tokens from `node` on
        for _ in range(_LOOKED_BACK):
            if (logits := node.parent.logits) is None or not node.parent.guesses:
                break
            best, probability = node.parent.guesses[0]
            end, peak = pieces[node.token] + end, logits[best]
            scale *= max(probability * math.exp(logits[node.token] - peak), _TINY)
            node = node.parent
            for token in nlargest(_OVERHANGS, self._seams.overhangs(end), key=logits.__getitem__):
                share = probability * math.exp(logits[token] - peak) / scale
                starts.append(_Continuation(share, node, token, pieces[token][len(end) :]))
            if starts_a_word(b"", end):
                break
        total = sum(start.probability for start in starts)
        return [start._replace(probability=start.probability / total) for start in starts]

    def _first_token(self, text: bytes) -> int | None:
        return next(iter(self._target.split_unfinished(text)), None)
