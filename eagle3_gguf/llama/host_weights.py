"""Works out, before a model loads, which of its weights the CPU will multiply."""

import re

from eagle3_convert.readers.gguf_header import GgufHeader, GgufTensor
from eagle3_gguf.llama.devices import HOST, Placement
from eagle3_gguf.llama.footprint import device_of
from eagle3_gguf.models.pass_size import multiplied_weights


def multiplied_on_host(header: GgufHeader, gpu_layers: int, placement: Placement) -> dict[str, GgufTensor]:
    """Returns the matrices of the layers that are not offloaded, and those that -ot keeps on the CPU."""
    weights = multiplied_weights(header)
    if not (devices := placement.devices_for(gpu_layers)):
        return weights
    # llama.cpp counts the head as a last layer, and offloads from the end.
    layers = header.count("block_count") + 1
    on_host = max(layers - gpu_layers, 0) if gpu_layers >= 0 else 0
    by_layer = [HOST] * on_host + [devices[0].name] * (layers - on_host)
    try:
        return {
            name: tensor
            for name, tensor in weights.items()
            if device_of(name, by_layer, placement.overrides) == HOST
        }
    except re.error:  # The load will explain what is wrong with the pattern.
        return {}
