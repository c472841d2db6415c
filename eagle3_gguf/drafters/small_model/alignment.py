"""The interface between the target's tokens and a small model's, and the case where they are the same."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from eagle3_gguf.drafters.protocol import Guesses
from eagle3_gguf.drafters.small_model.branches import Branches, Node


class TextEnd(NamedTuple):
    """The end of a text, in both vocabularies."""

    node: Node  # the last of the small model's tokens
    token: int  # the last of the target's


class Prediction(NamedTuple):
    """The guesses for the target's next token, as far as they can be made with no further pass."""

    guesses: Guesses  # This is empty if nothing can be said yet.
    wanted: list[Node]  # the nodes that are worth decoding to improve them, the most useful first


class Transcript(Protocol):
    """One slot's text in the small model's tokens."""

    tokens: list[int]

    def update(self, text: list[int], unchanged: int) -> int:
        """Follows the target's text, whose first `unchanged` tokens are as in the last call.

        Returns how many of its own tokens are sure to be as they were.
        """

    def copy(self) -> "Transcript": ...


class Alignment(Protocol):
    """Translates the target's tokens into the small model's, and the small model's guesses back."""

    needs_logits: bool  # whether `predict` reads the logits of nodes, besides their guesses

    def new_transcript(self) -> Transcript: ...

    def is_foreign(self, text: list[int]) -> bool:
        """Returns whether the target's text ends in a script that the small model must spell out in bytes."""

    def after(self, branches: Branches, place: TextEnd, token: int) -> TextEnd:
        """Returns the end of the text after one more of the target's tokens."""

    def predict(self, branches: Branches, place: TextEnd) -> Prediction: ...


class _Copy:
    """The `Transcript` of a model that has the target's vocabulary."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.tokens = list(tokens)

    def copy(self) -> Transcript:
        return _Copy(self.tokens)

    def update(self, text: list[int], unchanged: int) -> int:
        self.tokens[unchanged:] = text[unchanged:]
        return unchanged


class SameTokens:
    """The `Alignment` of a model that has the target's vocabulary."""

    needs_logits = False

    def new_transcript(self) -> Transcript:
        return _Copy()

    def is_foreign(self, text: list[int]) -> bool:
        return False

    def after(self, branches: Branches, place: TextEnd, token: int) -> TextEnd:
        return TextEnd(branches.child(place.node, token), token)

    def predict(self, branches: Branches, place: TextEnd) -> Prediction:
        guesses = place.node.guesses
        return Prediction(guesses, []) if guesses else Prediction([], [place.node])
