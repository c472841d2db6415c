"""Copies a drafter's GGUF with changed settings and the same tensors."""

from pathlib import Path

from eagle3_convert.drafters.overrides import Overrides
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.formats import DRAFTER_FORMATS
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_convert.writers.copying import EncodedTensor, write_encoded


def rewire(source: Path, output: Path, overrides: Overrides) -> None:
    """Copies the drafter's GGUF `source` to `output`, with the overrides applied to its metadata."""
    original = GgufRows(source)
    header = original.header
    if header.architecture not in DRAFTER_FORMATS or header.get("split.count", 1) not in (0, 1):
        raise Eagle3Error(
            f"{source} is not an EAGLE-3 or block drafter in one file. Give one, or its checkpoint."
        )
    tensors = sorted(header.tensors.items(), key=lambda item: item[1].offset)
    if not tensors or any(tensor.end == tensor.offset for _, tensor in tensors):
        raise Eagle3Error(
            f"{source} has tensors that are empty or of an unknown type. Convert its checkpoint."
        )
    copies = {name: EncodedTensor.copied(original, name) for name, _ in tensors}
    settings = DRAFTER_FORMATS[header.architecture].rewired_metadata(header, overrides)
    write_encoded(output, header.architecture, settings, copies)
