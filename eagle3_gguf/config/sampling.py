"""The settings of the samplers."""

from dataclasses import dataclass

from eagle3_gguf.config.limits import MAX_CONTEXT, MAX_INT32, MAX_SEED, check_optional, check_range

PENALTY_WINDOW = 64


@dataclass(frozen=True)
class Sampling:
    """The settings of llama.cpp's usual samplers, with its defaults."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    seed: int | None = None  # None and -1 draw a new seed.

    def __post_init__(self) -> None:
        check_range("The temperature (--temp)", self.temperature, 0.0, 1000.0)
        check_range("top_k (--top-k)", self.top_k, -1, MAX_INT32)
        check_range("top_p (--top-p)", self.top_p, 0.0, 1.0)
        check_range("min_p (--min-p)", self.min_p, 0.0, 1.0)
        check_range("repeat_penalty (--repeat-penalty)", self.repeat_penalty, 0.001, 1000.0)
        check_optional("The seed (--seed)", self.seed, -1, MAX_SEED)


@dataclass(frozen=True)
class ExtraSampling:
    """The samplers that only OpenAI-style requests can set. All are off by default."""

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
