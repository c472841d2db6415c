"""Makes the tokens of the prompts of `/completion` and `/infill`, as llama-server lays them out."""

from collections.abc import Sequence
from typing import Any

from eagle3_gguf.api.llama_server.requests import ExtraChunk, InfillRequest, NativeCompletionRequest
from eagle3_gguf.api.openai.requests import MAX_CHOICES, RequestError
from eagle3_gguf.text.prompter import Prompter

MAX_TOKENIZED = 1 << 20  # This many characters are tokenized for one request, at most.
_WINDOW = 2048  # The prefix and the suffix share this many tokens. It is llama-server's default batch size.
_ANSWER_ROOM = 256


def check_length(length: int) -> None:
    """Refuses a text or a list of tokens that would take too long to convert."""
    if length > MAX_TOKENIZED:
        raise RequestError(
            f"That is over the limit of {MAX_TOKENIZED} characters or tokens. Send it in parts."
        )


def _mixed_tokens(prompter: Prompter, prompt: str | Sequence[int | str]) -> list[int]:
    if isinstance(prompt, str):
        return prompter.tokenize(prompt, raw=True)
    check_length(sum(len(part) + 1 if isinstance(part, str) else 1 for part in prompt))
    return [
        token
        for number, part in enumerate(prompt)
        for token in (prompter.split(part, add_special=not number) if isinstance(part, str) else [part])
    ]


def completion_prompts(prompter: Prompter, request: NativeCompletionRequest) -> list[list[int]]:
    """Returns the tokens of each prompt. A list is one prompt if it holds a token id, or else several."""
    given: Any = request.prompt
    is_single = isinstance(given, str) or not given or any(isinstance(part, int) for part in given)
    if is_single and any(isinstance(part, list) for part in given):
        raise RequestError("prompt has both token ids and lists. Put each prompt in a list.", "prompt")
    prompts = [given] if is_single else given
    if len(prompts) * request.n > MAX_CHOICES:
        raise RequestError(f"That makes over {MAX_CHOICES} answers. Ask for fewer.", "prompt")
    return [_mixed_tokens(prompter, prompt) for prompt in prompts]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]


def _other_files(prompter: Prompter, chunks: list[ExtraChunk]) -> list[int]:
    """Returns the chunks as the files of a repository, if the model has tokens for that, or as snippets."""

    def plain(text: str) -> list[int]:
        return prompter.split(text, parse_special=False)

    def heading(filename: str) -> list[int]:
        return plain("\n\n--- snippet ---\n\n") if separator is None else [separator, *plain(f"{filename}\n")]

    repository, separator = map(prompter.model.fim_token, ("rep", "sep"))
    tokens = [] if repository is None else [repository, *plain("myproject\n")]
    for chunk in chunks:
        tokens += heading(chunk.filename) + plain(chunk.text)
    return tokens if separator is None else tokens + heading("filename")


def infill_prompt(prompter: Prompter, request: InfillRequest) -> list[int]:
    """Returns the tokens of a fill-in-the-middle prompt. Text far from the cursor is dropped to fit."""
    model, context = prompter.model, prompter.context_size
    before, after, middle = map(model.fim_token, ("pre", "suf", "mid"))
    if before is None or after is None or middle is None:
        raise RequestError(
            "This model has no fill-in-the-middle tokens. Serve one that has, such as Qwen2.5-Coder."
        )
    texts = (request.input_prefix, request.input_suffix, request.prompt)
    check_length(sum(map(len, texts)) + sum(len(each.text + each.filename) for each in request.input_extra))
    prefix, suffix = (prompter.split(text, parse_special=False) for text in texts[:2])
    line = prompter.split(request.prompt)
    # These sizes do not depend on the request, so the other files stay in the prompt cache between requests.
    window = min(_WINDOW, context // 2)
    others = _last(
        _other_files(prompter, request.input_extra), context - window - min(_ANSWER_ROOM, window // 2)
    )
    prefix, suffix = _last(prefix, 3 * (window // 4)), suffix[: max(window // 4 - 2 - len(line), 0)]
    start = [model.bos] if model.adds_bos else []
    return [*others, *start, before, *prefix, *line, after, *suffix, middle]
