"""This module runs the contenders in turn on each prompt, so that drift in the machine affects all alike.

A contender is one configuration under test. "Ours" is an `Engine`, and "the peer" is llama-server.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.bench.peer import Peer, start_peer
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.results import Stats
from eagle3_gguf.text.prompt_files import PromptCase

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine

SEED = 1
GREEDY = Sampling(temperature=0, seed=SEED)
_WARM_UP_TOKENS = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TimedAnswer:
    """One contender's answer to one prompt."""

    tokens: list[int]
    seconds: float  # from the first token to the last, by the contender's own clock
    drafted: int
    accepted: int
    stats: Stats | None = None  # None for llama-server
    prompt_seconds: float = 0


@dataclass(frozen=True)
class PromptAnswers:
    """Holds every contender's answer to one prompt."""

    task: str
    answers: dict[str, TimedAnswer]  # by contender


Contender = Callable[[list[int], int], TimedAnswer]  # It takes a prompt and a token limit.
Flags = tuple[str, ...]  # command-line flags for llama-server


def tokens_per_second(answers: list[TimedAnswer]) -> float | None:
    # The first token comes from the prefill, which is not timed.
    seconds = sum(answer.seconds for answer in answers)
    return sum(max(len(answer.tokens) - 1, 0) for answer in answers) / seconds if seconds else None


def ask_engine(engine: "Engine", sampling: Sampling, prompt: list[int], max_tokens: int) -> TimedAnswer:
    result = engine.generate(prompt, max_tokens=max_tokens, **asdict(sampling))
    stats = result.stats
    return TimedAnswer(
        result.tokens, stats.seconds, stats.draft_n, stats.draft_n_accepted, stats, stats.prompt_seconds
    )


def ask_peer(peer: Peer, sampling: Sampling, prompt: list[int], max_tokens: int) -> TimedAnswer:
    options = {**asdict(sampling), "cache_prompt": False, "return_tokens": True}
    reply = peer.post("/completion", {"prompt": prompt, "n_predict": max_tokens, **options})
    timings = reply["timings"]
    drafted, accepted = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
    seconds, prompt_seconds = timings["predicted_ms"] / 1000, timings["prompt_ms"] / 1000
    return TimedAnswer(reply["tokens"], seconds, drafted, accepted, None, prompt_seconds)


def start_peer_contender(
    server: str, ours: "Engine", sampling: Sampling, flags: Flags, stack: ExitStack
) -> Contender:
    """Starts a llama-server with `flags`, which runs until `stack` closes, and returns it as a contender."""
    peer = stack.enter_context(start_peer(server, peer_arguments(ours, flags)))
    return partial(ask_peer, peer, sampling)


def peer_arguments(ours: "Engine", flags: Flags) -> list[object]:
    """Returns the arguments that give llama-server the same files, context, threads and offload as `ours`."""
    layout = ours.layout
    layers, draft_layers = (
        "all" if each < 0 else each for each in (layout.gpu_layers, layout.draft_gpu_layers)
    )
    arguments: list[object] = ["-m", ours.model_path, "-c", ours.ctx_size, "-t", ours.threads, "-np", 1]
    arguments += ["-ngl", layers, "-ngld", draft_layers, *ours.device_flags.for_llama_server()]
    arguments += ["--n-cpu-moe", layout.cpu_expert_layers] if layout.cpu_expert_layers else []
    return [*arguments, *drafter_arguments(ours, flags), *flags]


def drafter_arguments(ours: "Engine", flags: Flags) -> Flags:
    """Returns `-md` with our drafter's file if `flags` need it. llama-server finds an MTP head by itself."""
    is_built_in = ours.draft_type == "draft-mtp" and ours.draft_path == ours.model_path
    return (
        ("-md", str(ours.draft_path))
        if ours.draft_type in flags and "-md" not in flags and not is_built_in
        else ()
    )


def drafting_flags(ours: "Engine") -> Flags:
    """Returns the flags that make llama-server draft, at its default length unless our chain is fixed."""
    length = ("--spec-draft-n-max", str(ours.chain)) if ours.chain else ()
    return ("--spec-type", draft_type, *length) if (draft_type := ours.peer_draft_type) else ()


def make_contenders(
    ours: "Engine", plain: "Engine", server: str | None, stack: ExitStack, sampling: Sampling = GREEDY
) -> dict[str, Contender]:
    """Returns the standard contenders: our two engines and, with a `server`, llama-server's two modes."""
    contenders: dict[str, Contender] = {
        "plain": partial(ask_engine, plain, sampling),
        "ours": partial(ask_engine, ours, sampling),
    }
    if server is not None:
        for name, flags in (("peer_plain", ()), ("peer", drafting_flags(ours))):
            contenders[name] = start_peer_contender(server, ours, sampling, flags, stack)
    return contenders


def tokenize_cases(engine: "Engine", cases: list[PromptCase], max_tokens: int) -> list[list[int]]:
    """Tokenizes the prompts, and refuses any that leaves no room for `max_tokens`."""
    prompts = []
    for case in cases:
        try:
            prompts.append(prompt := engine.tokenize(case.prompt))
        except Eagle3Error as error:
            raise Eagle3Error(f"{case.origin}: {error}") from error
        if len(prompt) + max_tokens >= engine.ctx_size:
            raise Eagle3Error(
                f"{case.origin} has {len(prompt)} tokens, which with -n {max_tokens} is past the context of "
                f"{engine.ctx_size}. Raise -c or lower -n."
            )
    return prompts


def take_turns(
    contenders: dict[str, Contender], prompts: list[list[int]], max_tokens: int
) -> Iterator[dict[str, TimedAnswer]]:
    """Warms the contenders up, then yields their answers to each prompt. They take turns to go first."""
    for contender in contenders.values():
        contender(prompts[0], min(max_tokens, _WARM_UP_TOKENS))
    names = list(contenders)
    for number, prompt in enumerate(prompts):
        first = number % len(names)
        answers = {name: contenders[name](prompt, max_tokens) for name in names[first:] + names[:first]}
        yield {name: answers[name] for name in names}


def run_contenders(
    engine: "Engine", contenders: dict[str, Contender], cases: list[PromptCase], max_tokens: int
) -> list[PromptAnswers]:
    """Runs every contender on every case. `engine` only tokenizes the prompts."""
    runs = []
    turns = take_turns(contenders, tokenize_cases(engine, cases, max_tokens), max_tokens)
    for case, answers in zip(cases, turns, strict=True):
        runs.append(PromptAnswers(case.task, answers))
        logger.info("Prompt %d of %d", len(runs), len(cases))
    return runs
