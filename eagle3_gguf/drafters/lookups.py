"""Looks up the end of a sequence in its own text and in other texts at once."""

from collections.abc import Sequence

from eagle3_gguf.drafters.lookup import NO_MATCH, Lookup, Match

_MIN_OTHER_MATCH = 3  # in tokens; a shorter match in another text is mostly chance
_MAX_SEARCHED = 128  # Only this many of a prompt's last tokens are looked up in the other texts.

Matches = tuple[Match, ...]  # one for each text, starting with the sequence's own


class Lookups:
    """A sequence's own `Lookup`, and those of other texts. The text with the longest match makes the guess.

    The other texts may still grow, as those of running sequences do.
    """

    def __init__(self, own: Lookup, others: Sequence[Lookup] = ()) -> None:
        self.own, self._others, self._texts = own, others, (own, *others)
        self.no_matches: Matches = (NO_MATCH,) * len(self._texts)
        self._in_others = list(self.no_matches[1:])

    def extend(self, tokens: list[int]) -> None:
        self.own.extend(tokens)
        for index, text in enumerate(self._others):
            match = self._in_others[index] if len(tokens) <= _MAX_SEARCHED else NO_MATCH
            for token in tokens[-_MAX_SEARCHED:]:
                match = text.follow(match, token)
            self._in_others[index] = match

    def match(self) -> Matches:
        """Returns where the end of the sequence occurs in each text."""
        return (self.own.match(), *self._in_others)

    def follow(self, matches: Matches, token: int) -> Matches:
        """Returns the matches that there would be if the matched text went on with `token`."""
        return tuple([text.follow(match, token) for text, match in zip(self._texts, matches, strict=True)])

    def guess(self, matches: Matches) -> tuple[int, int, int] | None:
        """Returns a token that has followed the longest match, how many tokens have, and its length."""
        best, longest = 0, max(matches[0][1], _MIN_OTHER_MATCH - 1)
        for index, (_, length) in enumerate(matches):
            if length > longest:
                best, longest = index, length
        guess = self._texts[best].guess(matches[best])
        return guess and (*guess, matches[best][1])


class SlotTexts:
    """Remembers the latest text of each slot of the prompt cache, for later sequences to look up."""

    def __init__(self) -> None:
        self._by_slot: dict[int, Lookup] = {}  # the oldest first

    def open(self, slot: int, hints: list[int], *, cache_prompt: bool) -> Lookups:
        """Returns the lookups of a slot's new sequence. They include the slot's previous text.

        Without `cache_prompt`, a sequence neither looks up the others, nor is looked up by them.
        """
        own, others = Lookup(), [Lookup(hints)] if hints else []
        if cache_prompt:
            others += reversed(self._by_slot.values())
        self._by_slot.pop(slot, None)
        if cache_prompt:
            self._by_slot[slot] = own
        return Lookups(own, others)
