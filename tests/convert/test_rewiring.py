"""`rewire` copies a drafter's tensors as they are, whatever their type."""

import numpy as np
import pytest

from eagle3_convert import Overrides
from eagle3_convert.inspection import inspect
from eagle3_convert.readers.gguf_header import NewerType
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_convert.rewiring import rewire
from eagle3_convert.writers.copying import EncodedTensor, write_encoded
from eagle3_convert.writers.writer import encoded_size


@pytest.mark.parametrize("kind", NewerType)
def test_a_type_that_the_gguf_package_lacks_is_copied_and_named(tiny, tmp_path, kind):
    original = GgufRows(tiny.random)
    tensors = {name: EncodedTensor.copied(original, name) for name in original.header.tensors}
    shape = tensors["fc.weight"].shape
    data = np.random.default_rng(0).integers(0, 256, encoded_size(shape, kind), np.uint8)
    tensors["fc.weight"] = EncodedTensor(shape, kind, [data])
    write_encoded(source := tmp_path / "source.gguf", "eagle3", original.header.metadata, tensors)

    rewire(source, output := tmp_path / "output.gguf", Overrides(rope_base=123.0))
    np.testing.assert_array_equal(GgufRows(output).raw("fc.weight"), data)
    report = inspect(output)
    assert report["rope_base"] == 123
    assert kind.name in report["types"]
