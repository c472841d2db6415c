"""Reads the sampling defaults that a model's makers stored in its GGUF, under `general.sampling`."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_gguf.config.sampling import ExtraSampling, Sampling

_PREFIX = "general.sampling."
# These are the keys that llama-server reads, by our names for their settings.
_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}
_DECIMALS = 6  # llama-server reads each value from text with this many decimals.

logger = logging.getLogger(__name__)


def _checked(header: GgufHeader, name: str, kind: type[Sampling | ExtraSampling]) -> Any:
    """Returns the stored value of one of `kind`'s settings, and refuses one that is out of range."""
    value = header.get(key := _PREFIX + _KEYS[name])
    with suppress(TypeError, ValueError, OverflowError, Eagle3Error):
        number: Any = type(getattr(kind, name))(round(float(value), _DECIMALS))
        kind(**{name: number})
        return number
    raise Eagle3Error(
        f"{header.name} stores {value!r:.40} as {key}, which is not a valid {name}. "
        "Give that setting yourself, or drop --gguf-sampling."
    )


def stored_sampling(
    header: GgufHeader, *kinds: type[Sampling | ExtraSampling], given: Collection[str] = ()
) -> dict[str, Any]:
    """Returns the stored values of the settings of `kinds`, by name, except for those that the user gave.

    It logs them, and warns of any stored key that cannot be applied.
    """
    stored = [key.removeprefix(_PREFIX) for key in header.metadata if key.startswith(_PREFIX)]
    kind_of = {each.name: kind for kind in kinds for each in fields(kind) if _KEYS.get(each.name) in stored}
    values = {name: _checked(header, name, kind) for name, kind in kind_of.items() if name not in given}
    if not stored:
        logger.info("%s stores no sampling defaults, so the usual ones apply.", header.name)
    if values:
        listed = ", ".join(f"{name} {value}" for name, value in values.items())
        logger.info("Sampling defaults from %s: %s.", header.name, listed)
    if unused := sorted(set(stored) - {_KEYS[name] for name in kind_of}):
        logger.warning("These stored sampling defaults have no effect here: %.200s.", ", ".join(unused))
    return values
