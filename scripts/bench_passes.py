"""Times passes over 1, 4 and 8 tokens for each weight type, and prints a row of the manual's table for each.

The model has the shape of SmolLM2-1.7B, and all its matrices hold random weights of the one type. "Stock" is
llama.cpp's kernels at their faster `-fa` setting. The contenders take turns, and each figure is a median.
"""

import argparse
import ctypes
import statistics
import tempfile
from contextlib import ExitStack
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from bench_kernels import SHORT, lengthen, take_turn, timed_pass
from eagle3_gguf.ggml import bindings
from eagle3_gguf.kernels import selection
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.system.cpu import default_threads
from markdown_table import print_header, print_row


class Shape(NamedTuple):
    """The sizes of a Llama model, by default those of SmolLM2-1.7B."""

    layers: int = 24
    width: int = 2048
    mlp_width: int = 8192
    heads: int = 32
    kv_heads: int = 32
    vocabulary: int = 49152


DISTINCT_ROWS = 32  # A matrix repeats this many rows, because some types are slow to quantise.
COUNTS = (1, 4, 8)
TYPES = "F16 BF16 Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4 Q3_K Q2_K NVFP4 IQ3_S IQ2_XS"


def random_matrix(kind: TensorType, rows: int, columns: int) -> NDArray[np.uint8]:
    quantise = ctypes.CFUNCTYPE(c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)(
        bindings.address("quantize_chunk") or 0
    )
    values = np.random.default_rng(0).normal(0, 0.02, (DISTINCT_ROWS, columns)).astype(np.float32)
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    importance = np.ones(columns, np.float32)
    quantise(kind, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, importance.ctypes.data)
    return np.tile(blocks, (rows // DISTINCT_ROWS, 1))


def write_model(path: Path, kind: TensorType, shape: Shape) -> None:
    layers, width, mlp_width, heads, kv_heads, vocabulary = shape
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(mlp_width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{token:02X}>" for token in range(vocabulary)])
    square, up = random_matrix(kind, width, width), random_matrix(kind, mlp_width, width)
    narrow = square[: width // heads * kv_heads]
    matrices = {"attn_q": square, "attn_k": narrow, "attn_v": narrow, "attn_output": square}
    matrices |= {"ffn_gate": up, "ffn_up": up, "ffn_down": random_matrix(kind, width, mlp_width)}
    writer.add_tensor("token_embd.weight", random_matrix(kind, vocabulary, width), raw_dtype=kind)
    writer.add_tensor("output_norm.weight", ones := np.ones(width, np.float32))
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
        for name, matrix in matrices.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", matrix, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(path: Path, threads: int, repeats: int, mapped: bool) -> dict[tuple[str, int], float]:
    """Returns the milliseconds of a pass, by contender and number of tokens."""
    with ExitStack() as stack:
        with patch.object(selection, "_MAX_MEMORY_FRACTION", 0 if mapped else 1):
            ours = stack.enter_context(LlamaModel(path, 0))
        stock = stack.enter_context(LlamaModel(path, 0, stock_kernels=True))
        contenders = {"ours": (ours, True), "flash": (stock, True), "no flash": (stock, False)}
        contexts = {
            name: TargetContext(
                model, cells=2 * SHORT, lanes=2, outputs=16, threads=threads, flash_attention=on
            )
            for name, (model, on) in contenders.items()
        }
        for context in contexts.values():
            timed_pass(context, 8, keep=True)
            lengthen(context, SHORT)
        cases = [("ours", count) for count in COUNTS]
        cases += [(name, count) for name in ("flash", "no flash") for count in COUNTS[:2]]
        seconds = [[take_turn(contexts[name], count) for name, count in cases] for _ in range(repeats)]
    return {case: 1000 * statistics.median(each) for case, *each in zip(cases, *seconds, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", default=TYPES.split())
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--mapped", action="store_true", help="leave the weights in their file, unpacked")
    options = parser.parse_args()
    costs = ("1 token, ms", "Time of 4 tokens over 1", "8 over 1", "Stock's 4 over 1")
    print_header("Type", *costs, "Speed over stock: 1 token", "4 tokens")
    for name in options.types:
        with tempfile.TemporaryDirectory() as folder:
            write_model(path := Path(folder, "model.gguf"), TensorType[name], Shape(options.layers))
            times = measure(path, options.threads, options.repeats, options.mapped)
        one, four, eight = (times["ours", count] for count in COUNTS)
        stock_one, stock_four = (min(times["flash", count], times["no flash", count]) for count in COUNTS[:2])
        growth = (f"{ratio:.2f}" for ratio in (four / one, eight / one, stock_four / stock_one))
        leads = (f"{ratio:.2f}×" for ratio in (stock_one / one, stock_four / four))
        print_row(name + (", mapped" if options.mapped else ""), f"{one:.0f}", *growth, *leads)


if __name__ == "__main__":
    main()
