"""This module searches for llama-server's fastest settings, so that it is compared at its best."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from eagle3_gguf.bench.contenders import Contender, Flags, take_turns, tokens_per_second

_SERVERS_AT_ONCE = 4
_SAMPLE_PROMPTS = 6  # for each comparison. The finalists get twice as many.

_ATTENTION: list[Flags] = [("-fa", "on"), ("-fa", "off")]
# Each pair is a draft's maximum length, and the probability below which drafting stops.
_DRAFTS = (("1", "0"), ("1", "0.7"), ("3", "0.5"), ("3", "0.8"), ("7", "0.7"), ("7", "0.9"), ("5", "0"))
_BLOCK_DRAFTS = (("15", "0"), ("15", "0.5"))
_WITHOUT_THRESHOLDS = tuple((length, "0") for length in ("1", "2", "3", "5", "7", "15"))
_NGRAMS: list[Flags] = [
    tuple(f"--spec-type ngram-{mode}".split())
    for mode in (
        "mod",
        "simple",
        "map-k",
        "map-k4v",
        "cache",
        # llama-server's defaults wait for a long match and then draft far, which suits a GPU.
        "mod --spec-ngram-mod-n-match 8 --spec-ngram-mod-n-min 3 --spec-ngram-mod-n-max 15",
        "simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7",
        "simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 15",
        "map-k --spec-ngram-map-k-size-n 6 --spec-ngram-map-k-size-m 15",
        "map-k4v --spec-ngram-map-k4v-size-n 4 --spec-ngram-map-k4v-size-m 7",
    )
]

# With this, llama-server samples its drafts, which can raise its acceptance when the target samples too.
REJECTION_SAMPLING: Flags = ("--spec-draft-sampling", "probabilistic")

Starter = Callable[[Flags, ExitStack], Contender]

logger = logging.getLogger(__name__)


def _evenly_spaced(prompts: list[list[int]], count: int) -> list[list[int]]:
    count = min(count, len(prompts))
    return [prompts[(2 * index + 1) * len(prompts) // (2 * count)] for index in range(count)]


def fastest(start: Starter, entrants: Sequence[Flags], prompts: list[list[int]], max_tokens: int) -> Flags:
    """Returns the fastest of the `entrants`, comparing a few at a time.

    Each group's winner joins the next group in a new server, since the n-gram modes remember old answers.
    """
    winner = entrants[0]
    for first in range(1, len(entrants), _SERVERS_AT_ONCE - 1):
        with ExitStack() as stack:
            group = {
                " ".join(flags): flags for flags in (winner, *entrants[first : first + _SERVERS_AT_ONCE - 1])
            }
            turns = list(take_turns({name: start(group[name], stack) for name in group}, prompts, max_tokens))
        speeds = {name: tokens_per_second([answers[name] for answers in turns]) or 0.0 for name in group}
        for name, speed in speeds.items():
            logger.info("Tuning the peer: %6.1f tok/s with %s", speed, name)
        winner = group[max(speeds, key=speeds.__getitem__)]
    return winner


def draft_settings(*drafter: str, thresholds: bool = True) -> list[Flags]:
    """Returns the sets of flags to try, each starting with the flags that name the `drafter`."""
    longer = _BLOCK_DRAFTS if {"draft-dflash", "draft-dspark"} & {*drafter} else ()
    return [
        (*drafter, "--spec-draft-n-max", length, "--spec-draft-p-min", threshold)
        for length, threshold in (_DRAFTS + longer if thresholds else _WITHOUT_THRESHOLDS)
    ]


def tune(
    start: Starter, prompts: list[list[int]], max_tokens: int, *, has_drafter: bool,
    drafts: Sequence[Flags] = (), needs_flash_attention: bool = False,
) -> Flags:  # fmt: skip
    """Returns llama-server's fastest flags.

    It chooses flash attention, the n-gram mode and the best of `drafts` (by default EAGLE-3's) separately,
    and then their best combination.
    """
    sample, larger = _evenly_spaced(prompts, _SAMPLE_PROMPTS), _evenly_spaced(prompts, 2 * _SAMPLE_PROMPTS)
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
