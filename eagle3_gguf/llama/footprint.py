"""The memory that a model and its contexts take on each device, from a load that allocates nothing.

llama.cpp adds up the same figures, but hands them out only as C++ objects. So they are read from its log.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from eagle3_convert.files.inputs import MIB
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.readers.gguf_rows import EMBEDDING
from eagle3_gguf.llama.devices import HOST, Device

Footprint = Counter[tuple[str, str]]  # bytes, by a device's name and a part
WEIGHTS, CACHE, COMPUTE, DRAFTER = PARTS = ("weights", "cache", "compute", "drafter")

_INPUTS = ("token_embd.", "per_layer_token_embd.", "position_embd.", "token_types.")  # never offloaded
# Measured on byte-pair vocabularies: of our copy of the header, and of llama.cpp's tokenizer.
_HEADER_BYTES_FOR_A_TOKEN, _TOKENIZER_BYTES_FOR_A_TOKEN = 180, 330


def layer_devices(log: Iterable[str]) -> list[str]:
    """The last is the head's."""
    found = (re.match(r"load_tensors: layer +\d+ assigned to device (.+?), is_swa", line) for line in log)
    return [match[1] for match in found if match] or [HOST]


def of_model(
    header: GgufHeader, devices: Sequence[str], overrides: Sequence[tuple[str, Device | None]], *,
    layers: int, vocabulary: int, is_tied: bool,
) -> Footprint:  # fmt: skip
    """Later `layers` stay on disk."""

    def place(name: str, otherwise: str) -> str:
        chosen = (
            device.name if device else HOST for pattern, device in overrides if re.search(pattern, name)
        )
        return next(chosen, otherwise)

    for_a_token = _HEADER_BYTES_FOR_A_TOKEN + _TOKENIZER_BYTES_FOR_A_TOKEN * (header.architecture != "eagle3")
    footprint: Footprint = Counter({(HOST, COMPUTE): for_a_token * vocabulary})
    for name, tensor in header.tensors.items():
        layer = re.match(r"blk\.(\d+)\.", name)
        if layer and int(layer[1]) >= layers:
            continue
        usual = devices[min(int(layer[1]), len(devices) - 1) if layer else -1]
        places = {place(name, HOST if name.startswith(_INPUTS) else usual)}
        if name == EMBEDDING and is_tied:
            places.add(place(name, usual))
        footprint.update({(each, WEIGHTS): tensor.end - tensor.offset for each in places})
    return footprint


def of_context(log: Iterable[str], by_buffer_name: Mapping[str, str]) -> Footprint:
    """A cache lists its layers' devices and then its size, of which each layer gets an even share."""
    footprint: Footprint = Counter()
    layers: list[str] = []
    buffers: dict[str, int] = {}  # backends that share one each report it
    for line in log:
        if found := re.search(r"layer +\d+: dev = (.+)", line):
            layers.append(found[1])
        elif found := re.search(r"(?<!buffer) size = +([\d.]+) MiB", line):
            for device in layers:
                footprint[device, CACHE] += round(float(found[1]) * MIB / len(layers))
            layers = []
        elif found := re.search(r": +(\S+) compute buffer size = +([\d.]+) MiB", line):
            buffers[found[1]] = max(buffers.get(found[1], 0), round(float(found[2]) * MIB))
    for name, size in buffers.items():
        footprint[by_buffer_name.get(name, HOST), COMPUTE] += size
    return footprint
