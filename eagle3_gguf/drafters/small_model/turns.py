"""Rewrites a conversation from the target's chat template into the small model's."""

import re
from contextlib import suppress
from os.path import commonprefix

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.drafters.small_model.vocabulary import Vocabulary
from eagle3_gguf.llama.chat_template import template_of

_CONTENT = "eagle3-content"
_START, _END = "start", "end"
_CONVERSATIONS = (("user",), ("system", "user", "assistant", "user"))

# A separator is the markup between two messages, and is known by their roles.
_Roles = tuple[str, str]


def _separators(vocabulary: Vocabulary) -> list[tuple[_Roles, bytes]]:
    """Returns the markup that a model's template puts around messages, as the model's tokens spell it."""
    template = template_of(vocabulary.model, vocabulary.model.chat_template)
    separators: list[tuple[_Roles, bytes]] = []
    for thinking in (False, True):
        for roles in _CONVERSATIONS:
            with suppress(Eagle3Error):  # A template may refuse a role, and then it has no such separator.
                messages = [{"role": role, "content": _CONTENT} for role in roles]
                prompt = template.render(messages, {"enable_thinking": thinking})
                tokens = vocabulary.tokenize(prompt)
                parts = vocabulary.spell(without_bos(vocabulary, tokens)).split(_CONTENT.encode())
                if len(parts) == len(roles) + 1:
                    separators += zip(zip((_START, *roles), (*roles, _END), strict=True), parts, strict=True)
    return separators


def without_bos(vocabulary: Vocabulary, tokens: list[int]) -> list[int]:
    """Drops the BOS token that a model's tokenizer puts before every text."""
    model = vocabulary.model
    return tokens[1:] if model.adds_bos and tokens[:1] == [model.bos] else tokens


def _end_of_turn(vocabulary: Vocabulary, separators: list[tuple[_Roles, bytes]]) -> int:
    """Returns the token with which a model ends an answer."""
    tokens = vocabulary.split_once(dict(separators).get(("assistant", "user"), b""))
    return next(filter(vocabulary.model.ends_answer, tokens), max(vocabulary.model.eos, 0))


class TurnMarkup:
    """Replaces each piece of the target's markup with the piece that has its job in the small model's.

    Markup that only the target has, such as that of tool calls and reasoning, stays as text.
    """

    def __init__(self, target: Vocabulary, drafter: Vocabulary) -> None:
        theirs, ours = _separators(target), _separators(drafter)
        own = dict(reversed(ours))  # The first of each is the one with no reasoning.
        self.end_of_turn = _end_of_turn(target, theirs)
        # With no system message a template may write its own, whose start is that of any other.
        openings = [text for (before, _), text in theirs if before == _START]
        theirs.append(((_START, "system"), commonprefix(openings) or b""))  # noqa: RUF071
        pairs = [
            (roles_around[0] == _START, text, own[roles_around])
            for roles_around, text in theirs
            if roles_around in own
        ]
        pairs.append((False, target.pieces[self.end_of_turn], drafter.pieces[_end_of_turn(drafter, ours)]))
        # Plain white space, as between a system text and the message that it was put into, is not markup.
        self._openings = {old: new for is_first, old, new in reversed(pairs) if is_first and old.strip()}
        self._others = {old: new for is_first, old, new in reversed(pairs) if not is_first and old.strip()}
        longest_first = sorted(self._others, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)) or b"(?!)")

    def rewrite(self, text: bytes, *, is_start: bool) -> bytes:
        """Returns part of a conversation as the small model would have been given it."""
        opening = max(filter(text.startswith, self._openings), key=len, default=b"") if is_start else b""
        rest = self._pattern.sub(lambda found: self._others[found[0]], text[len(opening) :])
        return self._openings.get(opening, b"") + rest
