"""Reads a block drafter's header for our own graph, which runs DFlash and DSpark with Qwen3's layers."""

from eagle3_convert.block.facts import QWEN3, BlockFacts
from eagle3_convert.drafters.layer_options import USUAL_ACTIVATION
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import header_tokens
from eagle3_gguf.graph.settings import LayerSettings, Shapes, UnsupportedFileError, head_rows

_ONLY_IN_LLAMA_CPP = ("dflash.attention.scale", "dflash.attention.rope_pattern")
_SCALES = ("dflash.embedding_scale", "dflash.attention.value_scale")


def own_graph_settings(header: GgufHeader) -> LayerSettings:
    """Returns the settings for our own graph, or raises `UnsupportedFileError`."""
    facts = BlockFacts.read(header)
    if facts.backbone != QWEN3 or facts.lattice_method:
        raise UnsupportedFileError(f"it is a {facts.method} drafter with {facts.backbone}'s layers")
    odd = [key for key in _SCALES if not isinstance(header.get(key, 1.0), float)]
    if found := odd + [key for key in _ONLY_IN_LLAMA_CPP if key in header.metadata]:
        raise UnsupportedFileError(f"it sets {found[0]}")
    settings = LayerSettings.read(header, sliding_window=facts.sliding_window, rotates_halves=True)
    if settings.activation != USUAL_ACTIVATION:
        raise UnsupportedFileError(f"its activation is {settings.activation}")
    width = settings.width
    required: Shapes = {"fc.weight": (width, len(facts.taps) * width), "enc.output_norm.weight": (width,)}
    optional: Shapes = {}
    for index in range(len(settings.windows)):
        needed, allowed = settings.layer_shapes(index, width, has_head_norms=True)
        required, optional = required | needed, optional | allowed
    if facts.has_markov_head:
        rank = header.tensors["markov_w1.weight"].shape[-1:]
        required["markov_w1.weight"] = (len(header_tokens(header)), *rank)
        required["markov_w2.weight"] = (head_rows(header), *rank)
        optional |= {"conf_proj.weight": (1, width + sum(rank)), "conf_proj.bias": (1,)}
    settings.check_tensors(header, required, optional)
    return settings
