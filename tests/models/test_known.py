"""A known target gets its drafter, in any quantisation, and a fine-tune of it does not."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType
from gguf import quantize

from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_convert.writers.copying import EncodedTensor, write_encoded
from eagle3_convert.writers.metadata import text
from eagle3_gguf import Engine
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models.conversion import convert
from eagle3_gguf.models.defaults import DEFAULT_MODEL, TARGET_OF_LONE_DRAFTER
from eagle3_gguf.models.known import KNOWN_TARGETS, pack_of
from eagle3_gguf.models.quantize import quantize as requantise
from tests.support.generation import greedy

BUNDLED = [known for known in KNOWN_TARGETS if not known.published]


def drafter_for(model):
    return ModelSources.locate(model, None, no_draft=False).drafter_file()


def changed(source, path, fields=None, tensors=None):
    file = GgufRows(source)
    copies = {name: EncodedTensor.copied(file, name) for name in file.header.tensors}
    write_encoded(path, "llama", file.header.metadata | (fields or {}), copies | (tensors or {}))
    return path


@pytest.mark.parametrize("known", BUNDLED, ids=lambda known: known.name)
def test_each_bundled_drafter_is_small_and_of_its_targets_shape(known):
    assert pack_of(known.target).stat().st_size <= 25e6
    header = GgufRows(pack_of(known.target)).header
    assert [header.get(f"eagle3.target_{key}") for key in ("hidden_size", "block_count")] == [
        known.width,
        known.layers,
    ]
    assert DEFAULT_MODEL in [each.target for each in BUNDLED]


def test_it_is_unpacked_once_and_none_leaves_it_out(smollm):
    path = drafter_for(smollm.model_path)
    written = path.stat().st_mtime_ns
    assert (drafter_for(TARGET_OF_LONE_DRAFTER), path.stat().st_mtime_ns) == (path, written)
    assert ModelSources.locate(smollm.model_path, "none", no_draft=False).drafter is None


@pytest.mark.slow
def test_other_quantisations_under_other_names_are_recognised(smollm, tmp_path):
    halves = convert(TARGET_OF_LONE_DRAFTER, None, tmp_path / "f16.gguf", "f16").output
    requantise(halves, tmp_path / "small.gguf", "Q3_K_S")
    blob = changed(tmp_path / "small.gguf", tmp_path / "sha256-0123", {"general.name": text("Someone's")})
    assert drafter_for(halves)
    with Engine(blob, chain=3, ctx_size=512) as engine:
        assert greedy(engine, "Write a Python function that adds two numbers.").stats.acceptance_length > 1.7


def test_a_fine_tune_of_the_same_shape_and_name_is_not(smollm, tmp_path):
    """As a merged LoRA would, it moves only the values, by 4%, and leaves norms and metadata alone."""
    file, random, tensors = GgufRows(smollm.model_path), np.random.default_rng(0), {}
    for name in (name for name in file.header.tensors if name.endswith("attn_v.weight")):
        weights = file.read(name)
        change = random.normal(size=(weights.shape[0], 8)) @ random.normal(size=(8, weights.shape[1]))
        weights += 0.04 * weights.std() / change.std() * change
        tensors[name] = EncodedTensor(weights.shape, TensorType.Q8_0, [quantize(weights, TensorType.Q8_0)])
    assert drafter_for(changed(smollm.model_path, tmp_path / "copy.gguf"))
    assert drafter_for(changed(smollm.model_path, tmp_path / "tuned.gguf", None, tensors)) is None


def test_a_cache_that_cannot_be_written_leaves_the_lookup(smollm, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EAGLE3_GGUF_CACHE", str(tmp_path / "file"))
    assert drafter_for(smollm.model_path) is None
    assert "lookup alone" in caplog.text
