"""Answers `/completion` and `/infill` in llama-server's own shape, whole or as a stream."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from eagle3_gguf.api.llama_server.line_limits import LineLimits
from eagle3_gguf.api.llama_server.requests import NativeRequest
from eagle3_gguf.api.openai.logprobs import LogprobQueue, chat_logprobs
from eagle3_gguf.api.openai.replies import joined
from eagle3_gguf.api.openai.requests import CompletionRequest, GenerationRequest
from eagle3_gguf.api.openai.usage import timings
from eagle3_gguf.api.reply import BaseReply, Json
from eagle3_gguf.api.service import Defaults, Service
from eagle3_gguf.results import Piece, Result
from eagle3_gguf.text.prompter import Prompter


def default_settings(defaults: Defaults) -> Json:
    """Returns the server's sampling settings under llama-server's names."""
    limit = -1 if defaults.max_tokens is None else defaults.max_tokens
    settings = asdict(defaults.sampling) | asdict(defaults.fine)
    return settings | {"n_predict": limit, "max_tokens": limit, "stop": defaults.stop}


def _selected(reply: Json, paths: list[str]) -> Json:
    """Returns the values at paths such as `timings/prompt_n`, with each path as the key of its value."""
    found = {}
    for path in paths:
        value: Any = reply
        for key in path.split("/", 3):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            found[path] = value
    return found if paths else reply


class NativeReply(BaseReply):
    """Starts `request.n` answers to each of the prompts, and formats them."""

    def __init__(
        self, service: Service, prompter: Prompter, request: NativeRequest, prompts: list[list[int]]
    ) -> None:
        super().__init__([], streams=request.stream, per_prompt=request.n)
        self._request, self._name, self._model = request, service.name, prompter.model
        self._context_size = prompter.context_size
        # An n_predict of 0 asks for a prefill into the prompt cache. That yields a token, which is not sent.
        self._only_prefills = request.n_predict == 0
        shared = {name: getattr(request, name) for name in GenerationRequest.model_fields}
        shared |= {"logprobs": request.n_probs or None} | ({"n_predict": 1} if self._only_prefills else {})
        self._limits: list[LineLimits] = []
        for prompt in prompts:
            limits = LineLimits(self._model, len(prompt), request.n_indent, request.t_max_predict_ms)
            completion = CompletionRequest.model_construct(prompt=prompt, **shared)
            hook = limits.should_halt if limits.is_active else None
            self.sequences += service.complete(completion, should_halt=hook).sequences
            self._limits.append(limits)
        self._prompts = list(map(prompter.detokenize, prompts))
        self._texts = [""] * len(self.sequences)
        self._logprobs = [LogprobQueue(self._model) for _ in self.sequences]
        settings = default_settings(service.defaults)
        self._settings = settings | request.model_dump(include=set(settings), exclude_none=True)

    def _own_tokens(self, index: int, tokens: list[int], result: Result | None) -> list[int]:
        """Returns the tokens, without the last if a line limit forced it or only a prefill was asked for."""
        halted = result and self._limits[index // self.per_prompt].has_halted(result.tokens)
        return tokens[:-1] if halted or self._only_prefills else tokens

    def _progress(self, index: int, pieces: list[Piece]) -> Json:
        """Returns the fields for the new pieces of one answer."""
        piece, sequence, limits = (
            joined(pieces),
            self.sequences[index],
            self._limits[index // self.per_prompt],
        )
        if self._only_prefills:
            piece = Piece("", [], piece.result)
        sent = len(limits.cut(self._texts[index]))
        self._texts[index] += piece.text
        fields = {
            "index": index,
            "content": limits.cut(self._texts[index])[sent:],
            "tokens": self._own_tokens(index, [each for one in pieces for each in one.tokens], piece.result),
            "stop": False,
            "tokens_predicted": len(sequence.tokens) - sequence.prompt_length,
            "tokens_evaluated": sequence.prompt_length,
        }
        if logprobs := self._logprobs[index].release(piece):
            fields["completion_probabilities"] = chat_logprobs(self._model, logprobs)["content"]
        return fields | ({"timings": timings(sequence)} if self._request.timings_per_token else {})

    def _ending(self, index: int, result: Result, progress: Json) -> Json:
        """Returns an answer's final reply, which adds its totals and its stop type to `progress`."""
        sequence, tokens = self.sequences[index], self._own_tokens(index, result.tokens, result)
        is_cut = result.finish_reason == "length" or tokens != result.tokens
        ending = {
            "tokens": tokens if self._request.return_tokens and not self.streams else [],
            "stop": True,
            "model": self._name,
            "tokens_predicted": len(tokens),
            "tokens_evaluated": sequence.prompt_length,
            "tokens_cached": sequence.prompt_length + max(len(tokens) - 1, 0),
            "generation_settings": self._settings,
            "prompt": self._prompts[index // self.per_prompt],
            "has_new_line": "\n" in self._texts[index],
            "truncated": result.finish_reason == "length" and len(sequence.tokens) == self._context_size,
            "stop_type": "limit" if is_cut else "word" if sequence.stop_string else "eos",
            "stopping_word": sequence.stop_string or "",
            "timings": timings(sequence),
        }
        return _selected(progress | ending, self._request.response_fields)

    def chunks(self, index: int, pieces: list[Piece]) -> list[Json]:
        chunks = [self._progress(index, pieces)]
        if result := pieces[-1].result:
            chunks.append(self._ending(index, result, {"index": index, "content": ""}))
        return chunks

    def whole(self, answers: Iterable[list[Piece]]) -> Json | list[Json]:
        """Returns the one answer, or a list if there are several."""
        endings = [
            self._ending(index, result, self._progress(index, pieces))
            for index, pieces in enumerate(answers)
            if (result := pieces[-1].result)
        ]
        return endings[0] if len(endings) == 1 else endings
