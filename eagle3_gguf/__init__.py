"""This package does speculative decoding with EAGLE-3 drafters on llama.cpp."""

from typing import TYPE_CHECKING

from eagle3_convert import _moved
from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.results import Piece, Result, Stats

if TYPE_CHECKING:
    from eagle3_gguf.drop_in import Llama, LlamaGrammar, LogitsProcessorList, StoppingCriteriaList
    from eagle3_gguf.engine import Engine

__all__ = [
    "Eagle3Error",
    "Engine",
    "Llama",
    "LlamaGrammar",
    "LogitsProcessorList",
    "Piece",
    "Result",
    "Stats",
    "StoppingCriteriaList",
]

_moved.install(__name__)


def __getattr__(name: str) -> object:
    # Importing the engine loads llama.cpp, which converting must not depend on.
    if name == "Engine":
        from eagle3_gguf.engine import Engine

        return Engine
    if name in __all__:
        from eagle3_gguf import drop_in

        return getattr(drop_in, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
