"""Loads a target with some drafter and with its default one, and times the two in turn."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.llama.devices import HOST
from eagle3_gguf.loading.load import plan_load
from eagle3_gguf.loading.memory_fit import MemoryFit
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.loading.speed_comparison import MIN_PROMPTS, SpeedComparison
from eagle3_gguf.models.defaults import NO_DRAFTER
from eagle3_gguf.process.muting import muted
from eagle3_gguf.results import Result

MAX_PROMPTS = 24
# A slow target writes shorter answers, so that about this many prompts fit in the time.
_WANTED_PROMPTS = 12
_MIN_ANSWER_LIMIT, _MAX_ANSWER_LIMIT = 32, 128
_WARM_UP_TOKENS = 16
_MIN_TIMED_TOKENS = 8  # A shorter answer says nothing about drafting.
_DRAFTING_ARGUMENTS = (
    "draft",
    "chain",
    "no_lookup",
    "no_tree",
    "draft_window",
    "draft_fp8_cache",
    "draft_graph",
)
# These would say the same things at every load.
_REPETITIVE_LOGGERS = tuple(
    f"eagle3_gguf.{name}"
    for name in ("engine", "loading.default_drafter", "loading.layout", "loading.load", "loading.memory_fit")
)

Arguments = dict[str, Any]  # of `Engine`

logger = logging.getLogger(__name__)


class _Generates(Protocol):
    """The part of `Engine` that timing needs."""

    def generate(self, prompt: list[int], *, max_tokens: int, temperature: float) -> Result:
        """Answers a prompt."""

    def close(self) -> None:
        """Frees the models."""


_Engine = TypeVar("_Engine", bound=_Generates)


class TooFewAnswersError(Eagle3Error):
    """Too few prompts had answers that were long enough to time."""


def compare_with_default(
    start: Callable[..., _Engine], arguments: Arguments,
    prompts_for: Callable[[_Engine], Sequence[list[int]]], seconds: float,
) -> SpeedComparison | None:  # fmt: skip
    """Times the engine that `arguments` describe against one that is given no drafting flags.

    `start` is the `Engine` class, and `prompts_for` tokenizes the prompts. No prompt is started after
    `seconds`, once `MIN_PROMPTS` have been timed. Returns None if the two engines would be the same.
    """
    unflagged = {name: value for name, value in arguments.items() if name not in _DRAFTING_ARGUMENTS}
    # This announces any download, and warns if the usual default cannot be had.
    default = ModelSources.locate(arguments["model"], None, no_draft=False).default
    with muted(*_REPETITIVE_LOGGERS, up_to=logging.WARNING):
        ours, theirs = _plan(arguments), _plan(unflagged if default else unflagged | {"draft": NO_DRAFTER})
        if ours.drafts_like(theirs):
            return None
        name = default.description if default and theirs.has_drafter else "the lookup alone"
        logger.info("The default drafter is %s.", name)
        together = fit_together(ours.fit, theirs.fit)
        logger.info(
            "Timing both in turn for up to about %.0f s, or for %d prompts if those take longer.%s",
            seconds, MIN_PROMPTS,
            "" if together else " The memory holds only one at a time, so each prompt needs a new load.",
        )  # fmt: skip
        with closing(_Engines(start, (ours.arguments, theirs.arguments), together=together)) as engines:
            speeds = _take_turns(engines, prompts_for, seconds)
    if len(speeds[0]) < MIN_PROMPTS:
        raise TooFewAnswersError(
            f"A comparison needs {MIN_PROMPTS} answers that are long enough to time, and it got "
            f"{len(speeds[0])}. Give more --prompts."
        )
    return SpeedComparison(name, *speeds)


@dataclass(frozen=True)
class _Plan:
    """An engine's arguments with its files named, and what it would take if it had the memory to itself."""

    arguments: Arguments
    fit: MemoryFit

    @property
    def has_drafter(self) -> bool:
        return bool(self.arguments["draft"] != NO_DRAFTER)

    def drafts_like(self, other: "_Plan") -> bool:
        """Returns whether this has the drafter of `other`, and no flag that limits it."""
        return (
            self.has_drafter
            and other.has_drafter
            and os.path.samefile(self.arguments["draft"], other.arguments["draft"])
            and not any(self.arguments.get(name) for name in _DRAFTING_ARGUMENTS if name != "draft")
        )


def _plan(arguments: Arguments) -> _Plan:
    with ExitStack() as stack:
        files, fit = plan_load(EngineConfig.parse(**arguments), stack)
    return _Plan(arguments | {"model": files.target, "draft": files.drafter or NO_DRAFTER}, fit)


def fit_together(*fits: MemoryFit) -> bool:
    """Returns whether every device has room for all these engines at once, each as it would be alone."""
    needs: Counter[str] = Counter()
    for fit in fits:
        layout = fit.setup.layout
        devices = (*(layout.placement.devices or ()), *(layout.draft_placement.devices or ()))
        in_host_memory = {device.name for device in devices if device.uses_host_memory} - {HOST}
        for (name, _), size in fit.footprint.items():
            needs[name] += size
            needs[HOST] += size * (name in in_host_memory)
    return all(needs[name] <= room for fit in fits for name, room in fit.room.items())


class _Engines(Generic[_Engine]):
    """Two engines that load when they are needed. Unless they fit `together`, one closes for the other."""

    def __init__(
        self, start: Callable[..., _Engine], arguments: Sequence[Arguments], *, together: bool
    ) -> None:
        self._start, self._arguments, self._together = start, arguments, together
        self._loaded: dict[int, _Engine] = {}
        self._warm: set[int] = set()

    def get(self, side: int) -> _Engine:
        if side not in self._loaded:
            if not self._together:
                self.close()
            self._loaded[side] = self._start(**self._arguments[side])
        return self._loaded[side]

    def warm_up(self, side: int, prompt: list[int]) -> Result:
        """Writes a short answer that is not timed, since an engine's first passes also set up buffers."""
        engine = self.get(side)
        self._warm.add(side)
        return engine.generate(prompt, max_tokens=_WARM_UP_TOKENS, temperature=0)

    def answer(self, side: int, prompt: list[int], limit: int) -> Result:
        if side not in self._warm:
            self.warm_up(side, prompt)
        return self.get(side).generate(prompt, max_tokens=limit, temperature=0)

    def close(self) -> None:
        self._warm.clear()
        while self._loaded:
            self._loaded.popitem()[1].close()


def _take_turns(
    engines: _Engines[_Engine], prompts_for: Callable[[_Engine], Sequence[list[int]]], seconds: float
) -> tuple[list[float], list[float]]:
    """Returns each engine's speed on each prompt. The one that went last goes first on the next prompt."""
    deadline, order = monotonic() + seconds, (0, 1)
    speeds: tuple[list[float], list[float]] = ([], [])
    if not (prompts := prompts_for(engines.get(0))[:MAX_PROMPTS]):
        return speeds
    speed = engines.warm_up(0, min(prompts, key=len)).stats.tokens_per_second
    limit = int(min(max(speed * seconds / (2 * _WANTED_PROMPTS), _MIN_ANSWER_LIMIT), _MAX_ANSWER_LIMIT))
    durations: list[float] = []
    for prompt in prompts:
        longest = max(durations[1:], default=0)  # The first prompt also waited for the default to load.
        if (started := monotonic()) + longest > deadline and len(speeds[0]) >= MIN_PROMPTS:
            break
        results = {side: engines.answer(side, prompt, limit) for side in order}
        order = order[::-1]
        durations.append(monotonic() - started)
        if all(len(each.tokens) >= _MIN_TIMED_TOKENS and each.stats.seconds for each in results.values()):
            for side, result in results.items():
                speeds[side].append(result.stats.tokens_per_second)
    return speeds
