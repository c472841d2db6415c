"""Measures peak resident memory with and without the default drafter, as `bench` does, and prints a table."""

import argparse

from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import tokenize_cases
from eagle3_gguf.bench.peak_memory import measure_peaks
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.text.prompt_files import read_prompts
from markdown_table import print_header, print_row

_ANSWER_TOKENS, _CONTEXT = 64, 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a target that has a default drafter")
    parser.add_argument("--peer", required=True, help="the path of llama-server")
    parser.add_argument("--name", help="the row's name")
    given = parser.parse_args()
    with Engine(given.model, ctx_size=_CONTEXT) as ours:
        prompts = tokenize_cases(ours, read_prompts(BUNDLED_PROMPTS), _ANSWER_TOKENS)
        arguments = {"model": ours.model_path, "draft": ours.draft_path, "ctx_size": _CONTEXT}
        peaks = measure_peaks(ours, arguments, prompts, _ANSWER_TOKENS, given.peer)
    cells = [
        f"{peaks[name][key] / 1e6:,.0f}" if name in peaks else ""
        for name in ("ours", "peer")
        for key in ("plain_bytes", "drafter_bytes")
    ]
    print_header(
        "Target", "Ours with `--no-draft`, MB", "Drafting adds", "llama-server", "The same drafter adds"
    )
    print_row(given.name or given.model, *cells)


if __name__ == "__main__":
    main()
