"""Turns bytes into text. No other module decodes a user's file, or decodes with losses."""

import codecs
import re

from eagle3_convert.errors import Eagle3Error


def decode_text(data: bytes, name: object) -> str:
    """Decodes a user's file, which is UTF-8, or UTF-16 with a byte-order mark. `name` is for the message."""
    is_utf_16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf_16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        if not is_utf_16 and b"\0" in data:
            raise _holds_nul(name) from error
        raise Eagle3Error(
            f"{name} is not {'UTF-16' if is_utf_16 else 'UTF-8'} text (byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise _holds_nul(name)
    return text


def _holds_nul(name: object) -> Eagle3Error:
    return Eagle3Error(
        f"{name} holds NUL characters, so it is binary, UTF-32, or UTF-16 with no byte-order mark. "
        "Save it as UTF-8."
    )


def without_byte_order_mark(data: bytes) -> bytes:
    """Drops UTF-8's byte-order mark, for a parser that takes bytes and checks them itself."""
    return data.removeprefix(codecs.BOM_UTF8)


def lossy_text(data: bytes) -> str:
    """Decodes bytes that must never be refused, such as a log line or part of a character in a token."""
    return data.decode(errors="replace")


def split_at_stray_bytes(data: bytes) -> list[str | bytes]:
    """Returns the runs of whole UTF-8 characters as text, and the bytes between those runs as they are."""
    parts = re.split("([\udc80-\udcff]+)", data.decode(errors="surrogateescape"))
    return [part.encode(errors="surrogateescape") if index % 2 else part for index, part in enumerate(parts)]


def valid_text(value: object) -> str:
    """Returns `str(value)` with "?" for each character that UTF-8 cannot encode.

    A file's name, or a string from JSON, can hold such characters (unpaired surrogates).
    """
    return str(value).encode(errors="replace").decode()
