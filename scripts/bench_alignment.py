"""Compares a draft model's live acceptance with a replay of the finished answers.

In the replay, the draft model reads each whole answer as its own tokenizer cuts it. A token of the target
counts as guessed if the model's first choice is right for each of its own tokens that overlaps it. So the
replay never meets a text that ends inside a token, and the difference is what the seams between the
vocabularies cost.
"""

import argparse
from itertools import accumulate
from pathlib import Path

from eagle3_gguf import Engine
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.drafters.small_model.byte_alignment import ByteAlignment
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.text.prompt_files import PromptCase, read_prompts

_CHAIN, _CONTEXT, _BATCH = 3, 2048, 64


def right_first_choices(context: TargetContext, tokens: list[int]) -> list[bool]:
    """Returns for each token whether the model would have chosen it after those before."""
    context.truncate(0, 0)
    choices = [-1]
    for start in range(0, len(tokens), _BATCH):
        batch = Batch()
        batch.extend(tokens[start : start + _BATCH], start, (0,), output=True)
        context.decode(batch)
        choices += map(context.best_token, range(len(batch)))
    return [choice == token for choice, token in zip(choices, tokens, strict=False)]


def spans_from_the_end(model: LlamaModel, tokens: list[int]) -> list[tuple[int, int]]:
    """Returns for each token how many bytes lie after its end, and after its start."""
    sizes = [len(model.piece(token, special=True)) for token in reversed(tokens)]
    return [(total - size, total) for size, total in zip(sizes, accumulate(sizes), strict=True)][::-1]


def replayed_rounds(guessed: list[bool]) -> int:
    """Returns the passes that chains would take for an answer, after the one that gives its first token."""
    rounds, position = 0, 1
    while position < len(guessed):
        chain = [*guessed[position : position + _CHAIN], False]
        rounds, position = rounds + 1, position + chain.index(False) + 1
    return rounds


def compare(
    model: str | Path, draft: str | None, cases: list[PromptCase], max_tokens: int
) -> tuple[float, float]:
    """Returns the tokens for each pass of the target, live and in the replay."""
    tokens = live = replayed = 0
    with Engine(model, draft, chain=_CHAIN, ctx_size=_CONTEXT) as engine:
        if engine.draft_path is None:
            raise SystemExit("The target has no draft model. Give one with -md.")
        target = engine.prompter.model
        with LlamaModel(engine.draft_path) as small:
            alignment = ByteAlignment(target, small)
            context = TargetContext(
                small,
                cells=2 * _CONTEXT,
                lanes=1,
                batch_size=_BATCH,
                outputs=_BATCH,
                threads=engine.threads,
                taps=[],
            )
            for case in cases:
                prompt = engine.tokenize(case.prompt)
                result = engine.generate(prompt, max_tokens=max_tokens, temperature=0)
                # The last token is never a draft, and may be an end of turn that the two spell differently.
                answer, transcript = result.tokens[:-1], alignment.new_transcript()
                transcript.update(prompt + answer, 0)
                right = right_first_choices(context, transcript.tokens)
                spans = zip(spans_from_the_end(small, transcript.tokens), right, strict=True)
                missed = [span for span, is_right in spans if not is_right]
                guessed = [
                    not any(near < end and start < far for near, far in missed)
                    for start, end in spans_from_the_end(target, answer)
                ]
                tokens, live = tokens + len(answer), live + result.stats.rounds
                replayed += replayed_rounds([*guessed, False])
    return tokens / live, tokens / replayed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-md", "--draft")
    parser.add_argument("--prompts", type=Path, default=BUNDLED_PROMPTS)
    parser.add_argument("-n", "--max-tokens", type=int, default=128)
    given = parser.parse_args()
    live, replayed = compare(given.model, given.draft, read_prompts(given.prompts), given.max_tokens)
    print(f"Tokens a pass with chains of {_CHAIN}: {live:.2f} live, and {replayed:.2f} in the replay.")


if __name__ == "__main__":
    main()
