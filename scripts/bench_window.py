"""Measures the acceptance length of the same questions, alone and at the end of a long conversation."""

import argparse
from itertools import cycle

from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.config.limits import DEFAULT_DRAFT_WINDOW
from eagle3_gguf.text.prompt_files import read_prompts

ANSWER = 128
Turns = list[dict[str, str]]


def long_conversation(engine: Engine, prompts: list[str], tokens: int) -> Turns:
    turns: Turns = []
    for seed, prompt in enumerate(cycle(prompts)):
        answer = engine.generate(prompt, seed=seed, max_tokens=2 * ANSWER).text
        turns += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        if len(engine.tokenize(turns)) >= tokens:
            break
    return turns


def acceptance_length(engine: Engine, history: Turns, questions: list[str]) -> float:
    chats = ([*history, {"role": "user", "content": question}] for question in questions)
    stats = [
        engine.generate(chat, temperature=0, max_tokens=ANSWER, cache_prompt=True).stats for chat in chats
    ]
    return 1 + sum(each.draft_n_accepted for each in stats) / sum(each.rounds for each in stats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model")
    parser.add_argument("-md", "--model-draft")
    parser.add_argument("--context", type=int, default=4096)
    given = parser.parse_args()
    questions, earlier = (
        [str(case.prompt) for case in read_prompts(path)]
        for path in (BUNDLED_PROMPTS, BUNDLED_PROMPTS.with_name("edit-prompts.jsonl"))
    )
    size = given.context + 2048
    history: Turns = []
    for window in (DEFAULT_DRAFT_WINDOW, size):
        with Engine(given.model, given.model_draft, chain=3, ctx_size=size, draft_window=window) as engine:
            if not history:
                print(f"Alone: {acceptance_length(engine, [], questions):.2f}", flush=True)
                history = long_conversation(engine, earlier, given.context)
            length = acceptance_length(engine, history, questions)
            print(f"After {len(engine.tokenize(history))} tokens, window {window}: {length:.2f}", flush=True)


if __name__ == "__main__":
    main()
