"""Separates the reasoning from the answer in the pieces that `Engine` yields."""

from collections.abc import Generator, Iterable
from dataclasses import replace
from functools import cached_property

from eagle3_gguf.results import Piece
from eagle3_gguf.text.answer_parser import AnswerParser
from eagle3_gguf.text.answer_reader import Event
from eagle3_gguf.text.prompter import Prompter
from eagle3_gguf.text.reasoning import THINK, Reasoning, ReasoningTags, tags_of_template

_PROMPT_END = 64  # A tag that ends a prompt lies within this many of its last tokens.


def _text_of(events: list[Event], kind: str) -> str:
    return "".join(event.text for event in events if event.kind == kind)


class ReasoningSeparator:
    """Finds reasoning by the tags of one chat template, with the server's parser."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter

    @cached_property
    def tags(self) -> ReasoningTags | None:
        return tags_of_template(self._prompter.template)

    @cached_property
    def markers(self) -> dict[int, bytes]:
        """The bytes of the control tokens in the tags. The answer must print them, for the parser to see."""
        return self._prompter.control_tokens_in((self.tags or THINK).markup())

    def separate(
        self, pieces: Iterable[Piece], prompt: list[int], continued: str
    ) -> Generator[Piece, None, None]:
        """Yields each piece with its reasoning moved out of `text`.

        `continued` is the start of the answer, if the prompt ends with one.
        """
        end = self._prompter.detokenize(prompt[-_PROMPT_END:])
        parser = AnswerParser(Reasoning.after(end, continued, self.tags, inline=False))
        texts, thoughts = [], []
        for piece in pieces:
            split, result = piece.drafted_characters, piece.result
            drafted = parser.feed(piece.text[:split])
            events = drafted + parser.feed(piece.text[split:], last=result is not None)
            texts.append(_text_of(events, "content"))
            thoughts.append(_text_of(events, "reasoning_content"))
            yield replace(
                piece,
                text=texts[-1],
                reasoning=thoughts[-1],
                drafted_characters=len(_text_of(drafted, "content")),
                result=result and replace(result, text="".join(texts), reasoning="".join(thoughts)),
            )
