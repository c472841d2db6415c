"""The memory that a model and its contexts take on each device, from a load that allocates nothing.

llama.cpp adds up the same figures, but hands them out only as C++ objects. So they are read from its log.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.inputs import MIB
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.readers.gguf_rows import EMBEDDING
from eagle3_gguf.llama.devices import HOST, Device
from eagle3_gguf.process.library import REINSTALL

Footprint = Counter[tuple[str, str]]  # bytes, by a device's name and one of the parts below
WEIGHTS, CACHE, COMPUTE, DRAFTER = PARTS = ("weights", "cache", "compute", "drafter")

# On the host, rows of logits that are never written take no memory, and a drafter seldom writes more.
USUAL_DRAFTER_ROWS = 16
_NEVER_OFFLOADED = ("token_embd.", "per_layer_token_embd.", "position_embd.", "token_types.")
# These were measured on byte-pair vocabularies, for our copy of the header and for llama.cpp's tokenizer.
_HEADER_BYTES_PER_TOKEN, _TOKENIZER_BYTES_PER_TOKEN = 180, 330
_BOOKKEEPING_BYTES_PER_CELL = 256  # in llama.cpp, for a cell that is in a few lanes


def _missing_from_log(what: str) -> Eagle3Error:
    return Eagle3Error(
        f"llama.cpp did not log {what}, so the memory that the model takes is unknown. This build differs "
        f"from the pinned release, or another library has taken over its log. {REINSTALL}"
    )


def layer_devices(log: Iterable[str]) -> list[str]:
    """Returns the name of each layer's device, and last the head's, from the log of a model's load."""
    found = (re.match(r"load_tensors: layer +\d+ assigned to device (.+?), is_swa", line) for line in log)
    if not (devices := [match[1] for match in found if match]):
        raise _missing_from_log("the devices of the model's layers")
    return devices


def device_of(name: str, devices: Sequence[str], overrides: Sequence[tuple[str, Device | None]]) -> str:
    """Returns the device that computes with a tensor. `devices` lists the layers', and then the head's."""
    layer = re.match(r"blk\.(\d+)\.", name)
    usual = devices[min(int(layer[1]), len(devices) - 1) if layer else -1]
    chosen = (device.name if device else HOST for pattern, device in overrides if re.search(pattern, name))
    return next(chosen, usual)


def of_model(
    header: GgufHeader, devices: Sequence[str], overrides: Sequence[tuple[str, Device | None]], *,
    layers: int, vocabulary: int, is_tied: bool, has_tokenizer: bool = True,
) -> Footprint:  # fmt: skip
    """Returns the footprint of a model's weights and vocabulary. Layers past `layers` stay on disk."""
    per_token = _HEADER_BYTES_PER_TOKEN + _TOKENIZER_BYTES_PER_TOKEN * has_tokenizer
    footprint: Footprint = Counter({(HOST, COMPUTE): per_token * vocabulary})
    for name, tensor in header.tensors.items():
        layer = re.match(r"blk\.(\d+)\.", name)
        if layer and int(layer[1]) >= layers:
            continue
        places = {device_of(name, [HOST] if name.startswith(_NEVER_OFFLOADED) else devices, overrides)}
        if name == EMBEDDING and is_tied:
            places.add(device_of(name, devices, overrides))
        footprint.update({(each, WEIGHTS): tensor.end - tensor.offset for each in places})
    return footprint


def of_context(log: Iterable[str], by_buffer_name: Mapping[str, str]) -> Footprint:
    """Returns the footprint of the KV caches and compute buffers, from the log of a context's creation.

    A KV cache logs its layers' devices and then its size, which is divided evenly among those layers. One
    that reads another context's cache logs that instead, and takes no memory.
    """
    footprint: Footprint = Counter()
    layers: list[str] = []
    buffers: dict[str, int] = {}  # Backends that use the same buffer each report it.
    is_borrowed = False
    for line in log:
        is_borrowed |= ": sharing with layer " in line
        if found := re.search(r"layer +\d+: dev = (.+)", line):
            layers.append(found[1])
        elif found := re.search(r"(?<!buffer) size = +([\d.]+) MiB", line):
            for device in layers:
                footprint[device, CACHE] += round(float(found[1]) * MIB / len(layers))
            layers = []
        elif found := re.search(r": +(\S+) compute buffer size = +([\d.]+) MiB", line):
            buffers[found[1]] = max(buffers.get(found[1], 0), round(float(found[2]) * MIB))
    if layers or not (footprint or is_borrowed):
        raise _missing_from_log("the size of the KV cache")
    if not buffers:
        raise _missing_from_log("the size of the compute buffers")
    for name, size in buffers.items():
        footprint[by_buffer_name.get(name, HOST), COMPUTE] += size
    return footprint


def of_bookkeeping(cells: int, logits: int) -> Footprint:
    """Returns what a context takes on the host without logging it: its cells' records and its logits."""
    return Counter({(HOST, CACHE): cells * _BOOKKEEPING_BYTES_PER_CELL, (HOST, COMPUTE): 4 * logits})
