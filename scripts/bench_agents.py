"""Races `eagle3-gguf serve` against llama-server on conversations of an agent that reads and edits files.

The history is scripted: each server answers every turn, and the script's own answer then takes its place. So
all servers get the same requests, whatever they say. A call is required where the script has one, since
small models often only claim to have edited a file. The servers take turns, timed by the client.

Check that the servers prefill about as many tokens, and make as many calls. With a template that prints no
calls, such as SmolLM3's, llama-server drops them from the history and requires none. `--calls-as-text` evens
that out: the history spells its calls as text, and each server continues a call from just after its name.
"""

import argparse
import shlex
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_gguf.bench.peer import start_peer
from eagle3_gguf.config.limits import DEFAULT_CONTEXT
from eagle3_gguf.system.cpu import default_threads

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from agent_conversations import CONVERSATIONS, TOOLS
from markdown_table import print_header, print_row
from tests.support import llama_source
from tests.support.serving import CHAT, Client, start_server

_DRAFTS = (
    "--spec-type ngram-mod",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7",
    "--spec-type ngram-map-k --spec-ngram-map-k-size-n 6 --spec-ngram-map-k-size-m 15",
    "",
)
PEER_FLAGS = [f"-fa {mode} {drafts}".strip() for mode in ("on", "off") for drafts in _DRAFTS]
_WARM_UP = {"messages": [{"role": "user", "content": "Count to ten."}], "max_tokens": 16, "temperature": 0}
# An answer is cut off after a token for this many characters of the scripted one, which is ample.
_CHARACTERS_PER_TOKEN = 2.5
_HEADINGS = (
    "Conversation", "Server", "Seconds", "Over ours", "The same for answers of equal length",
    "Tokens prefilled, and tok/s", "Tokens written, and tok/s", "Acceptance length",
)  # fmt: skip
_CALL_END = "</tool_call>"
_SETTINGS: dict[str, Any] = {
    "tools": TOOLS,
    "parallel_tool_calls": False,
    "temperature": 0,
    "chat_template_kwargs": {"enable_thinking": False},
}


@dataclass(frozen=True)
class Turn:
    """One request. Only `seconds` is by the client's clock, and the rest is the server's report."""

    seconds: float
    timings: dict[str, Any]
    said: str
    has_call: bool

    def seconds_for(self, tokens: float) -> float:
        """Returns the time that the request would have taken with an answer of that many tokens."""
        writing: float = self.timings["predicted_ms"] / 1000
        return self.seconds + writing * (tokens / max(self.timings["predicted_n"], 1) - 1)


def call_text(message: dict[str, Any]) -> str:
    """Returns a message's call in the Hermes format, which SmolLM3 and Qwen write."""
    function = message["tool_calls"][0]["function"]
    return f'<tool_call>\n{{"name": "{function["name"]}", "arguments": {function["arguments"]}}}\n{_CALL_END}'


def requests_of(name: str, *, calls_as_text: bool) -> list[dict[str, Any]]:
    """Returns a request for each of the assistant's turns in a conversation."""
    history: list[dict[str, Any]] = []
    bodies = []
    for message in CONVERSATIONS[name]().messages:
        is_call = "tool_calls" in message
        text = call_text(message) if is_call else message["content"]
        body = _SETTINGS | {
            "messages": list(history),
            "max_tokens": 16 + int(len(text) / _CHARACTERS_PER_TOKEN),
        }
        if is_call and calls_as_text:
            message = {"role": "assistant", "content": text}
            opening = message | {"content": "".join(text.partition('"arguments":')[:2])}
            body |= {"messages": [*history, opening], "stop": [_CALL_END]}
        elif is_call:
            body["tool_choice"] = "required"
        if message["role"] == "assistant":
            bodies.append(body)
        history.append(message)
    return bodies


def ask(client: Client, body: dict[str, Any]) -> Turn:
    started = time.perf_counter()
    status, reply = client.call(CHAT, body)
    seconds = time.perf_counter() - started
    if status != 200:
        raise SystemExit(f"A server answered HTTP {status}: {reply}")
    message = reply["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    said = (message.get("content") or "") + "".join(call["name"] + call["arguments"] for call in calls)
    return Turn(seconds, reply["timings"], said, bool(calls))


def race(clients: dict[str, Client], bodies: list[dict[str, Any]], *, verbose: bool) -> dict[str, list[Turn]]:
    names = list(clients)
    turns: dict[str, list[Turn]] = {name: [] for name in names}
    for number, body in enumerate(bodies):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            turns[name].append(turn := ask(clients[name], body))
            if verbose:
                counts = [turn.timings.get(key, 0) for key in ("prompt_n", "predicted_n", "draft_n_accepted")]
                print(f"{number + 1} {name}: {turn.seconds:.1f} s, {counts}, {turn.said!r}", flush=True)
    return turns


def report(title: str, turns: dict[str, list[Turn]]) -> None:
    """Prints a row for each server. The lengths of the answers are evened out to each turn's mean."""
    lengths = [
        statistics.mean(turn.timings["predicted_n"] for turn in same)
        for same in zip(*turns.values(), strict=True)
    ]
    seconds = {name: sum(turn.seconds for turn in each) for name, each in turns.items()}
    evened = {name: sum(map(Turn.seconds_for, each, lengths)) for name, each in turns.items()}
    for name, each in turns.items():
        prefilled, prefill_ms, written, writing_ms, accepted = (
            sum(turn.timings.get(key, 0) for turn in each)
            for key in ("prompt_n", "prompt_ms", "predicted_n", "predicted_ms", "draft_n_accepted")
        )
        print_row(
            f"`{title}`",
            name,
            f"{seconds[name]:.0f}",
            f"{seconds[name] / seconds['ours']:.2f}×",
            f"{evened[name] / evened['ours']:.2f}×",
            f"{prefilled:,} at {1000 * prefilled / prefill_ms:.1f}",
            f"{written:,} at {1000 * written / writing_ms:.1f}",
            f"{written / (written - accepted):.2f}",
        )
        print(f"{name} made {sum(turn.has_call for turn in each)} parsed calls.", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True, help="a GGUF file")
    parser.add_argument("--conversations", nargs="+", choices=CONVERSATIONS, default=list(CONVERSATIONS))
    parser.add_argument("--turns", type=int, help="stop each conversation after this many")
    parser.add_argument("--calls-as-text", action="store_true", help="see above")
    parser.add_argument("--peer", default=str(llama_source.SERVER))
    parser.add_argument(
        "--peer-flags",
        action="append",
        help="race a llama-server with these flags; repeat it for more. The default is eight settings, which "
        "all stay in memory",
    )
    parser.add_argument("--no-peer", action="store_true", help="run our server alone")
    parser.add_argument("--our-flags", default="", help="for experiments; the benchmark uses none")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every answer")
    given = parser.parse_args()

    print_header(*_HEADINGS)
    for conversation in given.conversations:
        with ExitStack() as stack:  # all new, so that no cache holds a prompt
            ours = stack.enter_context(start_server("-m", given.model, *shlex.split(given.our_flags)))
            clients: dict[str, Client] = {"ours": ours}
            for flags in () if given.no_peer else given.peer_flags or PEER_FLAGS:
                arguments = ["-m", given.model, "-c", DEFAULT_CONTEXT, "-np", 1, "-t", default_threads()]
                peer = stack.enter_context(start_peer(given.peer, [*arguments, *shlex.split(flags)]))
                clients[f"llama-server `{flags}`"] = Client(peer.port)
            for client in clients.values():
                ask(client, _WARM_UP)
            bodies = requests_of(conversation, calls_as_text=given.calls_as_text)[: given.turns]
            report(conversation, race(clients, bodies, verbose=given.verbose))


if __name__ == "__main__":
    main()
