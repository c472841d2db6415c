"""Formats logprobs for chat replies and for completion replies."""

from collections import deque
from typing import Any

from eagle3_convert.files.text import lossy_text
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.results import Logprob, Piece


class LogprobQueue:
    """Holds back each logprob until its token's text is sent, so that none is sent for a stop string."""

    def __init__(self, model: LlamaModel) -> None:
        self._model = model
        self._waiting: deque[Logprob] = deque()
        self._ahead = 0  # The released text is this many bytes ahead of the released tokens.

    def release(self, piece: Piece) -> list[Logprob]:
        """Queues the piece's logprobs, except an EOS's, and returns those whose text has now been sent."""
        self._waiting += [each for each in piece.logprobs if not self._model.ends_answer(each.token)]
        self._ahead += len(piece.text.encode())
        released = []
        was_cut = piece.result is None or piece.result.finish_reason == "stop"
        while self._waiting and (self._ahead > 0 or not was_cut):
            released.append(self._waiting.popleft())
            self._ahead -= len(self._model.piece(released[-1].token))
        return released


def _text(model: LlamaModel, token: int) -> str:
    return lossy_text(model.piece(token, special=True))


def _entry(model: LlamaModel, token: int, logprob: float) -> dict[str, Any]:
    data = list(model.piece(token, special=True))
    return {"id": token, "token": _text(model, token), "logprob": logprob, "bytes": data}


def chat_logprobs(model: LlamaModel, logprobs: list[Logprob]) -> dict[str, Any]:
    """Returns the `logprobs` field of a chat choice."""
    content = [
        _entry(model, each.token, each.logprob)
        | {"top_logprobs": [_entry(model, *top) for top in each.likeliest]}
        for each in logprobs
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(model: LlamaModel, logprobs: list[Logprob], offset: int) -> dict[str, Any]:
    """Returns the `logprobs` field of a completion choice, whose text starts at character `offset`.

    It has OpenAI's lists, and also the `content` that llama-server gives instead.
    """
    tokens, offsets = [_text(model, each.token) for each in logprobs], []
    for token in tokens:
        offsets.append(offset)
        offset += len(token)
    return {
        "tokens": tokens,
        "text_offset": offsets,
        "token_logprobs": [each.logprob for each in logprobs],
        "top_logprobs": [
            {_text(model, token): value for token, value in (*each.likeliest, (each.token, each.logprob))}
            for each in logprobs
        ],
        "content": chat_logprobs(model, logprobs)["content"],
    }
