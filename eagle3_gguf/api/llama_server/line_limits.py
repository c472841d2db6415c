"""Ends a suggestion for an editor where its indentation drops, or at a line's end once time is up."""

import re
import time

import numpy as np
from numpy.typing import NDArray

from eagle3_convert.files.text import lossy_text
from eagle3_gguf.llama.model import LlamaModel


class LineLimits:
    """llama-server's `n_indent` and `t_max_predict_ms`, for the answers to one prompt. Zero is no limit."""

    def __init__(self, model: LlamaModel, prompt_length: int, indent: int, milliseconds: float) -> None:
        self._model, self._prompt_length, self._indent = model, prompt_length, indent
        self._seconds = milliseconds / 1000
        self.is_active = indent > 0 or milliseconds > 0
        self._outdent = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])") if indent else None
        self._started: float | None = None
        self._halted: list[list[int]] = []

    def cut(self, text: str) -> str:
        """Returns the text up to and including the first indentation that is too short."""
        found = self._outdent.search(text) if self._outdent else None
        return text[: found.end()] if found else text

    def should_halt(self, tokens: NDArray[np.int32], _logits: object) -> bool:
        """Returns whether a limit is reached. It runs before each token, and times from its first call."""
        now, answer = time.monotonic(), tokens[self._prompt_length :]
        self._started = self._started or now
        pieces = [self._model.in_answer(token) or b"" for token in answer[-self._indent - 1 :].tolist()]
        tail = lossy_text(b"".join(pieces))
        is_late = 0 < self._seconds < now - self._started and b"\n" in b"".join(pieces[-1:])
        if halts := is_late or self.cut(tail) != tail:
            self._halted.append(answer.tolist())
        return halts

    def has_halted(self, answer: list[int]) -> bool:
        """Returns whether the hook ended this answer, whose last token is then not the model's."""
        return answer[:-1] in self._halted
