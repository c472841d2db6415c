"""Asks `eagle3-gguf serve` and llama-server 20 questions that each need a tool, and counts the calls."""

import argparse
import json
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jsonschema

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.bench.peer import start_peer
from markdown_table import print_header, print_row

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support import llama_source
from tests.support.serving import CHAT, start_server

Json = dict[str, Any]

_TEXT, _NUMBER = {"type": "string"}, {"type": "number"}
# Each tool has a description and its parameters, all of which are required.
TOOLS: dict[str, tuple[str, Json]] = {
    "get_weather": ("Get the current weather in a city.", {"city": _TEXT}),
    "read_file": ("Read a file from the project.", {"path": _TEXT}),
    "convert_currency": (
        "Convert money at today's rate.",
        {"amount": _NUMBER, "source": _TEXT, "target": _TEXT},
    ),
    "set_light": (
        "Switch a room's light.",
        {"room": _TEXT, "state": {"type": "string", "enum": ["on", "off"]}},
    ),
}
QUESTIONS = {
    "get_weather": (
        "What is the weather in Oslo?",
        "Do I need an umbrella in Lisbon right now?",
        "How warm is it in São Paulo?",
        "Check the weather for Nairobi, please.",
        "Is it snowing in Sapporo at the moment?",
    ),
    "read_file": (
        "Show me what is in README.md.",
        "Open src/main.py.",
        "Which version does package.json give?",
        'Read the file "notes/to do.txt".',
        "What does .gitignore contain?",
    ),
    "convert_currency": (
        "Convert 100 USD to EUR.",
        "How many yen do I get for 25.50 pounds?",
        "What are 3000 Swedish kronor in dollars today?",
        "I have 75 CHF. How much is that in CAD?",
        "Change 12 euros into Indian rupees.",
    ),
    "set_light": (
        "Turn on the kitchen light.",
        "Switch off the light in the bedroom.",
        "It is dark in the garage. Can you fix that?",
        "Lights off in the hall, please.",
        "I need the light on in the study.",
    ),
}
SCHEMAS = {
    name: {"type": "object", "properties": properties, "required": list(properties)}
    for name, (_, properties) in TOOLS.items()
}
# Markup is a tag or a control token about tools or reasoning, or a call that was left as JSON.
_MARKUP = re.compile(r'<[^<>\s]*(tool|function|think)[^<>\s]*>|<\|[^<>]*>|\[TOOL_|"(name|arguments)"\s*:')
COLUMNS = ("Well-formed calls", "To the right tool", "Markup in content", "Errors")


def is_well_formed(function: Json) -> bool:
    """Returns whether a call names a tool, and has arguments in JSON that fit its schema."""
    try:
        jsonschema.validate(json.loads(function["arguments"]), SCHEMAS[function["name"]])
    except (KeyError, ValueError, jsonschema.ValidationError):
        return False
    return True


def score(message: Json, wanted: str) -> tuple[bool, bool, bool]:
    """Returns whether an answer counts in each of the first three `COLUMNS`."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    well_formed = bool(functions) and all(map(is_well_formed, functions))
    has_markup = bool(_MARKUP.search(message.get("content") or ""))
    return well_formed, well_formed and functions[0]["name"] == wanted, has_markup


def count(post: Callable[[str, Json], Json], options: argparse.Namespace) -> Counter[str]:
    """Asks every question greedily, and prints each answer to the standard error."""
    tools = [
        {"type": "function", "function": {"name": name, "description": text, "parameters": SCHEMAS[name]}}
        for name, (text, _) in TOOLS.items()
    ]
    system = [{"role": "system", "content": options.system}] if options.system else []
    counts: Counter[str] = Counter()
    for wanted, question in ((name, each) for name, questions in QUESTIONS.items() for each in questions):
        messages = [*system, {"role": "user", "content": question}]
        body = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": options.max_tokens}
        try:
            message = post(CHAT, body)["choices"][0]["message"]
        except (Eagle3Error, KeyError) as error:
            message = {"error": str(error)}
        print(question, json.dumps(message, ensure_ascii=False), file=sys.stderr)
        results = (*score(message, wanted), "error" in message)
        counts.update(column for column, result in zip(COLUMNS, results, strict=True) if result)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True, help="a GGUF file")
    parser.add_argument("--name", help="the name of its rows")
    parser.add_argument("--system", help="a system message, such as /no_think")
    parser.add_argument("-n", "--max-tokens", type=int, default=64)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--peer", default=str(llama_source.SERVER), help="the path of llama-server")
    options = parser.parse_args()
    if not shutil.which(options.peer):
        parser.error(
            "Build llama-server with `scripts/llama_source.py --server`, or give its path as --peer."
        )
    flags = ["-m", options.model, "-t", options.threads, "-c", 2048, "-np", 1]
    with start_server(*flags, "--no-draft") as server:
        rows = {"ours": count(lambda route, body: server.call(route, body)[1], options)}
    with start_peer(options.peer, flags) as peer:
        rows["llama-server"] = count(peer.post, options)
    print_header("Model", "Server", *COLUMNS)
    for server_name, counts in rows.items():
        print_row(options.name or Path(options.model).name, server_name, *(counts[each] for each in COLUMNS))


if __name__ == "__main__":
    main()
