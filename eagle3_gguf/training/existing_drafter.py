"""This module reads a drafter's GGUF back into a network, to train it further.

A checkpoint in any layout is converted to a GGUF first, so this is the only reader that training needs.
"""

from pathlib import Path

import torch
from torch import Tensor

from eagle3_convert.drafters.layer_options import DESCRIPTIONS
from eagle3_convert.eagle3.wiring import Wiring
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_rows import EMBEDDING, HEAD, GgufRows
from eagle3_convert.targets.facts import header_tokens
from eagle3_convert.transformer.rope import DEFAULT_BASE
from eagle3_gguf.drafters.eagle3.checks import check_eagle3_file, check_eagle3_pair
from eagle3_gguf.drafters.eagle3.kind import EAGLE3
from eagle3_gguf.drafters.registry import kind_of_file
from eagle3_gguf.llama import preflight
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.recipe import Shape
from eagle3_gguf.training.tables import Tables

_GGUF_NAMES = {
    "fc": "fc",
    "input_norm": "enc.output_norm",
    "input_layernorm": "blk.0.attn_norm",
    "hidden_norm": "blk.0.attn_norm_2",
    "q_proj": "blk.0.attn_q",
    "k_proj": "blk.0.attn_k",
    "v_proj": "blk.0.attn_v",
    "o_proj": "blk.0.attn_output",
    "post_attention_layernorm": "blk.0.ffn_norm",
    "gate_proj": "blk.0.ffn_gate",
    "up_proj": "blk.0.ffn_up",
    "down_proj": "blk.0.ffn_down",
    "norm": "output_norm",
}
_CHUNK = 4096


class ExistingDrafter:
    """The EAGLE-3 drafter given as `--init`. Opening it refuses any feature that the trainer lacks."""

    def __init__(self, path: Path, target: GgufRows) -> None:
        self.file, self._target = GgufRows(path), target
        header = self.file.header
        if kind_of_file(header) is not EAGLE3:
            raise Eagle3Error(f"{path} is a {header.architecture} drafter. Give an EAGLE-3 one as --init.")
        preflight.check_model(header)
        wiring = Wiring.read(header)
        if options := wiring.layer_options:
            raise Eagle3Error(
                f"The trainer cannot go on from {path.name}, which has {DESCRIPTIONS[options[0]]}. "
                "Drop --init."
            )
        check_eagle3_file(header, path)
        check_eagle3_pair(target.header, header)
        width, heads = header.count("embedding_length"), header.count("attention.head_count")
        head_size = header.count("attention.key_length", width // heads)
        unsupported = {
            "partial RoPE": header.count("rope.dimension_count", head_size) != head_size,
            "linear or YaRN RoPE": header.text("eagle3.rope.scaling.type") not in ("", "none")
            or header.get("eagle3.rope.scaling.attn_factor", 1.0) != 1,
            **{step.replace("_", " "): True for step in wiring.host_steps if step != "last_tap"},
        }
        if found := [name for name, present in unsupported.items() if present]:
            raise Eagle3Error(
                f"The trainer cannot go on from {path.name}, which uses {found[0]}. Drop --init."
            )
        self.taps = list(header.get("eagle3.target_layers"))
        # Llama 3's RoPE scaling slows only channels that hardly rotate within a training text, so it is
        # ignored.
        self.shape = Shape(
            width,
            len(self.taps) * wiring.target_width,
            header.count("feed_forward_length"),
            heads,
            header.count("attention.head_count_kv", heads),
            head_size,
            float(header.get("eagle3.rope.freq_base", DEFAULT_BASE)),
            float(header.get("eagle3.attention.layer_norm_rms_epsilon", 1e-6)),
            bool(header.get("eagle3.norm_before_residual")),
            bool(header.get("eagle3.norm_before_fc")),
        )

    def network(self) -> Network:
        """Returns a network that holds the drafter's weights."""
        network, weights = Network(self.shape), {}
        for name, blank in network.state_dict().items():
            values = torch.from_numpy(self.file.read(stored := f"{_GGUF_NAMES[name]}.weight"))
            if self.file.tensor(stored).shape != blank.shape:
                raise Eagle3Error(
                    f"{stored} in {self.file.header.name} has the wrong shape. Convert it again."
                )
            # llama.cpp stores the two channels of each RoPE pair side by side.
            if name in ("q_proj", "k_proj"):
                values = values.view(-1, self.shape.head_size // 2, 2, values.shape[1]).transpose(1, 2)
            weights[name] = values.reshape(blank.shape)
        network.load_state_dict(weights)
        return network

    def tables(self) -> Tables:
        """Returns the drafter's embedding and head, taking the target's where it has none of its own."""
        size, tensors = len(header_tokens(self.file.header)), self.file.header.tensors
        tokens = self.file.drafted_tokens(size)
        embedding = _read_float16(self.file if EMBEDDING in tensors else self._target, EMBEDDING, size)
        source, name = (self.file, HEAD) if HEAD in tensors else (self._target, self._target.head)
        sorted_tokens, order = torch.from_numpy(tokens).sort()
        return Tables(embedding, _read_float16(source, name, len(tokens))[order], sorted_tokens)


def _read_float16(file: GgufRows, name: str, rows: int) -> Tensor:
    parts = (slice(start, min(start + _CHUNK, rows)) for start in range(0, rows, _CHUNK))
    return torch.cat([torch.from_numpy(file.read(name, part)).half() for part in parts])
