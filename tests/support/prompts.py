"""Makes the prompts and the request bodies that tests send."""

import json

import numpy as np

from eagle3_gguf.text.prompt_files import PromptCase

PROMPT = [40, 77, 130, 9, 201, 55, 18, 99, 250, 64, 33, 120]


def random_cases(count, seed=0):
    random = np.random.default_rng(seed)
    texts = ("".join(map(chr, random.integers(97, 123, random.integers(3, 30)))) for _ in range(count))
    return [PromptCase("", text, f"Line {number}") for number, text in enumerate(texts, 1)]


def chat_of(text="Hi", **fields):
    """Returns the body of a greedy chat request with one message."""
    return {"model": "any", "messages": [{"role": "user", "content": text}], "temperature": 0} | fields


def saying(text):
    """Returns a grammar that allows only this text."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"
