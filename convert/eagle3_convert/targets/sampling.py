"""Converts the sampling settings that a model's authors recommend, which are llama-server's defaults."""

from gguf import GGUFValue, GGUFValueType

from eagle3_convert.files.inputs import read_json_object
from eagle3_convert.readers.config import MAX_COUNT
from eagle3_convert.readers.gguf_header import Metadata
from eagle3_convert.readers.sources import Checkpoint

_FILE = "generation_config.json"
_SETTINGS = {
    "top_k": ("top_k", int, GGUFValueType.INT32),
    "top_p": ("top_p", float, GGUFValueType.FLOAT32),
    "min_p": ("min_p", float, GGUFValueType.FLOAT32),
    "temperature": ("temp", float, GGUFValueType.FLOAT32),
    "repetition_penalty": ("penalty_repeat", float, GGUFValueType.FLOAT32),
}


def recommended_sampling(checkpoint: Checkpoint) -> Metadata:
    """Returns the `general.sampling.*` metadata. It is only advice, so unusable values are left out."""
    values = read_json_object(checkpoint.fetch(_FILE)) if checkpoint.has(_FILE) else {}
    return {
        f"general.sampling.{name}": GGUFValue(kind(values[key]), stored_as)
        for key, (name, kind, stored_as) in _SETTINGS.items()
        if type(values.get(key)) in (int, kind) and abs(values[key]) <= MAX_COUNT
    }
