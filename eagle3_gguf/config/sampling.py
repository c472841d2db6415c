"""The settings of the samplers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.config.limits import MAX_CONTEXT, MAX_INT32, MAX_SEED, check_optional, check_range

PENALTY_WINDOW = 64
# llama.cpp would cut DRY's sequence breakers down to these limits silently.
MAX_BREAKERS = 64
MAX_BREAKER_BYTES = 40


def _is_breaker(text: object) -> bool:
    try:
        return isinstance(text, str) and "\0" not in text and len(text.encode()) <= MAX_BREAKER_BYTES
    except UnicodeEncodeError:
        return False


def _checked_breakers(breakers: object) -> tuple[str, ...]:
    if isinstance(breakers, list | tuple) and all(map(_is_breaker, breakers)):
        distinct = tuple(dict.fromkeys(filter(None, breakers)))
        if len(distinct) <= MAX_BREAKERS:
            return distinct
    raise Eagle3Error(
        f"dry_sequence_breakers (--dry-sequence-breaker) is not valid. Give a list of at most {MAX_BREAKERS} "
        f"strings, each of at most {MAX_BREAKER_BYTES} bytes of UTF-8 with no NUL."
    )


@dataclass(frozen=True)
class Sampling:
    """The settings of llama.cpp's usual samplers, with its defaults."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    seed: int | None = None  # None and -1 draw a new seed.
    top_n_sigma: float = -1.0  # 0 and below are off.
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = PENALTY_WINDOW  # DRY searches this many recent tokens, or with -1 all.
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")

    def __post_init__(self) -> None:
        check_range("The temperature (--temp)", self.temperature, 0.0, 1000.0)
        check_range("top_k (--top-k)", self.top_k, -1, MAX_INT32)
        check_range("top_p (--top-p)", self.top_p, 0.0, 1.0)
        check_range("min_p (--min-p)", self.min_p, 0.0, 1.0)
        check_range("repeat_penalty (--repeat-penalty)", self.repeat_penalty, 0.001, 1000.0)
        check_optional("The seed (--seed)", self.seed, -1, MAX_SEED)
        check_range("top_n_sigma (--top-n-sigma)", self.top_n_sigma, -1000.0, 1000.0)
        check_range("xtc_probability (--xtc-probability)", self.xtc_probability, 0.0, 1.0)
        check_range("xtc_threshold (--xtc-threshold)", self.xtc_threshold, 0.0, 1.0)
        check_range("dry_multiplier (--dry-multiplier)", self.dry_multiplier, 0.0, 1000.0)
        check_range("dry_base (--dry-base)", self.dry_base, 1.0, 1000.0)
        check_range("dry_allowed_length (--dry-allowed-length)", self.dry_allowed_length, 0, MAX_INT32)
        check_range("dry_penalty_last_n (--dry-penalty-last-n)", self.dry_penalty_last_n, -1, MAX_INT32)
        object.__setattr__(self, "dry_sequence_breakers", _checked_breakers(self.dry_sequence_breakers))

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Sampling":
        """Picks the settings out of a function's arguments, which must include them all."""
        return cls(**{each.name: arguments[each.name] for each in fields(cls)})


@dataclass(frozen=True)
class ExtraSampling:
    """The samplers that API requests can set, but `Engine.generate` cannot. All are off by default."""

    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repeat_last_n: int = PENALTY_WINDOW  # Penalties count this many recent tokens, or with -1 all.
    typical_p: float = 1.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    def __post_init__(self) -> None:
        check_range("frequency_penalty", self.frequency_penalty, -100.0, 100.0)
        check_range("presence_penalty", self.presence_penalty, -100.0, 100.0)
        check_range("repeat_last_n", self.repeat_last_n, -1, MAX_CONTEXT)
        check_range("typical_p", self.typical_p, 0.0, 1.0)
        check_range("mirostat", self.mirostat, 0, 2)
        check_range("mirostat_tau", self.mirostat_tau, 0.0, 100.0)
        check_range("mirostat_eta", self.mirostat_eta, 0.0, 10.0)
