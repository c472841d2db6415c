"""Searches llama-server's settings for its fastest, so that it is raced at its best."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from eagle3_gguf.bench.contenders import Contender, Flags, take_turns, tokens_per_second

_HEAT = 4  # servers that run at once
_SAMPLE = 6  # prompts for each heat. The final has twice as many.

_ATTENTION: list[Flags] = [("-fa", "on"), ("-fa", "off")]
# A draft's greatest length, and the probability under which it ends.
_DRAFTS = (("1", "0"), ("1", "0.7"), ("3", "0.5"), ("3", "0.8"), ("7", "0.7"), ("7", "0.9"), ("5", "0"))
_FOR_BLOCKS = (("15", "0"), ("15", "0.5"))
_WITHOUT_THRESHOLDS = tuple((length, "0") for length in ("1", "2", "3", "5", "7", "15"))
_NGRAMS: list[Flags] = [
    tuple(f"--spec-type ngram-{mode}".split())
    for mode in (
        "mod",
        "simple",
        "map-k",
        "map-k4v",
        "cache",
        # Its defaults wait for a long match and then draft far, which suits a GPU.
        "mod --spec-ngram-mod-n-match 8 --spec-ngram-mod-n-min 3 --spec-ngram-mod-n-max 15",
        "simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7",
        "simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 15",
        "map-k --spec-ngram-map-k-size-n 6 --spec-ngram-map-k-size-m 15",
        "map-k4v --spec-ngram-map-k4v-size-n 4 --spec-ngram-map-k4v-size-m 7",
    )
]

Starter = Callable[[Flags, ExitStack], Contender]

logger = logging.getLogger(__name__)


def _spread(prompts: list[list[int]], count: int) -> list[list[int]]:
    count = min(count, len(prompts))
    return [prompts[(2 * index + 1) * len(prompts) // (2 * count)] for index in range(count)]


def fastest(start: Starter, entrants: Sequence[Flags], prompts: list[list[int]], max_tokens: int) -> Flags:
    """Each heat's winner goes on to the next in a new server, since n-gram modes remember old answers."""
    winner = entrants[0]
    for first in range(1, len(entrants), _HEAT - 1):
        with ExitStack() as stack:
            heat = {" ".join(flags): flags for flags in (winner, *entrants[first : first + _HEAT - 1])}
            turns = list(take_turns({name: start(heat[name], stack) for name in heat}, prompts, max_tokens))
        speeds = {name: tokens_per_second([answers[name] for answers in turns]) or 0.0 for name in heat}
        for name, speed in speeds.items():
            logger.info("Tuning the peer: %6.1f tok/s with %s", speed, name)
        winner = heat[max(speeds, key=speeds.__getitem__)]
    return winner


def draft_settings(*drafter: str, thresholds: bool = True) -> list[Flags]:
    """What to try after the flags that name a `drafter`."""
    longer = _FOR_BLOCKS if {"draft-dflash", "draft-dspark"} & {*drafter} else ()
    return [
        (*drafter, "--spec-draft-n-max", length, "--spec-draft-p-min", threshold)
        for length, threshold in (_DRAFTS + longer if thresholds else _WITHOUT_THRESHOLDS)
    ]


def tune(
    start: Starter, prompts: list[list[int]], max_tokens: int, *, has_drafter: bool,
    drafts: Sequence[Flags] = (), needs_flash_attention: bool = False,
) -> Flags:  # fmt: skip
    """Settles flash attention, the best of `drafts` (by default EAGLE-3's), and the n-gram mode, then the
    best mix."""
    sample, larger = _spread(prompts, _SAMPLE), _spread(prompts, 2 * _SAMPLE)
    attention = _ATTENTION[:1] if needs_flash_attention else _ATTENTION
    plain = fastest(start, attention, sample, max_tokens)
    ngram = fastest(start, [plain + flags for flags in _NGRAMS], sample, max_tokens)
    finalists = [plain, ngram]
    if has_drafter:
        drafts = drafts or draft_settings("--spec-type", "draft-eagle3")
        drafting = fastest(start, [plain + flags for flags in drafts], sample, max_tokens)
        finalists += [drafting, ngram + drafting[len(plain) :]]
    best = fastest(start, finalists, larger, max_tokens)
    if best == plain:
        return best
    # Passes over several tokens may favour the other kind of attention.
    return fastest(start, [flags + best[len(plain) :] for flags in attention], larger, max_tokens)
