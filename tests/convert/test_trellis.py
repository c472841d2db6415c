"""The EXL3 decoder and the tests' own both give the known vectors, and agree on whole layers."""

import hashlib
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from eagle3_convert.readers import trellis
from eagle3_convert.readers.fp8 import dequantised
from eagle3_convert.readers.sources import locate
from eagle3_convert.readers.weights import open_weights
from tests.support import exl3

BITS = hashlib.shake_128(b"exl3").digest(12288)
CODEBOOKS = {"3inst": "ad88de2dcff5bb05", "mcg": "95383563929baa9d", "mul1": "bc48d02cb1c14939"}
# The digest of two tiles' values at each rate, for those codebooks in order.
TILES = {
    1: ("7881eb875663aa07", "bc512d573f1670dc", "b01de880e73923f8"),
    1.5: (None, None, "27a3b5af6641f440"),
    2: ("672a79f8db26f6b7", "681c849a1d170c17", "d9c88bb7a2985120"),
    2.5: (None, None, "e9d92d0ca177aa8c"),
    3: ("ab39d1d338b0d3a1", "5ff53a09d68fb67a", "d933f6cabad343a8"),
    3.5: (None, None, "9cab031c26a4d11d"),
    4: ("60cb54089208233a", "0186d2fdd37c2550", "8b81432bb40bc07b"),
    5: ("55b71f6d6fb552a2", "c1011fb8b569cf20", "0afd2f98441900b3"),
    6: ("517d45c2f0c1f4fc", "b2d9c8a2d2b5d4f5", "4c01fb7b04db482c"),
    7: ("3effcad037d61e6b", "3fd1f78f050088af", "b202be196c177432"),
    8: ("6f6d215dbed204eb", "a9f932382cc00b75", "ffbc1753f868604c"),
}
# Five weights of a whole layer, and then its Frobenius norm.
LAYERS = {
    "3inst": [0.0167324, 0.0445399, 0.0386766, -0.0533531, -0.1008641, 8.187649],
    "mcg": [-0.0299963, -0.0011205, -0.0188969, 0.0287789, 0.0005264, 8.214598],
    "mul1": [-0.0099049, -0.0290143, -0.0338189, 0.0206145, 0.0440332, 6.549583],
}


def digest(values):
    return hashlib.sha256(values.astype("<f2").tobytes()).hexdigest()[:16]


def tiles(*shape):
    return np.frombuffer(BITS, "<i2", np.prod(shape)).reshape(shape)


def opened(layer, folder):
    """Saves a layer, and returns the weight that the converter makes of it."""
    save_file({f"up.{part}": values for part, values in layer.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    checkpoint = locate(folder)
    weights = dequantised(open_weights(checkpoint), checkpoint.config, "the layer")
    assert list(weights) == ["up.weight"]
    return weights["up.weight"]


@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_the_codebooks(codebook):
    assert digest(trellis.codebook_values(codebook)) == CODEBOOKS[codebook]


@pytest.mark.parametrize(("codebook", "rate"), exl3.VARIANTS)
def test_tiles_are_exact_at_every_rate(codebook, rate):
    expected = TILES[rate][list(CODEBOOKS).index(codebook)]
    for decode in (trellis.rotated_weights, exl3.rotated):
        assert digest(decode(tiles(1, 2, int(16 * rate)), codebook)) == expected


@pytest.mark.parametrize("codebook", LAYERS)
def test_a_known_layer(tmp_path, codebook):
    i, j = np.arange(128), np.arange(256)
    layer = {
        "trellis": tiles(8, 16, 48),
        "suh": ((-1) ** i * (1 + i / 128)).astype(np.float16),
        "svh": (np.where(j % 3, 1, -1) * (1 + j / 256) / 64).astype(np.float16),
        **exl3.marker(codebook),
    }
    for matrix in (opened(layer, tmp_path).read(), exl3.decoded(layer)):
        found = [*matrix[[0, 0, 1, 200, 255], [0, 1, 0, 77, 127]], np.linalg.norm(matrix.astype(float))]
        assert found == pytest.approx(LAYERS[codebook], abs=2e-7, rel=2e-7)


def test_any_rows_of_a_wide_layer_match(tmp_path):
    random = np.random.default_rng(0)
    layer = exl3.random_layer(random, (384, 640), "mul1", 2.5)
    weight, expected = opened(layer, tmp_path), exl3.decoded(layer)
    for start, stop in [
        (0, 384),
        (127, 129),
        (128, 256),
        *np.sort(random.choice(384, (9, 2), replace=False)),
    ]:
        np.testing.assert_allclose(weight.read_rows(start, stop), expected[start:stop], atol=1e-5)


def test_packed_signs_count_only_where_there_are_no_scales(tmp_path):
    random = np.random.default_rng(1)
    layer = exl3.random_layer(random, (256, 128), "3inst", 4)
    layer |= {
        side: random.integers(-(2**15), 2**15, size, np.int16) for side, size in (("su", 8), ("sv", 16))
    }
    for dropped in ("", "suh", "svh"):
        layer.pop(dropped, None)
        np.testing.assert_allclose(opened(layer, tmp_path).read(), exl3.decoded(layer), atol=1e-5)


def test_a_layer_is_never_held_whole(tmp_path):
    layer = exl3.random_layer(np.random.default_rng(2), (32768, 256), "mcg", 8)
    weight = opened(layer, tmp_path)
    weight.read_rows(0, 1)  # This builds the codebook.
    tracemalloc.start()
    try:
        for start in range(0, 32768, 100):
            weight.read_rows(start, min(start + 100, 32768))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < layer["trellis"].nbytes / 4
