"""Runs the contenders in turn on each prompt, so that the machine's drift falls on all alike."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.bench.peer import Peer, start_peer
from eagle3_gguf.bench.prompts import Case

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine

_WARM_UP_TOKENS = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    seconds: float  # from the first token to the last, by the contender's own clock
    drafted: int
    accepted: int


@dataclass(frozen=True)
class Run:
    task: str
    answers: dict[str, Answer]  # by contender


Contender = Callable[[list[int], int], Answer]  # from a prompt and a token limit


def _ask_engine(engine: "Engine", prompt: list[int], max_tokens: int) -> Answer:
    result = engine.generate(prompt, max_tokens=max_tokens, temperature=0)
    return Answer(result.tokens, result.stats.seconds, result.stats.draft_n, result.stats.draft_n_accepted)


def _ask_peer(peer: Peer, prompt: list[int], max_tokens: int) -> Answer:
    greedy = {"temperature": 0, "repeat_penalty": 1, "cache_prompt": False, "return_tokens": True}
    reply = peer.post("/completion", {"prompt": prompt, "n_predict": max_tokens, **greedy})
    timings = reply["timings"]
    drafted, accepted = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
    return Answer(reply["tokens"], timings["predicted_ms"] / 1000, drafted, accepted)


def line_up(ours: "Engine", plain: "Engine", server: str | None, stack: ExitStack) -> dict[str, Contender]:
    """llama-server gets the same files, context, threads, offload and chain length."""
    contenders: dict[str, Contender] = {
        "plain": partial(_ask_engine, plain),
        "ours": partial(_ask_engine, ours),
    }
    if server is not None:
        layers = "all" if ours.n_gpu_layers < 0 else ours.n_gpu_layers
        same = ["-m", ours.model_path, "-c", ours.ctx_size, "-t", ours.threads, "-ngl", layers, "-np", 1]
        drafting = ["-md", ours.draft_path, "-ngld", layers, "--spec-type", "draft-eagle3"]
        drafting = [*drafting, "--spec-draft-n-max", ours.chain] if ours.draft_path else []
        for name, arguments in (("peer_plain", same), ("peer", same + drafting)):
            contenders[name] = partial(_ask_peer, stack.enter_context(start_peer(server, arguments)))
    return contenders


def _tokenize(engine: "Engine", case: Case) -> list[int]:
    try:
        return engine.tokenize(case.prompt)
    except Eagle3Error as error:
        raise Eagle3Error(f"{case.origin}: {error}") from error


def race(engine: "Engine", contenders: dict[str, Contender], cases: list[Case], max_tokens: int) -> list[Run]:
    prompts = [_tokenize(engine, case) for case in cases]
    for case, prompt in zip(cases, prompts, strict=True):
        if len(prompt) + max_tokens >= engine.ctx_size:
            raise Eagle3Error(
                f"{case.origin} has {len(prompt)} tokens, which with -n {max_tokens} is past the context of "
                f"{engine.ctx_size}. Raise -c or lower -n."
            )
    for contender in contenders.values():
        contender(prompts[0], min(max_tokens, _WARM_UP_TOKENS))
    names, runs = list(contenders), []
    for number, (case, prompt) in enumerate(zip(cases, prompts, strict=True)):
        logger.info("Prompt %d of %d", number + 1, len(cases))
        first = number % len(names)
        answers = {name: contenders[name](prompt, max_tokens) for name in names[first:] + names[:first]}
        runs.append(Run(case.task, {name: answers[name] for name in names}))
    return runs
