"""The methods of llama-cpp-python's `Llama`, with its arguments, defaults and results."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eagle3_gguf.decoding.logits_processors import Hook
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.results import Piece
from eagle3_gguf.text.prompter import Prompter

if TYPE_CHECKING:
    from eagle3_gguf.api.llama_cpp_python.adapter import Adapter

Json = dict[str, Any]


class LlamaCppPythonMethods(ABC):
    """Gives `Engine` and `Llama` these methods. A subclass supplies two attributes and runs sequences."""

    prompter: Prompter
    model_path: Path

    @abstractmethod
    def _run(self, sequence: TokenSequence) -> Generator[Piece, None, None]:
        """Runs a sequence, and yields its pieces as they are generated."""

    @abstractmethod
    def _run_to_end(self, sequence: TokenSequence) -> list[Piece]:
        """Runs a sequence to its end, and returns all its pieces."""

    @cached_property
    def _adapter(self) -> "Adapter":
        # Importing pydantic at the top would slow the start of every command.
        from eagle3_gguf.api.llama_cpp_python.adapter import Adapter

        return Adapter(self.prompter, str(self.model_path), self._run, self._run_to_end)

    def _complete(self, arguments: Json) -> Json | Iterator[Json]:
        return self._adapter.complete(arguments)

    def _chat(self, arguments: Json) -> Json | Iterator[Json]:
        return self._adapter.chat(arguments)

    def create_completion(
        self, prompt: str | Sequence[int], suffix: str | None = None, max_tokens: int | None = 16,
        temperature: float = 0.8, top_p: float = 0.95, min_p: float = 0.05, typical_p: float = 1.0,
        logprobs: int | None = None, echo: bool = False, stop: str | Sequence[str] | None = (),
        frequency_penalty: float = 0.0, presence_penalty: float = 0.0, repeat_penalty: float = 1.0,
        top_k: int = 40, stream: bool = False, seed: int | None = None, tfs_z: float = 1.0,
        mirostat_mode: int = 0, mirostat_tau: float = 5.0, mirostat_eta: float = 0.1,
        model: str | None = None, stopping_criteria: Hook | None = None,
        logits_processor: Hook | Sequence[Hook] | None = None, grammar: object = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Json | Iterator[Json]:  # fmt: skip
        """Continues `prompt`. `tfs_z` does nothing, as in llama-cpp-python."""
        arguments = dict(locals())
        return self._complete(arguments)

    __call__ = create_completion

    def create_chat_completion(
        self, messages: Sequence[Mapping[str, Any]], functions: Sequence[Json] | None = None,
        function_call: str | Json | None = None, tools: Sequence[Json] | None = None,
        tool_choice: str | Json | None = None, temperature: float = 0.2, top_p: float = 0.95,
        top_k: int = 40, min_p: float = 0.05, typical_p: float = 1.0, stream: bool = False,
        stop: str | Sequence[str] | None = (), seed: int | None = None, response_format: Json | None = None,
        max_tokens: int | None = None, presence_penalty: float = 0.0, frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0, tfs_z: float = 1.0, mirostat_mode: int = 0, mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1, model: str | None = None,
        logits_processor: Hook | Sequence[Hook] | None = None, grammar: object = None,
        logit_bias: Mapping[int, float] | None = None, logprobs: bool | None = None,
        top_logprobs: int | None = None,
    ) -> Json | Iterator[Json]:  # fmt: skip
        """Answers `messages`. Reasoning stays in the content, as in llama-cpp-python."""
        arguments = dict(locals())
        return self._chat(arguments)
