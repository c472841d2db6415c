"""Reads the attention layout of a Gemma 4 GGUF, and checks an assistant against its target."""

from typing import NamedTuple

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import TargetFacts

ASSISTANT_ARCHITECTURE, TARGET_ARCHITECTURE = "gemma4-assistant", "gemma4"


class LayerCache(NamedTuple):
    """The shape of the keys and values that one layer attends to."""

    is_sliding: bool
    heads: int
    head_size: int

    def __str__(self) -> str:
        kind = "sliding-window" if self.is_sliding else "full"
        return f"{kind} attention over {self.heads} KV heads of {self.head_size}"


def per_layer(header: GgufHeader, key: str) -> list[int]:
    """Returns a setting's value for each layer. The file may give one value for all of them."""
    layers, value = header.count("block_count"), header.get(name := f"{header.architecture}.{key}")
    if isinstance(value, int) and value >= 0 and layers <= len(header.tensors):
        return [value] * layers
    if isinstance(value, list) and len(value) == layers and all(isinstance(each, int) for each in value):
        return value
    raise Eagle3Error(f"{header.name} has no valid {name} for its layers. Convert or download it again.")


def layer_caches(header: GgufHeader) -> list[LayerCache]:
    """Returns what each layer of a Gemma 4 model, or of its assistant, attends to."""
    pattern = per_layer(header, "attention.sliding_window_pattern")
    return [
        LayerCache(bool(slides), heads, header.count(f"attention.key_length{'_swa' if slides else ''}"))
        for slides, heads in zip(pattern, per_layer(header, "attention.head_count_kv"), strict=True)
    ]


def check_assistant_target(target: TargetFacts, assistant: GgufHeader) -> None:
    """Refuses a target of another architecture, hidden size or vocabulary."""
    if target.architecture not in (TARGET_ARCHITECTURE, ""):
        raise target.mismatch(assistant.name, f"it drafts for Gemma 4, not for a {target.architecture} model")
    target.check_made_for(assistant, width=assistant.count("embedding_length_out"), taps=[])


def check_shared_cache(target: GgufHeader, assistant: GgufHeader) -> None:
    """Refuses a target whose KV cache is not laid out as the assistant reads it.

    llama.cpp gives the assistant's layers the keys and values of the target's last two layers, unchecked.
    """
    facts = TargetFacts.from_header(target)
    check_assistant_target(facts, assistant)
    shared = layer_caches(target)[-2:]
    if [each.is_sliding for each in shared] != [True, False]:
        raise facts.mismatch(assistant.name, "the target does not end in a sliding-window and a full layer")
    for wanted in layer_caches(assistant):
        if wanted != (offered := shared[0 if wanted.is_sliding else 1]):
            raise facts.mismatch(assistant.name, f"it expects {wanted}, not {offered}")
    wanted_window, window = (each.count("attention.sliding_window") for each in (assistant, target))
    if wanted_window > window:
        raise facts.mismatch(assistant.name, f"it expects a sliding window of {wanted_window}, not {window}")
