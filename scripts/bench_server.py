"""Races `eagle3-gguf serve` against llama-server, by the clock of clients that stream chat answers."""

import argparse
import logging
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import SEED, Contender, Flags, TimedAnswer, drafter_arguments
from eagle3_gguf.bench.peer import start_peer
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.bench.tuning import fastest
from eagle3_gguf.config.limits import AUTO_PARALLEL
from eagle3_gguf.models.defaults import NO_DRAFTER
from eagle3_gguf.text.prompt_files import read_prompts
from markdown_table import print_header, print_row

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support import llama_source
from tests.support.serving import CHAT, Client, start_server

CONTEXT = 4096
WARM_UP = {"messages": [{"role": "user", "content": "Count to thirty."}], "max_tokens": 64}
_HEADINGS = (
    "Clients", "Server", "Tok/s in all", "Ours over it", "Median ms to the first token", "Same text as ours",
)  # fmt: skip
_EAGLE3 = "draft-eagle3"
_DRAFTS = (
    "",
    "--spec-type ngram-mod",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 15",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7",
    "--spec-type draft-eagle3",
    "--spec-type draft-eagle3 --spec-draft-n-max 1",
    "--spec-type draft-eagle3 --spec-draft-n-max 3 --spec-draft-p-min 0.8",
)


@dataclass(frozen=True)
class Timed:
    """One answer, as a client saw it."""

    text: str
    tokens: int
    first: float  # seconds until the first text


Ask = Callable[[dict[str, Any]], Timed]


def ask_server(client: Client, body: dict[str, Any]) -> Timed:
    started, first, text = time.perf_counter(), 0.0, ""
    with client.streaming(CHAT, body) as chunks:
        for chunk in chunks:
            text += chunk["choices"][0]["delta"].get("content") or ""
            first = first or (time.perf_counter() - started if text else 0.0)
    seconds, timings = time.perf_counter() - started, chunk["timings"]
    return Timed(text, timings["predicted_n"], first or seconds)


def ask_engine(engine: Engine, body: dict[str, Any]) -> Timed:
    result = engine.generate(
        body["messages"], cache_prompt=True, **{key: body[key] for key in body.keys() - {"messages"}}
    )
    return Timed(result.text, len(result.tokens), result.stats.prompt_seconds)


def together(ask: Ask, bodies: list[dict[str, Any]], clients: int) -> tuple[list[Timed], float]:
    """Each client sends its next request as soon as it has an answer."""
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        return list(pool.map(ask, bodies)), time.perf_counter() - started


def enter_peer(server: str, engine: Engine, clients: int, flags: Flags, stack: ExitStack) -> Ask:
    files = ["-m", engine.model_path, *drafter_arguments(engine, flags)]
    sizes = ["-c", CONTEXT * clients, "-np", clients, "-t", engine.threads]
    return partial(ask_server, Client(stack.enter_context(start_peer(server, [*files, *sizes, *flags])).port))


def tune_peer(
    enter: Callable[[Flags, ExitStack], Ask], bodies: list[dict[str, Any]], clients: int, has_drafter: bool,
    draft_type: str | None = None,
) -> Flags:  # fmt: skip
    def start(flags: Flags, stack: ExitStack) -> Contender:
        ask = enter(flags, stack)

        def contender(numbers: list[int], limit: int) -> TimedAnswer:
            answers, seconds = together(
                ask, [bodies[each] | {"max_tokens": limit} for each in numbers], clients
            )
            return TimedAnswer([0] * sum(each.tokens for each in answers), seconds, 0, 0)

        return contender

    sample = list(range(len(bodies)))[:: max(len(bodies) // 12, 1)]
    turns = max(len(sample) // clients, 1)
    groups, limit = [sample[turn::turns] for turn in range(turns)], bodies[0]["max_tokens"]
    caches = ("--no-kv-unified", "--kv-unified") if clients > 1 else ("--no-kv-unified",)
    plain = fastest(
        start, [("-fa", mode, cache) for mode in ("on", "off") for cache in caches], groups, limit
    )
    settings = (each for each in _DRAFTS if has_drafter or _EAGLE3 not in each)
    drafts = [plain + tuple(each.replace(_EAGLE3, draft_type or _EAGLE3).split()) for each in settings]
    return fastest(start, drafts, groups, limit)


def race(contenders: dict[str, Ask], bodies: list[dict[str, Any]], clients: int) -> None:
    names, turns = list(contenders), len(bodies) if clients == 1 else max(len(bodies) // (2 * clients), 1)
    answers: dict[str, list[Timed]] = {name: [] for name in names}
    seconds = dict.fromkeys(names, 0.0)
    for ask in contenders.values():
        together(ask, [WARM_UP] * clients, clients)
    for turn in range(turns):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            some, taken = together(contenders[name], bodies[turn::turns], clients)
            answers[name] += some
            seconds[name] += taken
    speeds = {name: sum(one.tokens for one in each) / seconds[name] for name, each in answers.items()}
    for name, each in answers.items():
        same = sum(ours.text == theirs.text for ours, theirs in zip(answers["ours"], each, strict=True))
        print_row(
            clients,
            name,
            f"{speeds[name]:.1f}",
            f"{speeds['ours'] / speeds[name]:.2f}×",
            f"{1000 * statistics.median(one.first for one in each):,.0f}",
            f"{same} of {len(each)}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model")
    parser.add_argument("-md", "--model-draft")
    parser.add_argument("--prompts", type=Path, default=BUNDLED_PROMPTS)
    parser.add_argument("--peer", default=str(llama_source.SERVER))
    parser.add_argument("--peer-flags", help="use these, and skip the search for its fastest")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--temp", type=float, default=0.0)
    parser.add_argument("-n", type=int, default=128)
    given = parser.parse_args()
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("eagle3_gguf.bench").setLevel(logging.INFO)

    prompts = [case.prompt for case in read_prompts(given.prompts)]
    chats = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
    bodies = [
        {"messages": chat, "max_tokens": given.n, "temperature": given.temp, "seed": SEED} for chat in chats
    ]
    print_header(*_HEADINGS)
    for clients in given.clients:
        with ExitStack() as stack:  # all new, so that no cache holds a prompt
            engine = stack.enter_context(
                Engine(given.model, given.model_draft, ctx_size=CONTEXT, parallel=AUTO_PARALLEL)
            )
            enter = partial(enter_peer, given.peer, engine, clients)
            if given.peer_flags is None:
                flags = tune_peer(
                    enter, bodies, clients, bool(engine.peer_draft_type), engine.peer_draft_type
                )
            else:
                flags = tuple(given.peer_flags.split())
            files = ["-m", engine.model_path, "-md", engine.draft_path or NO_DRAFTER]
            contenders: dict[str, Ask] = {
                "ours": partial(ask_server, stack.enter_context(start_server(*files, "-c", CONTEXT))),
                "ours, `--no-draft`": partial(
                    ask_server, stack.enter_context(start_server(*files, "-c", CONTEXT, "--no-draft"))
                ),
                f"llama-server `{' '.join(flags)}`": enter(flags, stack),
            }
            if clients == 1:
                contenders["the engine, with no HTTP"] = partial(ask_engine, engine)
            race(contenders, bodies, clients)


if __name__ == "__main__":
    main()
