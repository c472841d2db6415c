"""Converts synthetic drafters of the sizes used for Llama 3's 1B, 8B and 70B. It needs 5 GB of disk."""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench_convert import measure
from markdown_table import print_header, print_row

sys.path.append(str(Path(__file__).parents[1]))  # the checkout, for tests.support

from tests.support import tiny_models

VOCABULARY, DRAFT_VOCABULARY = 128256, 32000
SIZES = {"1B": (2048, 8192), "8B": (4096, 14336), "70B": (8192, 28672)}  # the widths of the state and the MLP


def write_drafter(folder: Path, width: int, mlp: int) -> int:
    """Writes a BF16 checkpoint a block at a time, and returns the number of weights."""
    layer = {
        "self_attn.q_proj": [width, 2 * width],
        "self_attn.o_proj": [width, width],
        "mlp.down_proj": [width, mlp],
    }
    layer |= {f"self_attn.{part}_proj": [1024, 2 * width] for part in "kv"}
    layer |= {f"mlp.{part}_proj": [mlp, width] for part in ("gate", "up")}
    layer |= {name: [width] for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")}
    shapes = {"fc": [width, 3 * width], "norm": [width], "lm_head": [DRAFT_VOCABULARY, width]}
    shapes |= {f"midlayer.{name}": shape for name, shape in layer.items()}

    start = end = 8 * DRAFT_VOCABULARY
    header = {"d2t": {"dtype": "I64", "shape": [DRAFT_VOCABULARY], "data_offsets": [0, end]}}
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    config = {"architectures": ["LlamaForCausalLMEagle3"], "hidden_size": width, "intermediate_size": mlp}
    config |= {"num_attention_heads": width // 128, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps(config))
    values = np.random.default_rng(0).normal(0, 0.02, 1 << 18).astype(np.float32)
    block, text = (values.view(np.uint32) >> 16).astype("<u2").tobytes(), json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + bytes(start))
        for offset in range(start, end, len(block)):
            file.write(block[: end - offset])
    return (end - start) // 2


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_header("A drafter for a target of", "Weights", "Seconds", "Peak memory, MB")
    for name, (width, mlp) in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            target = tiny_models.target()
            target.config |= {"hidden_size": width, "vocab_size": VOCABULARY}
            weights = write_drafter(Path(folder), width, mlp)
            paths = [folder, "--target", str(target.save(Path(folder, "target"))), "-o", f"{folder}/out.gguf"]
            seconds, megabytes = measure(["-m", "eagle3_gguf", "convert", *paths])
        print_row(name, f"{weights / 1e6:,.0f}M", f"{seconds:.1f}", f"{megabytes:.0f}")


if __name__ == "__main__":
    main()
