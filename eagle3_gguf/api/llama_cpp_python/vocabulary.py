"""A model's tokenizer and metadata, in the forms that llama-cpp-python gives them."""

from collections.abc import Sequence

from eagle3_convert.files.text import lossy_text
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.api.llama_cpp_python.errors import ArgumentError
from eagle3_gguf.text.prompter import Prompter


class Tokenizer:
    """Has the methods of `LlamaTokenizer`. With `special`, control tokens are read and written as text."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        if not isinstance(text, bytes | bytearray):
            raise ArgumentError(f"tokenize was given {type(text).__name__}. Give bytes, as in text.encode().")
        try:
            return self.encode(text.decode(), add_bos, special)
        except UnicodeDecodeError as error:
            raise ArgumentError(
                f"The text is not UTF-8 at byte {error.start}. Give whole characters."
            ) from error

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        """Returns the tokens' bytes, which never depend on `prev_tokens`."""
        model, ids = self._prompter.model, self._prompter.checked_ids(tokens)
        data = b"".join([model.piece(token, special=special) for token in ids])
        # SentencePiece puts a space in front of a text, which was never a part of it.
        return data.removeprefix(b" ") if ids[:1] == [model.bos] else data

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._prompter.split(text, add_special=add_bos, parse_special=special)

    def decode(self, tokens: Sequence[int]) -> str:
        return lossy_text(self.detokenize(tokens))


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return lossy_text(value)
    return f"{value:f}" if isinstance(value, float) else str(value).lower()


def metadata_of(header: GgufHeader) -> dict[str, str]:
    """Returns every value that is not an array, as llama.cpp prints it."""
    values = {key: entry.value for key, entry in header.metadata.items()}
    return {key: _as_text(value) for key, value in values.items() if not isinstance(value, list)}
