"""Makes seeded inputs for the kernels, runs them, and checks the outputs against float64."""

from dataclasses import dataclass, replace

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as TensorType

from eagle3_gguf.ggml import bindings
from eagle3_gguf.ggml.workbench import workbench

# These are the offsets at which a block keeps its half-precision scales.
SCALES_AT = {"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
SCALE = 0.125


def header(*numbers):
    """Returns the nine numbers that open a case in the input of tests/kernels/native/harness.c."""
    return np.array([*numbers, *[0] * (9 - len(numbers))], np.int64).tobytes()


@dataclass(frozen=True)
class Product:
    """A product of quantised weights and float32 inputs."""

    kind: TensorType
    blocks: np.ndarray  # a row of bytes for each row of weights
    inputs: np.ndarray

    @classmethod
    def random(cls, kind, seed, tokens=None):
        """Returns a seeded case. Every third has extreme weights, and inputs that make the sums largest."""
        random, (size, size_bytes) = np.random.default_rng([kind, seed]), GGML_QUANT_SIZES[kind]
        rows, count = random.integers(1, 100), random.integers(1, 12 if size == 32 else 4)
        tokens = tokens or seed % 70 + 1
        blocks = random.integers(0, 256, (rows, count, size_bytes), dtype=np.uint8)
        inputs = random.normal(0, 1, (tokens, count, size)) * 10.0 ** random.integers(
            -3, 4, (tokens, count, 1)
        )
        if seed % 3 == 0:
            blocks[:] = random.choice([0x00, 0x7F, 0x80, 0xFF], (rows, count, 1))
            inputs[:] = random.choice([-1e20, -1, 0, 1e-42, 1e-20, 1, 1e20], (tokens, count, 1))
        for at in SCALES_AT[kind.name]:
            scales = random.choice([0, 6e-8, 65504, *random.normal(0, 0.01, 9)], (rows, count, 1))
            blocks[:, :, at : at + 2] = scales.astype(np.float16).view(np.uint8)
        return cls(kind, blocks.reshape(rows, -1), inputs.reshape(tokens, -1).astype(np.float32))

    @property
    def weights(self):
        return dequantize(self.blocks, self.kind).astype(np.float64)

    def only(self, tokens):
        return replace(self, inputs=self.inputs[tokens])

    def check(self, output):
        weights, inputs = self.weights, self.inputs.astype(np.float64)
        blocks = self.inputs.reshape(len(inputs), -1, GGML_QUANT_SIZES[self.kind][0])
        peaks = np.broadcast_to(np.abs(blocks).max(axis=2, keepdims=True), blocks.shape).reshape(inputs.shape)
        # This allows for float32 rounding, where a weight is the small difference of a large step and a
        # large minimum.
        largest = (
            np.abs(weights).reshape(len(weights), -1, blocks.shape[2]).max(axis=2).repeat(blocks.shape[2], 1)
        )
        slack = (2e-5 * peaks.astype(np.float64) + 1e-30) @ largest.T + 1e-37
        # The output is the true product, within what rounding each input to one of 255 levels can add.
        assert (np.abs(output - inputs @ weights.T) <= peaks / 254 @ np.abs(weights).T + slack).all()
        # It is far closer to the product with the inputs rounded in that way.
        usable = np.maximum(peaks, np.float32(1e-30))
        rounded = np.rint(self.inputs * (np.float32(127) / usable)).astype(np.float64) * usable / 127
        assert (np.abs(output - rounded @ weights.T) <= slack).all()

    def run(self, kernels, threads=1):
        weights_type = kernels.weights_type()
        with kernels.selected(), workbench(kernels.backend.device, threads) as bench:
            shape = (len(self.blocks), self.inputs.shape[1])
            weights = bench.fill(bench.tensor(self.kind, shape, weights_type), self.blocks)
            inputs = bench.fill(bench.tensor(TensorType.F32, self.inputs.shape), self.inputs)
            bench.run(bench.graph(node := bench.operation("mul_mat", weights, inputs)))
            return bench.read(node).view(np.float32).reshape(len(self.inputs), -1)

    def encode(self, threads):
        sizes = header(0, threads, self.kind, len(self.blocks), self.inputs.shape[1], len(self.inputs))
        return sizes + self.blocks.tobytes() + self.inputs.tobytes()


@dataclass(frozen=True)
class Attention:
    """The inputs of one masked attention operation."""

    queries: np.ndarray  # tokens, heads, size
    keys: np.ndarray  # cells, kv heads, size
    values: np.ndarray
    mask: np.ndarray  # tokens, cells
    sinks: np.ndarray | None

    @classmethod
    def random(cls, seed):
        """Returns a tree of tokens in scattered cells, after a prefix with holes and foreign cells in it."""
        random = np.random.default_rng(seed)
        tokens = random.choice([1, 2, 3, 4, 7, 16, 45, 70])
        kv_heads, group = random.choice([1, 2, 3, 5, 8]), random.choice([1, 2, 3, 7])
        size = random.choice([16, 48, 64, 80, 128])
        value_size = size if seed % 4 else 32
        cells = 16 * random.integers(5, 45)
        order = np.argsort(np.arange(cells) + random.normal(0, 6, cells))
        start, stop = np.sort(random.integers(0, cells - tokens + 1, 2))
        prefix = order[start:stop]
        prefix = prefix[(random.random(len(prefix)) < 0.9) & ((prefix // 150 != 1) | (seed % 3 > 0))]
        mask = np.full((tokens, cells), -np.inf, np.float16)
        for token in range(tokens):
            if token:
                mask[token] = mask[random.integers(token)]
            mask[token, [*prefix, order[stop + token]]] = 0
        if seed % 7 == 0:
            mask += random.normal(0, 2, mask.shape).astype(np.float16)
        sharpness = random.choice([0.1, 1, 4, 300])
        return cls(
            random.normal(0, sharpness, (tokens, kv_heads * group, size)).astype(np.float32),
            random.normal(0, 1, (cells, kv_heads, size)).astype(np.float16),
            random.normal(0, 1, (cells, kv_heads, value_size)).astype(np.float16),
            mask,
            random.normal(0, 3, kv_heads * group).astype(np.float32) if seed % 5 == 0 else None,
        )

    def only(self, tokens):
        return replace(self, queries=self.queries[tokens], mask=self.mask[tokens])

    def check(self, output):
        group = self.queries.shape[1] // self.keys.shape[1]
        keys, values = (
            each.astype(np.float64).repeat(group, axis=1).swapaxes(0, 1) for each in (self.keys, self.values)
        )
        scores = self.queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * SCALE + self.mask
        sinks = -np.inf if self.sinks is None else self.sinks[:, None, None].astype(np.float64)
        peak = np.maximum(scores.max(axis=2, keepdims=True), sinks)
        weights = np.exp(scores - peak)
        expected = weights @ values / (weights.sum(axis=2, keepdims=True) + np.exp(sinks - peak))
        # A float32 score is off by a part in ten million of its size, and so is its weight's logarithm.
        tolerance = 1e-5 * max(1, self.queries.std())
        np.testing.assert_allclose(
            output.reshape(len(self.mask), len(keys), -1), expected.swapaxes(0, 1), atol=tolerance
        )

    def run(self, kernels, threads=1):
        with kernels.selected(), workbench(kernels.backend.device, threads) as bench:

            def tensor(array):
                kind = TensorType.F16 if array.dtype == np.float16 else TensorType.F32
                return bench.fill(bench.tensor(kind, array.shape), array)

            by_head = (tensor(each.swapaxes(0, 1)) for each in (self.queries, self.keys, self.values))
            node = bench.operation("flash_attn_ext", *by_head, tensor(self.mask), SCALE, 0, 0)
            if self.sinks is not None:
                bindings.call("flash_attn_ext_add_sinks", node, tensor(self.sinks))
            bench.run(bench.graph(node))
            return bench.read(node).view(np.float32).reshape(len(self.queries), -1)

    def encode(self, threads):
        sizes = (*self.queries.shape[:2], *self.keys.shape, self.values.shape[2], self.sinks is not None)
        arrays = (self.queries, self.keys, self.values, self.mask, self.sinks)
        return header(1, threads, *sizes) + b"".join(array.tobytes() for array in arrays if array is not None)
