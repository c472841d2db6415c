"""A model's tokens as strings of bytes, and its tokenizer for text that may start or end anywhere."""

import re
from functools import lru_cache

from eagle3_convert.files.text import split_at_stray_bytes
from eagle3_gguf.llama.model import LlamaModel

# Text is cut within runs of this many characters, since tokenizers are slow on long ones or refuse them.
_LONG_RUN = re.compile(r"(\S{200}|\s{200})")
_GUARDS = ("", "\n", "\0", "\x01")
_CACHED_TEXTS = 1 << 14
MAX_TOKEN_BYTES = 32  # Longer tokens are too rare to look for.


def is_continuation(byte: int) -> bool:
    """Returns whether a byte continues a UTF-8 character."""
    return byte & 0xC0 == 0x80


def starts_a_word(before: bytes, text: bytes) -> bool:
    """Returns whether `text` is a space and a word, in front of which tokenizers always end a token."""
    return text[:1] == b" " and text[1:2].isalpha() and not before[-1:].isspace()


class Vocabulary:
    """Spells a model's tokens, with control tokens spelled out, and turns any bytes into tokens."""

    def __init__(self, model: LlamaModel) -> None:
        self.model = model
        self.pieces = model.all_pieces()
        # Where two tokens have one spelling, the earlier is SentencePiece's fallback for a byte.
        self.token_of = dict(zip(self.pieces, range(len(self.pieces)), strict=True))
        self.token_of.pop(b"", None)
        # llama.cpp aborts if its SentencePiece tokenizer needs the token of a byte, and there is none.
        is_sentencepiece = model.header.text("tokenizer.ggml.model") == "llama"
        self._lacks_bytes = is_sentencepiece and any(
            bytes([each]) not in self.token_of for each in range(256)
        )
        # SentencePiece may put a space before a text. A guard in front of the text then takes that space.
        guards = ((guard, self.tokenize(guard)) for guard in _GUARDS)
        self._guard = next((each for each in guards if self._keeps_the_text(*each)), ("", []))
        self.split = lru_cache(_CACHED_TEXTS)(self.split_once)

    def tokenize(self, text: str) -> list[int]:
        """Returns the tokens of a whole text, with no BOS added."""
        if self._lacks_bytes:
            return self.split_greedily(text.encode())
        return self.model.tokenize(text, add_special=False)

    def _keeps_the_text(self, guard: str, guard_tokens: list[int]) -> bool:
        return all(
            self.spell(self.tokenize(guard + text)[len(guard_tokens) :]) == text.encode()
            for text in ("a", " a", "\n\n")
        )

    def spell(self, tokens: list[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    def split_once(self, text: bytes) -> list[int]:
        """Returns the tokens of some bytes from the middle of a text. `split` also remembers the result."""
        tokens: list[int] = []
        guard, guard_tokens = self._guard
        for part in split_at_stray_bytes(text):
            if isinstance(part, bytes):
                tokens += self.split_greedily(part)
                continue
            for run in filter(None, _LONG_RUN.split(part)):
                tokens += self.tokenize(guard + run)[len(guard_tokens) :]
        return tokens

    def split_unfinished(self, text: bytes, *, once: bool = False) -> list[int]:
        """Returns the tokens of a text that will go on.

        Some tokenizers join newlines at the end of a text, but not before a word, which is likelier to come.
        """
        split = self.split_once if once else self.split
        if text.endswith(b"\n\n") and self.spell((tokens := split(text + b"A"))[-1:]) == b"A":
            return tokens[:-1]
        return split(text)

    def split_greedily(self, text: bytes) -> list[int]:
        """Takes the longest token again and again. It drops any byte that the vocabulary lacks."""
        tokens, token_of = [], self.token_of
        while text:
            size = min(len(text), MAX_TOKEN_BYTES)
            while size > 1 and text[:size] not in token_of:
                size -= 1
            if (token := token_of.get(text[:size])) is not None:
                tokens.append(token)
            text = text[size:]
        return tokens
