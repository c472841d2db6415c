"""Writes the importance matrix with which a general drafter is quantised.

For each weight matrix it records the root mean square of every input, while the model reads its own answers
to some prompts.
"""

import argparse
import random
from collections import defaultdict
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from eagle3_gguf import Engine
from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.models.general import GENERAL_DRAFTERS
from eagle3_gguf.text.prompt_files import read_prompts

_TEXTS, _PROMPT_TOKENS, _ANSWER_TOKENS, _AT_ONCE = 64, 200, 96, 8


def answered(repository: str, prompts: Path) -> list[list[int]]:
    """Returns the tokens of some prompts, each followed by the model's answer."""
    cases = random.Random(0).sample(read_prompts(prompts), 4 * _TEXTS)
    with Engine(repository, no_draft=True, parallel=_AT_ONCE, ctx_size=512) as engine:
        short = [tokens for case in cases if len(tokens := engine.tokenize(case.prompt)) <= _PROMPT_TOKENS]
        sequences = [
            engine.prompter.start(tokens, Sampling(seed=0), _ANSWER_TOKENS, None, cache_prompt=True)
            for tokens in short[:_TEXTS]
        ]
        while waiting := [each for each in sequences if not each.ended]:
            engine.advance(waiting)
    return [each.tokens for each in sequences]


def input_sizes(repository: str, texts: list[list[int]]) -> dict[str, np.ndarray]:
    """Returns the root mean square of each matrix's inputs, by the matrix's name in a GGUF."""
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    squares: dict[str, list[torch.Tensor]] = defaultdict(list)

    def record(name: str, _: object, inputs: tuple[torch.Tensor]) -> None:
        # A text's first token is an attention sink, whose huge activations would drown the others'.
        squares[name].append(inputs[0][0, 1:].square().mean(0))

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            is_tied_head = name == "lm_head" and model.config.tie_word_embeddings
            tensor = "token_embd" if is_tied_head else names.get_name(name)
            module.register_forward_pre_hook(partial(record, f"{tensor}.weight"))
    with torch.inference_mode():
        for tokens in texts:
            model(torch.tensor([tokens]))
    return {name: torch.stack(each).mean(0).sqrt().half().numpy() for name, each in squares.items()}


def main() -> None:
    drafters = {each.name: each for each in GENERAL_DRAFTERS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("drafter", choices=drafters)
    parser.add_argument("--prompts", type=Path, required=True, help=f"At least {4 * _TEXTS} prompts.")
    given = parser.parse_args()
    drafter = drafters[given.drafter]
    sizes = input_sizes(drafter.repository, answered(drafter.repository, given.prompts))
    np.savez_compressed(drafter.imatrix, allow_pickle=False, **sizes)
    print(f"Wrote {drafter.imatrix}")


if __name__ == "__main__":
    main()
