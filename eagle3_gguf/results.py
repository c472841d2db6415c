"""The values that generation returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Stats:
    """The timings and acceptance rates of one answer."""

    tokens_per_second: float  # after the first token, which comes with the prefill
    prompt_tokens_per_second: float
    rounds: int  # the target's passes after the prefill
    acceptance_length: float
    acceptance_by_depth: list[float]
    draft_n: int
    draft_n_accepted: int
    seconds: float
    prompt_seconds: float
    drafted_rounds: int = 0
    python_seconds: float = 0.0  # the part of `seconds` spent outside llama.cpp
    cached_tokens: int = 0  # the prompt's tokens that came from the prompt cache
    graph_reuse: float = 0.0  # the fraction of rounds in which llama.cpp reused the target's graph


@dataclass(frozen=True)
class Result:
    """A finished answer."""

    text: str
    tokens: list[int]  # with the token that ended the answer, though the text leaves it out
    finish_reason: FinishReason
    prompt_tokens: int
    stats: Stats
    reasoning: str = ""  # With `separate_reasoning`, it is here and not in `text`.


@dataclass(frozen=True)
class Logprob:
    """A token's log probability under the target's own logits, before any sampler, bias or grammar."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


@dataclass(frozen=True)
class Piece:
    """The output of one round. Text is held back while a character or a stop string is unfinished."""

    text: str
    tokens: list[int]
    result: Result | None = None  # on the last piece
    drafted_characters: int = 0  # how much of the text, from its start, came from accepted drafts
    logprobs: tuple[Logprob, ...] = ()  # one for each token, if they were asked for
    reasoning: str = ""  # With `separate_reasoning`, it is here and not in `text`.
