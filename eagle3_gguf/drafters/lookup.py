"""Prompt lookup finds where the end of the text has occurred before, and so what may come next."""

from collections.abc import Iterable

_START = 0

# A match is a state of the automaton, and the number of tokens that led there.
Match = tuple[int, int]
NO_MATCH = (_START, 0)


class Lookup:
    """A suffix automaton over one sequence. Adding a token takes constant time on average.

    A state stands for the substrings that end at the same places.
    """

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.tokens: list[int] = []
        self._moves: list[dict[int, int]] = [{}]
        self._links = [-1]  # the state of the longest suffix that ends at more places
        self._lengths = [0]  # the length of each state's longest substring
        self._ends = [0]  # one of those places, and a recent one where that is cheap to know
        self._whole = _START
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        moves, links, lengths, ends = self._moves, self._links, self._lengths, self._ends
        for token in tokens:
            state, self._whole = self._whole, len(moves)
            if state != _START:
                ends[links[state]] = len(self.tokens)
            self.tokens.append(token)
            self._add_state({}, _START, len(self.tokens), len(self.tokens))
            while state >= 0 and token not in moves[state]:
                moves[state][token] = self._whole
                state = links[state]
            if state < 0:
                continue
            known = moves[state][token]
            if lengths[known] > lengths[state] + 1:
                # Only its shorter substrings end here as well, so they become a state of their own.
                shorter = len(moves)
                self._add_state(moves[known].copy(), links[known], lengths[state] + 1, ends[known])
                while state >= 0 and moves[state].get(token) == known:
                    moves[state][token] = shorter
                    state = links[state]
                links[known] = known = shorter
            links[self._whole] = known

    def _add_state(self, moves: dict[int, int], link: int, length: int, end: int) -> None:
        self._moves.append(moves)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)

    def match(self) -> Match:
        """Returns the longest suffix of the text that also occurs earlier."""
        state = max(self._links[self._whole], _START)
        return state, self._lengths[state]

    def follow(self, match: Match, token: int) -> Match:
        """Returns the match that there would be if the matched text went on with `token`."""
        state, length = match
        while state != _START and token not in self._moves[state]:
            state = self._links[state]
            length = min(length, self._lengths[state])  # A match may be older than the text's last tokens.
        if token not in self._moves[state]:
            return NO_MATCH
        state = self._moves[state][token]
        if state == self._whole:  # Nothing has come after that yet.
            return self.match()
        return state, length + 1

    def guess(self, match: Match) -> tuple[int, int] | None:
        """Returns a token that has followed the match, and how many different tokens have."""
        state = match[0]
        return None if state == _START else (self.tokens[self._ends[state]], len(self._moves[state]))
