"""The reference drafter agrees with transformers' own Llama modules, on random weights."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import DynamicCache, LlamaConfig
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaMLP,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from eagle3_gguf.reference.eagle3 import Eagle3Reference

HIDDEN, TARGET_HIDDEN, VOCAB = 24, 10, 40
LAYER = {
    "hidden_size": HIDDEN,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-2,  # large enough that ignoring it shows
    "vocab_size": VOCAB,
}
# With head_dim 16, this puts frequencies in all three bands: kept, blended and slowed.
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
PATH = [7, 0, 31]


class Drafter(torch.nn.Module):
    """EAGLE-3 from transformers' parts. Unlike the reference, it decodes one position at a time."""

    def __init__(self, layer=LAYER, draft_vocab=VOCAB):
        super().__init__()
        torch.manual_seed(0)
        # Through JSON, because LlamaConfig edits the nested dicts it is given.
        config = LlamaConfig(**json.loads(json.dumps(layer)), attn_implementation="eager")
        self.rotary = LlamaRotaryEmbedding(config)
        self.embed_tokens = torch.nn.Embedding(VOCAB, HIDDEN)
        self.fc = torch.nn.Linear(3 * TARGET_HIDDEN, HIDDEN, bias=False)
        config.layer_types = ["full_attention"]
        attention = (Qwen3Attention if layer.get("qk_norm") else LlamaAttention)(config, layer_idx=0)
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(attention, name).out_features
            setattr(attention, name, torch.nn.Linear(2 * HIDDEN, width, bias=config.attention_bias))
        self.midlayer = torch.nn.ModuleDict({"self_attn": attention, "mlp": LlamaMLP(config)})
        for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
            self.midlayer[name] = LlamaRMSNorm(HIDDEN, config.rms_norm_eps)
        self.norm = LlamaRMSNorm(HIDDEN, config.rms_norm_eps)
        self.lm_head = torch.nn.Linear(HIDDEN, draft_vocab, bias=False)
        self.requires_grad_(False)
        for weight in self.parameters():
            # Norm weights all start at one, which would hide two norms being swapped.
            weight.normal_(mean=float(weight.ndim == 1), std=0.2)

    def forward(self, tokens, features, path, norm_before_residual=False):
        layer, cache, rows, state = self.midlayer, DynamicCache(), [], None
        for position, token in enumerate([*tokens[1:], *path]):
            if position < len(features):
                state = self.fc(features[position]).view(1, 1, -1)
            normed = layer.hidden_norm(state)
            x = torch.cat([layer.input_layernorm(self.embed_tokens(torch.tensor([[token]]))), normed], dim=-1)
            attended, _ = layer.self_attn(x, self.rotary(x, torch.tensor([[position]])), None, cache)
            state = (normed if norm_before_residual else state) + attended
            state = state + layer.mlp(layer.post_attention_layernorm(state))
            rows.append(self.lm_head(self.norm(state))[0, 0])
        return torch.stack(rows[len(features) - 1 :])


def save(folder, tensors, config=LAYER):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def prompt():
    torch.manual_seed(1)
    return torch.randint(VOCAB, (21,)).tolist(), torch.randn(20, 3 * TARGET_HIDDEN)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="default"),
        pytest.param({"rope_theta": 500.0, "rope_scaling": None}, id="theta"),
        pytest.param({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}, id="nested-theta"),
        pytest.param({"rope_scaling": {"type": "linear", "factor": 4.0}}, id="linear"),
        pytest.param({"rope_scaling": LLAMA3}, id="llama3"),
        pytest.param({"rope_parameters": {**LLAMA3, "rope_theta": 500.0}}, id="llama3-parameters"),
        pytest.param({"head_dim": None, "num_key_value_heads": 4}, id="implied-head-dim"),
        pytest.param({"attention_bias": True}, id="bias"),
        pytest.param({"mlp_bias": True}, id="mlp-bias"),
        pytest.param({"qk_norm": True}, id="qk-norm"),
        pytest.param({"rope_scaling": YARN}, id="yarn"),
        pytest.param({"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}, id="yarn-mscale"),
        pytest.param({"rope_scaling": YARN | {"truncate": False, "beta_fast": 2.0}}, id="yarn-untruncated"),
        pytest.param({"rope_scaling": YARN | {"attention_factor": 1.5}}, id="yarn-attention-factor"),
    ],
)
def test_rollout_matches_transformers(tmp_path, prompt, settings):
    config = LAYER | settings
    drafter = Drafter(config)
    reference = Eagle3Reference(save(tmp_path, drafter.state_dict(), config))
    assert_close(reference.rollout(*prompt, PATH), drafter(*prompt, PATH))


def test_speculators_layout_with_norm_before_residual(tmp_path, prompt):
    drafter = Drafter()
    tensors = {name.replace("midlayer.", "layers.0."): t for name, t in drafter.state_dict().items()}
    config = {"transformer_layer_config": LAYER, "norm_before_residual": True}
    reference = Eagle3Reference(save(tmp_path, tensors, config))
    assert_close(reference.rollout(*prompt, PATH), drafter(*prompt, PATH, norm_before_residual=True))


def test_half_precision_is_widened(tmp_path, prompt):
    drafter = Drafter()
    tensors = {name: t.bfloat16() for name, t in drafter.state_dict().items()}
    drafter.load_state_dict(tensors)
    features = prompt[1].bfloat16()
    assert_close(Eagle3Reference(save(tmp_path, tensors)).fuse(features), drafter.fc(features.float()))


def test_d2t_holds_offsets(tmp_path, prompt):
    drafter = Drafter(draft_vocab=3)
    folder = save(tmp_path, drafter.state_dict() | {"d2t": torch.tensor([2, 4, 37])})
    expected = torch.full((len(PATH) + 1, VOCAB), -torch.inf)
    expected[:, [2, 5, 39]] = drafter(*prompt, PATH)
    assert_close(Eagle3Reference(folder).rollout(*prompt, PATH), expected)


@pytest.mark.parametrize(
    ("name", "argument"), [("embed_tokens.weight", "target_embedding"), ("lm_head.weight", "target_head")]
)
def test_target_tensor_is_only_a_fallback(tmp_path, prompt, name, argument):
    drafter = Drafter()
    tensors, expected = drafter.state_dict(), drafter(*prompt, [])
    own = Eagle3Reference(save(tmp_path, tensors), **{argument: torch.zeros(VOCAB, HIDDEN)})
    assert_close(own.rollout(*prompt), expected)

    borrowed = tensors.pop(name)
    folder = tmp_path / "without"
    folder.mkdir()
    save(folder, tensors)
    assert_close(Eagle3Reference(folder, **{argument: borrowed}).rollout(*prompt), expected)
    with pytest.raises(ValueError, match=name):
        Eagle3Reference(folder)


@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_other_rope_scaling_is_refused(tmp_path, section, key):
    folder = save(tmp_path, Drafter().state_dict(), LAYER | {section: {key: "longrope", "factor": 4.0}})
    with pytest.raises(ValueError, match="longrope"):
        Eagle3Reference(folder)


@pytest.mark.parametrize(("n_tokens", "n_features"), [(3, 3), (5, 3), (1, 0)])
def test_tokens_must_outnumber_features_by_one(tmp_path, prompt, n_tokens, n_features):
    reference = Eagle3Reference(save(tmp_path, Drafter().state_dict()))
    with pytest.raises(ValueError, match="feature rows"):
        reference.rollout(prompt[0][:n_tokens], prompt[1][:n_features])
