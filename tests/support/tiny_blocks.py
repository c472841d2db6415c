"""Makes seeded block drafters (DFlash, DSpark) in their published layouts and number formats.

Each is sized for the target `model`. `taps` are the target layers whose inputs it reads, and `settings`
replace entries of its config. The weights are chosen so that every part of the arithmetic shows.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor

from tests.support.tiny_models import (
    DRAFT_VOCABULARY,
    Checkpoint,
    RandomWeights,
    layer_config,
    tokenizer_files,
)

TAPS = (2, 4, 7)
STAGES = 3

Config = dict[str, Any]
Tensors = dict[str, Tensor]


@dataclass
class BlockCheckpoint:
    """A block drafter's checkpoint. Its tensors are torch's, because numpy has neither bfloat16 nor FP8."""

    config: Config
    tensors: Tensors
    other_files: dict[str, Any] = field(default_factory=dict)  # JSON, by file name
    sharded: bool = False  # a file for the main model, and one for each `mtp` stage

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        files = {name: self._file_of(name) for name in self.tensors}
        documents = {"config.json": self.config, **self.other_files}
        if self.sharded:
            size = sum(tensor.nbytes for tensor in self.tensors.values())
            documents["model.safetensors.index.json"] = {
                "metadata": {"total_size": size},
                "weight_map": files,
            }
        for name, content in documents.items():
            (folder / name).write_text(json.dumps(content), encoding="utf-8")
        for file in set(files.values()):
            held = {name: tensor.contiguous() for name, tensor in self.tensors.items() if files[name] == file}
            save_file(held, folder / file)
        return folder

    def _file_of(self, name: str) -> str:
        if not self.sharded:
            return "model.safetensors"
        number = 2 + int(name.split(".")[1]) if name.startswith("mtp.") else 1
        return f"model-{number:05}-of-{1 + STAGES:05}.safetensors"


def _bfloat16(arrays: Mapping[str, NDArray[Any]]) -> Tensors:
    return {name: torch.from_numpy(array).bfloat16() for name, array in arrays.items()}


def _float32(arrays: Mapping[str, NDArray[Any]]) -> Tensors:
    return {name: torch.from_numpy(array).float() for name, array in arrays.items()}


def _e8m0(powers: NDArray[Any]) -> Tensor:
    return torch.from_numpy((powers + 127).astype(np.uint8)).view(torch.float8_e8m0fnu)


def _qwen3_config(model: Checkpoint, window: int | None, settings: Config) -> Config:
    """Returns the backbone's config. With a window, every other layer slides, beginning with the first."""
    config: Config = layer_config(model.config["hidden_size"]) | {
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "attention_bias": False,
        "vocab_size": model.config["vocab_size"],
        "num_hidden_layers": 2,
        "num_target_layers": model.config["num_hidden_layers"],
        "block_size": 5,
        "sliding_window": window,
        "use_sliding_window": window is not None,
        **settings,
    }
    layers = range(config["num_hidden_layers"])
    kinds = ["sliding_attention" if window and index % 2 == 0 else "full_attention" for index in layers]
    return {"layer_types": kinds, **config}


def _qwen3_backbone(weights: RandomWeights, config: Config, taps: int) -> Tensors:
    width = config["hidden_size"]
    arrays = {
        "fc.weight": weights.matrix(width, taps * width, 2.0),
        "hidden_norm.weight": weights.gains(width, 0.5),
        "norm.weight": weights.gains(width, 0.5),
    }
    for index in range(config["num_hidden_layers"]):
        prefix = f"layers.{index}."
        arrays |= weights.layer(prefix, config, width, strength=2.0)
        arrays |= {f"{prefix}self_attn.{x}_norm.weight": weights.gains(config["head_dim"], 0.5) for x in "qk"}
    return _bfloat16(arrays)


def dflash(
    model: Checkpoint,
    *,
    taps: Sequence[int] = TAPS,
    window: int | None = None,
    seed: int = 1,
    **settings: Any,
) -> BlockCheckpoint:
    """Returns a DFlash drafter in z-lab's layout. A sliding layer is causal unless `is_causal` is False."""
    config = _qwen3_config(model, window, settings)
    own = {
        "target_layer_ids": [tap - 1 for tap in taps],
        "mask_token_id": config.pop("mask_token_id", config["vocab_size"] - 1),
    }
    config = {"architectures": ["DFlashDraftModel"], "dflash_config": own, **config}
    return BlockCheckpoint(config, _qwen3_backbone(RandomWeights(seed), config, len(taps)))


def dspark(
    model: Checkpoint, *, taps: Sequence[int] = TAPS, window: int | None = None, confidence: bool = True,
    own_tables: bool = False, speculators: bool = False, seed: int = 1, **settings: Any,
) -> BlockCheckpoint:  # fmt: skip
    """Returns a DSpark drafter in DeepSpec's layout, or in that of speculators.

    The second has its own embedding and head, and a reduced vocabulary.
    Published tables are copies of the target's. These are not, so that reading the wrong ones shows.
    """
    heads = {
        "markov_rank": 32,
        "markov_head_type": "vanilla",
        "enable_confidence_head": confidence,
        "confidence_head_with_markov": confidence,
    }
    config = _qwen3_config(model, window, heads | settings)
    weights, width, size = RandomWeights(seed), config["hidden_size"], config["vocab_size"]
    rank: int = config["markov_rank"]
    rows: int = config.get("draft_vocab_size") or (DRAFT_VOCABULARY if speculators else size)
    tensors, arrays = _qwen3_backbone(weights, config, len(taps)), {}
    if rank:
        arrays["markov_head.markov_w1.weight"] = weights.matrix(size, rank, rank**0.5)
        arrays["markov_head.markov_w2.weight"] = weights.matrix(rows, rank, 3.0)
    if config["enable_confidence_head"]:
        parts = [width, rank] if config["confidence_head_with_markov"] else [width]
        arrays["confidence_head.proj.weight"] = np.hstack([weights.matrix(1, each, 1.2) for each in parts])
        arrays["confidence_head.proj.bias"] = np.array([-1.0], np.float32)
    if own_tables or speculators:
        arrays["embed_tokens.weight"] = weights.matrix(size, width, width**0.5)
        arrays["lm_head.weight"] = weights.matrix(rows, width, 3.0)
    if rows < size:
        ids = torch.from_numpy(np.sort(weights.random.choice(size, rows, replace=False)))
        tensors |= {"d2t": ids - torch.arange(rows), "t2d": torch.isin(torch.arange(size), ids)}
    config.setdefault("mask_token_id", size - 1)
    if speculators:
        config = _as_speculators(config, taps, rows)
    else:
        outputs = [tap - 1 for tap in taps]
        config = {
            "architectures": ["Qwen3DSparkModel"],
            "target_layer_ids": outputs,
            "num_anchors": 512,
            **config,
        }
    return BlockCheckpoint(config, tensors | _bfloat16(arrays))


def _as_speculators(flat: Config, taps: Sequence[int], head_rows: int) -> Config:
    layer_keys = {*layer_config(0), "attention_bias", "num_hidden_layers", "layer_types", "sliding_window"}
    layer_keys |= {"use_sliding_window", "rope_scaling", "rope_parameters"}
    return {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "aux_hidden_state_layer_ids": list(taps),
        "draft_vocab_size": head_rows,
        "sample_from_anchor": False,
        "sliding_window_non_causal": False,
        "transformer_layer_config": {key: value for key, value in flat.items() if key in layer_keys},
        **{key: value for key, value in flat.items() if key not in {*layer_keys, "num_target_layers"}},
    }


class _DeepseekWeights(RandomWeights):
    """Draws the tensors of DeepSeek's stages, in FP8 and MXFP4 where the published ones are."""

    def __init__(self, seed: int, config: Config, fp8_block: int) -> None:
        super().__init__(seed)
        self.config, self.fp8_block = config, fp8_block

    def fp8(self, name: str, rows: int, columns: int, gain: float = 1.0) -> Tensors:
        values, block = self.matrix(rows, columns, gain), self.fp8_block
        # Any scale that keeps the values under E4M3's 448 will do, so the blocks can have different ones.
        least = math.ceil(math.log2(np.abs(values).max() / 448))
        shape = math.ceil(rows / block), math.ceil(columns / block)
        powers = least + self.random.permutation(math.prod(shape)).reshape(shape) % 4
        scaled = values / np.kron(2.0**powers, np.ones((block, block)))[:rows, :columns]
        return {
            f"{name}.weight": torch.from_numpy(scaled).to(torch.float8_e4m3fn),
            f"{name}.scale": _e8m0(powers),
        }

    def mxfp4(self, name: str, rows: int, columns: int, gain: float = 1.0) -> Tensors:
        pairs = self.random.integers(-128, 128, (rows, columns // 2), dtype=np.int8)
        # Random codes, each times 1/2, 1 or 2, have a root mean square near 4.
        middle = round(math.log2(gain / columns**0.5 / 4))
        powers = middle + self.random.integers(-1, 2, (rows, columns // 32))
        return {f"{name}.weight": torch.from_numpy(pairs), f"{name}.scale": _e8m0(powers)}

    def norm(self, name: str, size: int) -> Tensors:
        return _bfloat16({f"{name}.weight": self.gains(size, 0.5)})

    def stream_weights(self, name: str, sizes: Sequence[int], scales: Sequence[float]) -> Tensors:
        outputs = sum(sizes)
        arrays = {
            f"{name}_fn": self.matrix(outputs, self.config["hc_mult"] * self.config["hidden_size"]),
            f"{name}_base": self.random.normal(0, 1.5 * np.repeat(scales, sizes)),
            f"{name}_scale": np.array(scales),
        }
        return _float32(arrays)

    def attention(self) -> Tensors:
        config = self.config
        width, heads, head_dim = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
        query_rank, output_ranks = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
        return {
            **self.fp8("attn.wq_a", query_rank, width, 1.5),
            **self.norm("attn.q_norm", query_rank),
            **self.fp8("attn.wq_b", heads * head_dim, query_rank, 1.5),
            **self.fp8("attn.wkv", head_dim, width, 1.5),
            **self.norm("attn.kv_norm", head_dim),
            **self.fp8("attn.wo_a", output_ranks, heads * head_dim // config["o_groups"]),
            **self.fp8("attn.wo_b", width, output_ranks),
            # A sink weighs about as much as a dozen keys together.
            **_float32({"attn.attn_sink": self.random.uniform(1.5, 3.5, int(heads))}),
        }

    def experts(self, biases: Sequence[str]) -> Tensors:
        config = self.config
        width, inner = config["hidden_size"], config["moe_intermediate_size"]
        count: int = config.get("dspark_n_routed_experts") or config["n_routed_experts"]
        tensors = _bfloat16({"ffn.gate.weight": self.matrix(count, width, 1.5)})
        tensors |= _float32({f"ffn.gate.{name}": self.random.uniform(0, 1, count) for name in biases})
        # The routed experts' output is kept small, because kernels for MXFP4 round their inputs to 8 bits.
        for name, rows, columns, gain, routed_gain in (
            ("w1", inner, width, 2.0, 1.0),
            ("w2", width, inner, 1.0, 0.5),
            ("w3", inner, width, 1.5, 1.0),
        ):
            tensors |= self.fp8(f"ffn.shared_experts.{name}", rows, columns, gain)
            for expert in range(count):
                tensors |= self.mxfp4(f"ffn.experts.{expert}.{name}", rows, columns, routed_gain)
        return tensors

    def stage(self, gate_biases: Sequence[str]) -> Tensors:
        tensors, copies = self.attention() | self.experts(gate_biases), self.config["hc_mult"]
        for kind in ("attn", "ffn"):
            tensors |= self.norm(f"{kind}_norm", self.config["hidden_size"])
            tensors |= self.stream_weights(f"hc_{kind}", (copies, copies, copies**2), (0.8, 0.5, 2.5))
        return tensors

    def heads(self, markov_embedding: str, markov_head: str) -> Tensors:
        width, size, rank = (self.config[key] for key in ("hidden_size", "vocab_size", "dspark_markov_rank"))
        arrays = {
            f"markov_head.{markov_embedding}.weight": self.matrix(size, rank, rank**0.5),
            f"markov_head.{markov_head}.weight": self.matrix(size, rank, 3.0),
            "confidence_head.proj.weight": np.hstack([self.matrix(1, width), self.matrix(1, rank, 1.5)]),
        }
        return self.norm("norm", width) | _bfloat16(arrays)

    def main_model(self) -> Tensors:
        """Returns a few stand-ins for the main model's tensors, which a drafter must not read."""
        width, size = self.config["hidden_size"], self.config["vocab_size"]
        tables = _bfloat16({f"{name}.weight": self.matrix(size, width) for name in ("embed", "head")})
        return (
            tables | self.norm("norm", width) | self.fp8("layers.0.attn.wkv", self.config["head_dim"], width)
        )


def _deepseek_config(model: Checkpoint) -> Config:
    layers, size = model.config["num_hidden_layers"], model.config["vocab_size"]
    yarn = {"factor": 16, "original_max_position_embeddings": 128, "beta_fast": 32, "beta_slow": 1}
    return {
        "hidden_size": model.config["hidden_size"],
        "vocab_size": size,
        "num_hidden_layers": layers,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 160,  # more than one of V4's blocks of scales
        "o_groups": 2,
        "o_lora_rank": 96,
        "sliding_window": 8,
        "rope_theta": 1000,
        "moe_intermediate_size": 96,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.5,
        "norm_topk_prob": True,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "swiglu_limit": 1.0,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 2,  # too few to converge, so that their number and order show
        "hc_eps": 1e-6,
        "dspark_block_size": 5,
        "dspark_noise_token_id": size - 1,
        "dspark_markov_rank": 32,
        # The rest is the main model's alone.
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_topk": 16,
        "compress_ratios": [0, 0, *[4] * (layers - 2), *[0] * STAGES],
        "compress_rope_theta": 160000,
        "num_hash_layers": 3,
        "rope_scaling": {"type": "yarn", "rope_type": "yarn", **yarn},
    }


def deepseek(
    model: Checkpoint, version: Literal["4", "4.1"] = "4.1", *, taps: Sequence[int] = TAPS, seed: int = 1,
    **settings: Any,
) -> BlockCheckpoint:  # fmt: skip
    """Returns a whole DeepSeek model's checkpoint, with the drafter under `mtp.`."""
    is_v4 = version == "4"
    block = 128 if is_v4 else 32
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
        "weight_block_size": [block, block],
    }
    text = _deepseek_config(model)
    if is_v4:
        text |= {
            "architectures": ["DeepseekV4ForCausalLM"],
            "model_type": "deepseek_v4",
            "expert_dtype": "fp4",
            "quantization_config": quantization | {"fmt": "e4m3"},
            "num_nextn_predict_layers": 1,  # as published, though there are three stages
            "dspark_target_layer_ids": [tap - 1 for tap in taps],
            **settings,
        }
        config = text
    else:
        text |= {
            "model_type": "deepseek_v41_text",
            "rms_norm_eps": 1e-20,
            "num_nextn_predict_layers": STAGES,
            "dspark_target_layer_ids": list(taps),
            "n_routed_experts": 6,
            "num_experts_per_tok": 3,
            "dspark_n_routed_experts": 4,
            "dspark_num_experts_per_tok": 2,
        }
        del text["num_hash_layers"]
        text |= settings
        config = {
            "architectures": ["DeepseekV41ForCausalLM"],
            "model_type": "deepseek_v41",
            "quantization_config": quantization | {"expert_dtype": "fp4"},
            "text_config": text,
        }
    weights, width = _DeepseekWeights(seed, text, block), text["hidden_size"]
    # bias_vl routes image tokens, and a block holds none.
    stages = [weights.stage(["bias"] if is_v4 else ["bias", "bias_vl"]) for _ in range(STAGES)]
    stages[0] |= weights.fp8("main_proj", width, len(taps) * width, 2.0) | weights.norm("main_norm", width)
    if is_v4:
        stages[-1] |= weights.heads("markov_w1", "markov_w2")
        stages[-1] |= weights.stream_weights("hc_head", [text["hc_mult"]], [0.7])
    else:
        stages[-1] |= weights.heads("embed", "head")
    tensors = {
        f"mtp.{index}.{name}": each for index, stage in enumerate(stages) for name, each in stage.items()
    }
    return BlockCheckpoint(config, weights.main_model() | tensors, tokenizer_files(), sharded=True)
