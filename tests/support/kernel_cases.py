"""Makes seeded inputs for the kernels, runs them, and checks the outputs against float64."""

from dataclasses import dataclass, replace

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import dequantize, quantize

from eagle3_convert.readers.gguf_header import BLOCK_SIZES, NewerType
from eagle3_gguf.ggml import bindings
from eagle3_gguf.ggml.workbench import workbench
from eagle3_gguf.kernels.codebooks import CODEBOOK_TYPES, codebook

FLOAT_TYPES = (TensorType.F32, TensorType.F16, TensorType.BF16)
UNROUNDED_TYPES = (*FLOAT_TYPES, TensorType.NVFP4, NewerType.F8_E4M3)  # These do not round their inputs.
# These are the offsets of a block's half-precision scales, for the types that do not have just one at 0.
SCALES_AT = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M", "F8_E4M3"), ()),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)},
}
SCALE = 0.125


def header(*numbers):
    """Returns the twelve numbers that open a case in the input of tests/kernels/native/harness.c."""
    return np.array([*numbers, *[0] * (12 - len(numbers))], np.int64).tobytes()


def block_size(kind):
    """Returns the number of weights that the length of a row must be a multiple of."""
    return max(BLOCK_SIZES[kind][0], 16)


def random_blocks(random, kind, rows, count, extreme):
    """Returns `rows` rows of `count` blocks, as bytes. Every weight is finite."""
    if kind in FLOAT_TYPES:
        weights = random.normal(0, 0.05, (rows, count, 16))
        if extreme:
            weights[:] = random.choice([0, 6e-8, -65504, 65504, 1], (rows, count, 1))
        return quantize(weights.reshape(rows, -1).astype(np.float32), kind).view(np.uint8)
    size, size_bytes = BLOCK_SIZES[kind]
    blocks = random.integers(0, 256, (rows, count, size_bytes * block_size(kind) // size), dtype=np.uint8)
    if extreme:
        blocks[:] = random.choice([0x00, 0x7F, 0x80, 0xFF], (rows, count, 1))
    for at in SCALES_AT.get(kind.name, (0,)):
        scales = random.choice([0, 6e-8, 65504, *random.normal(0, 0.01, 9)], (rows, count, 1))
        blocks[:, :, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if kind == TensorType.MXFP4:
        blocks[:, :, 0] = random.choice([0, 1, 2, 140, *range(115, 125)], (rows, count))
    elif kind == TensorType.NVFP4:
        blocks[:, :, :4] &= 0x7F
    elif kind == NewerType.F8_E4M3:
        blocks[blocks & 0x7F == 0x7F] -= 1
    elif kind == TensorType.IQ1_M:
        blocks[:, :, -1] &= 0xBF  # This is the top bit of the scale's exponent.
    return blocks.reshape(rows, -1)


@dataclass(frozen=True)
class Product:
    """A product of weights and float32 inputs. With `experts`, each token names some of several matrices."""

    kind: TensorType
    blocks: np.ndarray  # matrices, rows, bytes
    inputs: np.ndarray  # tokens, one input or one for each of a token's experts, columns
    experts: np.ndarray | None = None  # tokens, experts in use
    packed: bool = True  # Otherwise the weights stay as they are in a file.

    @classmethod
    def random(cls, kind, seed, tokens=None, matrices=1):
        """Returns a seeded case. Every third has extreme weights, and inputs that make the sums largest."""
        random, size = np.random.default_rng([kind, seed]), block_size(kind)
        rows, count = random.integers(1, 100), random.integers(1, 12 if size <= 32 else 4)
        tokens, used = tokens or seed % 70 + 1, random.integers(1, matrices + 1)
        shape = (tokens, used if seed % 2 else 1, count)
        inputs = random.normal(0, 1, (*shape, size)) * 10.0 ** random.integers(-3, 4, (*shape, 1))
        if extreme := seed % 3 == 0:
            inputs[:] = random.choice([-1e20, -1, 0, 1e-42, 1e-20, 1, 1e20], (*shape, 1))
        blocks = random_blocks(random, kind, matrices * rows, count, extreme).reshape(matrices, rows, -1)
        experts = np.argsort(random.random((tokens, matrices)))[:, :used].astype(np.int32)
        inputs = inputs.reshape(*shape[:2], -1).astype(np.float32)
        return cls(kind, blocks, inputs, experts if matrices > 1 else None)

    @property
    def weights(self):
        """The weights as llama.cpp's own backend reads them."""
        rows, columns = self.blocks.shape[0] * self.blocks.shape[1], self.inputs.shape[2]
        with workbench(bindings.cpu_device()) as bench:
            table = bench.fill(bench.tensor(self.kind, (rows, columns)), self.blocks)
            every_row = bench.fill(bench.tensor(TensorType.I32, (rows,)), np.arange(rows, dtype=np.int32))
            bench.run(bench.graph(node := bench.operation("get_rows", table, every_row)))
            return bench.read(node).view(np.float32).reshape(*self.blocks.shape[:2], -1).astype(np.float64)

    def only(self, tokens):
        experts = None if self.experts is None else self.experts[tokens]
        return replace(self, inputs=self.inputs[tokens], experts=experts)

    def _times(self, inputs, weights):
        """Multiplies each input by the matrix that its token names."""
        experts = np.zeros((len(inputs), 1), int) if self.experts is None else self.experts
        inputs = np.broadcast_to(inputs, (*experts.shape, inputs.shape[2]))
        products = np.empty((*experts.shape, weights.shape[1]))
        for index, matrix in enumerate(weights):
            products[experts == index] = inputs[experts == index] @ matrix.T
        return products.reshape(len(inputs), -1)

    def _block_peaks(self, values):
        size = block_size(self.kind)
        return np.abs(values).reshape(*values.shape[:2], -1, size).max(axis=3).repeat(size, axis=2)

    def check(self, output):
        weights, peaks = self.weights, self._block_peaks(self.inputs)
        # This allows for float32 rounding, where a weight is the small difference of a large step and a
        # large minimum.
        largest = self._block_peaks(weights)
        if self.kind == TensorType.Q5_1:  # The kernels move its minimum up by 16 steps.
            steps = self.blocks.view(np.float16)[:, :, ::12].astype(np.float64)
            largest = np.maximum(largest, np.abs(steps).repeat(32, axis=2))
        slack = self._times(2e-5 * peaks.astype(np.float64) + 1e-30, largest) + 1e-37
        error = np.abs(output - self._times(self.inputs.astype(np.float64), weights))
        if self.kind in UNROUNDED_TYPES:
            assert (error <= slack).all()
            return
        # The output is the true product, within what rounding each input to one of 255 levels can add.
        assert (error <= self._times(peaks / 254, np.abs(weights)) + slack).all()
        # It is far closer to the product with the inputs rounded in that way.
        usable = np.maximum(peaks, np.float32(1e-30))
        rounded = np.rint(self.inputs * (np.float32(127) / usable)).astype(np.float64) * usable / 127
        assert (np.abs(output - self._times(rounded, weights)) <= slack).all()

    def run(self, kernels, threads=1):
        weights_type = kernels.weights_type() if self.packed else None
        with kernels.selected(), workbench(kernels.backend.device, threads) as bench:
            shape = (*self.blocks.shape[:2], self.inputs.shape[2])
            weights = bench.fill(bench.tensor(self.kind, shape, weights_type, is_weights=True), self.blocks)
            inputs = self.inputs[:, 0] if self.experts is None else self.inputs
            operands = [weights, bench.fill(bench.tensor(TensorType.F32, inputs.shape), inputs)]
            if self.experts is not None:
                operands.append(bench.fill(bench.tensor(TensorType.I32, self.experts.shape), self.experts))
            node = bench.operation("mul_mat" if self.experts is None else "mul_mat_id", *operands)
            bench.run(bench.graph(node))
            return bench.read(node).view(np.float32).reshape(len(self.inputs), -1)

    def encode(self, threads):
        entries = codebook(self.kind).tobytes() if self.kind in CODEBOOK_TYPES else b""
        experts = np.zeros((len(self.inputs), 0), np.int32) if self.experts is None else self.experts
        sizes = (*self.blocks.shape, *self.inputs.shape, experts.shape[1], self.packed, len(entries))
        arrays = (self.blocks, self.inputs, experts)
        return header(0, threads, self.kind, *sizes) + entries + b"".join(each.tobytes() for each in arrays)


def stored_as(cache):
    """Returns the type of a KV cache, in which Q8_0 blocks are an array of bytes."""
    return {np.uint8: TensorType.Q8_0, np.float16: TensorType.F16, np.float32: TensorType.F32}[
        cache.dtype.type
    ]


def cache_values(cache):
    """Returns the numbers that a KV cache holds. The kernels round those of a Q8_0 cache to halves."""
    return dequantize(cache, TensorType.Q8_0).astype(np.float16) if cache.dtype == np.uint8 else cache


@dataclass(frozen=True)
class Attention:
    """The inputs of one masked attention operation."""

    queries: np.ndarray  # tokens, heads, size
    keys: np.ndarray  # cells, kv heads, size
    values: np.ndarray
    mask: np.ndarray  # tokens, cells
    sinks: np.ndarray | None
    soft_cap: int = 0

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

        def cache(width, as_bytes):
            values = random.normal(0, 1, (cells, kv_heads, width)).astype(np.float32)
            return quantize(values, TensorType.Q8_0 if as_bytes and width % 32 == 0 else TensorType.F16)

        return cls(
            random.normal(0, sharpness, (tokens, kv_heads * group, size)).astype(np.float32),
            cache(size, seed % 6 in (1, 2, 3)),
            cache(value_size, seed % 6 in (2, 3, 4)),
            mask,
            random.normal(0, 3, kv_heads * group).astype(np.float32) if seed % 5 == 0 else None,
            random.choice([0, 0, 2, 50]),
        )

    def only(self, tokens):
        return replace(self, queries=self.queries[tokens], mask=self.mask[tokens])

    def check(self, output):
        group = self.queries.shape[1] // self.keys.shape[1]
        keys, values = (
            cache_values(each).astype(np.float64).repeat(group, axis=1).swapaxes(0, 1)
            for each in (self.keys, self.values)
        )
        scores = self.queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * SCALE
        scores = (self.soft_cap * np.tanh(scores / self.soft_cap) if self.soft_cap else scores) + self.mask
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
                return bench.fill(bench.tensor(stored_as(array), cache_values(array).shape), array)

            by_head = (tensor(each.swapaxes(0, 1)) for each in (self.queries, self.keys, self.values))
            node = bench.operation("flash_attn_ext", *by_head, tensor(self.mask), SCALE, 0, self.soft_cap)
            if self.sinks is not None:
                bindings.call("flash_attn_ext_add_sinks", node, tensor(self.sinks))
            bench.run(bench.graph(node))
            return bench.read(node).view(np.float32).reshape(len(self.queries), -1)

    def encode(self, threads):
        sizes = (*self.queries.shape, *self.keys.shape[:2], cache_values(self.values).shape[2])
        sizes += (stored_as(self.keys), stored_as(self.values), self.sinks is not None, self.soft_cap)
        arrays = (self.queries, self.keys, self.values, self.mask, self.sinks)
        return header(1, threads, *sizes) + b"".join(array.tobytes() for array in arrays if array is not None)
