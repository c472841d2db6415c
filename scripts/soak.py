"""Sends a server mixed requests, disconnects and bad bodies.

It fails on a wrong answer, a stuck slot, or growth in memory.
"""

import argparse
import json
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.text.prompt_files import read_prompts

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support.process_memory import resident_bytes
from tests.support.serving import CHAT, COMPLETIONS, Client, Server, start_server

CLIENTS = 6
MAX_GROWTH = 0.05
_BAD_BODIES: tuple[Any, ...] = (
    b'{"messages": [',
    b"[" * 10_000,
    b"\xff\xfe",
    {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    {"messages": [{"role": "user", "content": "far too long " * 9_000}]},
    {"messages": [{"role": "user", "content": "Hi"}], "grammar": "root ::= ("},
    {"messages": [{"role": "user", "content": "Hi"}], "grammar": 'root ::= "a"', "ignore_eos": True},
)


class Case(NamedTuple):
    """A chat request, and the answer that it must get."""

    body: dict[str, Any]
    tokens: list[int]  # the prompt's tokens
    text: str  # plain decoding's answer


def make_cases(plain: Engine) -> list[Case]:
    """Returns first turns and follow-ups, half of them greedy and half seeded."""
    cases = []
    for number, case in enumerate(read_prompts(BUNDLED_PROMPTS)):
        messages = [{"role": "user", "content": str(case.prompt)[:300]}]
        options: dict[str, Any] = {
            "max_tokens": 8 + number,
            "temperature": 0.8 * (number % 2),
            "seed": number,
        }
        for _ in range(2):
            text = plain.generate(messages, **options).text
            cases.append(Case({"messages": messages, **options}, plain.tokenize(messages), text))
            messages = [
                *messages,
                {"role": "assistant", "content": text},
                {"role": "user", "content": "Go on."},
            ]
    return cases


def _whole(client: Client, case: Case, chance: random.Random) -> bool:
    reply = client.call(CHAT, case.body | {"n": chance.choice([1, 1, 2]), "logprobs": chance.random() < 0.3})[
        1
    ]
    return bool(reply["choices"][0]["message"]["content"] == case.text)


def _streamed(client: Client, case: Case, chance: random.Random) -> bool:
    with client.streaming(CHAT, case.body | {"cache_prompt": chance.random() < 0.9}) as chunks:
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == case.text


def _raw(client: Client, case: Case, chance: random.Random) -> bool:
    return bool(
        client.call(COMPLETIONS, case.body | {"prompt": case.tokens})[1]["choices"][0]["text"] == case.text
    )


def _structured(client: Client, case: Case, chance: random.Random) -> bool:
    least = chance.randrange(10**6)  # so that no two schemas are the same
    schema = {
        "properties": {"n": {"type": "integer", "minimum": least, "maximum": least + 9}},
        "required": ["n"],
    }
    body: dict[str, Any] = case.body | {"max_tokens": 200}
    if chance.random() < 0.5:
        text = client.call(CHAT, body | {"json_schema": schema})[1]["choices"][0]["message"]["content"]
    else:
        body |= {"messages": body["messages"][-1:], "tool_choice": "required"}
        reply = client.call(CHAT, body | {"tools": [{"function": {"name": "pick", "parameters": schema}}]})[1]
        text = reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]
    return json.loads(text)["n"] in range(least, least + 10)


def _abandoned(client: Client, case: Case, chance: random.Random) -> bool:
    endless = case.body | {"max_tokens": -1, "ignore_eos": True, "stream": chance.random() < 0.5}
    half_sent = {"Content-Length": "99999"} if chance.random() < 0.2 else {}
    with client.sending(CHAT, endless, half_sent):
        time.sleep(chance.uniform(0, 0.15))
    return True  # what counts is that its slot comes free


def _bad(client: Client, case: Case, chance: random.Random) -> bool:
    status, reply = client.call(CHAT, chance.choice(_BAD_BODIES))
    return status == 400 and bool(reply["error"]["message"])


KINDS = {
    "whole": _whole,
    "streamed": _streamed,
    "raw": _raw,
    "structured": _structured,
    "abandoned": _abandoned,
    "bad": _bad,
}


def _send(client: Client, cases: list[Case], seed: int) -> str:
    chance = random.Random(seed)
    kind = chance.choice(list(KINDS))
    return kind if KINDS[kind](client, chance.choice(cases), chance) else "wrong"


def send_all(client: Client, cases: list[Case], seeds: Iterable[int]) -> Counter[str]:
    """Returns how many requests of each kind went right. All failures are counted under "wrong"."""
    with ThreadPoolExecutor(CLIENTS) as pool:
        return Counter(pool.map(partial(_send, client, cases), seeds))


def resident_megabytes(server: Server) -> float:
    return resident_bytes(server.process.pid) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model")
    parser.add_argument("-md", "--model-draft")
    parser.add_argument("--requests", type=int, default=2000)
    given = parser.parse_args()
    with Engine(given.model, given.model_draft, no_draft=True) as plain:
        cases = make_cases(plain)
    files = [
        part
        for flag, path in (("-m", given.model), ("-md", given.model_draft))
        if path
        for part in (flag, path)
    ]
    outcomes: Counter[str] = Counter()
    sizes = []
    with start_server(*files, "-c", 2048) as server:
        for tenth in range(10):
            outcomes += send_all(server, cases, range(tenth, given.requests, 10))
            server.wait_for(processing=0)
            sizes.append(resident_megabytes(server))
            print(f"{outcomes.total()} requests, {outcomes['wrong']} wrong, {sizes[-1]:.0f} MB", flush=True)
        failures = len(re.findall("Traceback|A request failed", server.log.read_text()))
    growth = max(sizes) / sizes[0] - 1
    print(f"{dict(outcomes)}; {failures} failures in the log; memory {growth:+.1%} after the first tenth")
    sys.exit(bool(outcomes["wrong"] or failures or growth > MAX_GROWTH))


if __name__ == "__main__":
    main()
