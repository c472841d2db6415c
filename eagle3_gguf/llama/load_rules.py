"""Describes what a kind of model file needs when llama.cpp loads it. This module does not load llama.cpp."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from eagle3_convert.readers.gguf_header import GgufHeader


@dataclass(frozen=True)
class LoadRules:
    """The checks and settings for one kind of file. The defaults suit an ordinary model."""

    # Refuses a file that would make llama.cpp abort.
    preflight: Callable[[GgufHeader, Path], None] = lambda *_: None
    # Returns the metadata that llama.cpp should take in place of the file's.
    changed_keys: Callable[[GgufHeader], dict[str, int | bytes]] = lambda _: {}
    loads_tokenizer: bool = True
    # Whether a file with no head uses its target's. Otherwise its own embedding is its head.
    borrows_head: bool = False


ORDINARY_MODEL = LoadRules()
