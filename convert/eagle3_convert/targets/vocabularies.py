"""Lists the tokens of a byte-level BPE or a SentencePiece tokenizer, as GGUF metadata."""

import re
from typing import Any

from gguf import TokenType

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MIB, open_input, read_json_object, refuse_lfs_pointer
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.sources import Checkpoint
from eagle3_convert.writers import metadata

SENTENCEPIECE_FILE = "tokenizer.model"
MAX_SENTENCEPIECE_BYTES = 32 * MIB

AddedTokens = dict[int, Any]  # the objects that describe added tokens in the tokenizer's files, by id

_SPACE = "\u2581"  # SentencePiece spells a space this way.
_ADDED_SCORE, _PADDING_SCORE = -1000.0, -10000.0
# llama.cpp treats these as control tokens even where the tokenizer does not.
_LOOKS_SPECIAL = re.compile(
    "<\\|.*\\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\\[@BOS@\\]", re.DOTALL
)


def _padding(size: int) -> tuple[list[str], list[int]]:
    """Returns a vocabulary of unused tokens. Embedding tables are often padded past the last real token."""
    return [f"[PAD{id}]" for id in range(size)], [int(TokenType.UNUSED)] * size


def _added_type(token: dict[str, Any]) -> int:
    is_control = token.get("special") or _LOOKS_SPECIAL.fullmatch(token["content"])
    return int(TokenType.CONTROL if is_control else TokenType.USER_DEFINED)


def bpe_vocabulary(model: dict[str, Any], pre_tokenizer: str, added: AddedTokens, size: int) -> Metadata:
    """Converts the `model` section of a tokenizer.json."""
    tokens, types = _padding(size)
    ids = [*model["vocab"].values(), *added]
    if min(ids) < 0 or max(ids) >= size:
        raise ValueError(f"its ids run from {min(ids)} to {max(ids)}, but vocab_size is {size}")
    for token, id in model["vocab"].items():
        tokens[id], types[id] = token, int(TokenType.NORMAL)
    for id, token in added.items():
        tokens[id], types[id] = token["content"], _added_type(token)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    return {
        "tokenizer.ggml.model": metadata.text("gpt2"),
        "tokenizer.ggml.pre": metadata.text(pre_tokenizer),
        "tokenizer.ggml.tokens": metadata.texts(tokens),
        "tokenizer.ggml.token_type": metadata.integers(types),
        "tokenizer.ggml.merges": metadata.texts(merges),
    }


def sentencepiece_vocabulary(
    checkpoint: Checkpoint, added: AddedTokens, configured: AddedTokens, size: int
) -> Metadata:
    """Converts a tokenizer.model. `configured` holds the added tokens that tokenizer_config.json lists."""
    processor = _load_sentencepiece(checkpoint)
    if (pieces := processor.vocab_size()) > size:
        raise ValueError(f"its {SENTENCEPIECE_FILE} has {pieces} tokens, but vocab_size is {size}")
    (tokens, types), scores = _padding(size), [_PADDING_SCORE] * size
    tests = (
        (processor.is_unknown, TokenType.UNKNOWN),
        (processor.is_control, TokenType.CONTROL),
        (processor.is_unused, TokenType.UNUSED),
        (processor.is_byte, TokenType.BYTE),
    )
    for id in range(pieces):
        tokens[id], scores[id] = processor.id_to_piece(id), processor.get_score(id)
        types[id] = int(next((kind for test, kind in tests if test(id)), TokenType.NORMAL))

    name = "added_tokens.json"
    listed = read_json_object(checkpoint.fetch(name)) if checkpoint.has(name) else {}
    for id, token in ({id: {"content": text} for text, id in listed.items()} | added).items():
        if not 0 <= id < size:  # The text-only Gemma 3 models have no row for their image token.
            continue
        text, kind = token["content"], _added_type(token)
        if (
            id not in configured
            and tokens[id] == text
            and types[id] in (TokenType.UNKNOWN, TokenType.CONTROL)
        ):
            continue  # A tokenizer.json repeats the model's own special tokens.
        # llama.cpp looks for user-defined tokens in the text before it respells the spaces.
        tokens[id] = text.replace(_SPACE, " ") if kind == TokenType.USER_DEFINED else text
        types[id], scores[id] = kind, _ADDED_SCORE
    return {
        "tokenizer.ggml.model": metadata.text("llama"),
        "tokenizer.ggml.pre": metadata.text("default"),
        "tokenizer.ggml.tokens": metadata.texts(tokens),
        "tokenizer.ggml.scores": metadata.numbers(scores),
        "tokenizer.ggml.token_type": metadata.integers(types),
        "tokenizer.ggml.add_space_prefix": metadata.flag(processor.normalize("a").startswith(_SPACE)),
    }


def _load_sentencepiece(checkpoint: Checkpoint) -> Any:
    from sentencepiece import SentencePieceProcessor  # Most checkpoints don't need this library loaded.

    with open_input(path := checkpoint.fetch(SENTENCEPIECE_FILE)) as file:
        data = file.read(MAX_SENTENCEPIECE_BYTES + 1)
    refuse_lfs_pointer(data, path)
    if len(data) > MAX_SENTENCEPIECE_BYTES:
        limit = MAX_SENTENCEPIECE_BYTES // MIB
        raise Eagle3Error(f"{path} is over the limit of {limit} MiB. Check that it is the right file.")
    processor = SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(data)
    except (RuntimeError, OSError) as error:
        raise Eagle3Error(
            f"{path} is damaged, or is not a SentencePiece model. Download it again."
        ) from error
    return processor
