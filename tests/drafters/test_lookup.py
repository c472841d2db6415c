"""The lookup's suffix automaton agrees with searching the text by brute force."""

import numpy as np
import pytest

from eagle3_gguf.drafters.lookup import Lookup


def longest_match(text, ending):
    """The longest suffix of `ending` that has something after it in `text`, and all that does."""
    for length in range(min(len(ending), len(text) - 1), 0, -1):
        after = {
            text[end] for end in range(length, len(text)) if text[end - length : end] == ending[-length:]
        }
        if after:
            return length, after
    return 0, set()


def assert_agrees(lookup, match, text, ending):
    length, after = longest_match(text, ending)
    assert match[1] == length
    if after:
        token, rivals = lookup.guess(match)
        assert token in after
        assert rivals == len(after)
    else:
        assert lookup.guess(match) is None


@pytest.mark.parametrize("seed", range(60))
def test_matches_are_the_longest_and_guesses_have_followed_them(seed):
    random = np.random.default_rng(seed)
    alphabet, lookup, text = random.choice([1, 2, 3, 8, 40]), Lookup(), []
    while len(text) < 70:
        start = random.integers(len(text) + 1)
        new = text[start : start + 6] if random.random() < 0.3 else random.integers(alphabet, size=2).tolist()
        lookup.extend(new)
        text += new
        match, ending = lookup.match(), list(text)
        assert_agrees(lookup, match, text, ending)
        for token in random.integers(alphabet + 1, size=4).tolist():
            match = lookup.follow(match, token)
            assert_agrees(lookup, match, text, ending := [*ending, token])


def continuation(text, count):
    lookup = Lookup(text.encode())
    match, tokens = lookup.match(), []
    while len(tokens) < count and (guess := lookup.guess(match)):
        tokens.append(guess[0])
        match = lookup.follow(match, guess[0])
    return bytes(tokens).decode()


def test_it_copies_repeats_and_prefers_what_came_last():
    assert continuation("the quick brown fox. A qu", 13) == "ick brown fox"
    assert continuation("abcab", 7) == "cabcabc"
    assert continuation("x1 y x2 z x3 w x", 1) == "3"
    assert continuation("abc", 5) == continuation("", 5) == ""
