"""Makes a tiny checkpoint of each family of targets, with the tensors that transformers saves for it."""

import io
import json

import numpy as np
import sentencepiece

from tests.support import tiny_models

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 6,
    "vocab_size": tiny_models.VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GRANITE = {
    "attention_multiplier": 0.5,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
_EXPERTS = _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
_LONG_ROPE = {"type": "longrope", "short_factor": [1, 1.5, 2, 3, 4, 5], "long_factor": [2, 4, 9, 16, 25, 36]}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def _config(name, model_type, **settings):
    return {"architectures": [f"{name}ForCausalLM"], "model_type": model_type} | _SIZES | settings


# Each leaves out settings for which its family has a default of its own, as published configs do.
CONFIGS = {
    "mistral": _config("Mistral", "mistral", head_dim=32, sliding_window=None, rope_theta=1e6),
    "smollm3": _config("SmolLM3", "smollm3", no_rope_layers=[1, 1, 1, 0, 1, 1]),
    "granite": _config("Granite", "granite", **_GRANITE),
    "granitemoe": _config("GraniteMoe", "granitemoe", **_EXPERTS),
    "shared expert": _config("GraniteMoeShared", "granitemoeshared", shared_intermediate_size=32, **_EXPERTS),
    "qwen2": _config("Qwen2", "qwen2", sliding_window=4, rope_theta=1e6),
    "gemma3": _config(
        "Gemma3", "gemma3_text", **_GEMMA, rope_local_base_freq=50, final_logit_softcapping=2.0
    ),
    "gemma3 by layer": _config(
        "Gemma3",
        "gemma3_text",
        **_GEMMA,
        layer_types=["full_attention", "sliding_attention"] * 3,
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    ),
    "gemma3 multimodal": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": _SIZES
        | {
            "model_type": "gemma3_text",
            "sliding_window": 4,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "vision_config": _VISION | {"model_type": "siglip_vision_model", "image_size": 32},
    },
    "phi3": _config("Phi3", "phi3", sliding_window=2047),
    "phi3 long": _config(
        "Phi3", "phi3", max_position_embeddings=131072, partial_rotary_factor=0.75, rope_scaling=_LONG_ROPE
    ),
}


def with_settings(config, **settings):
    """Returns a config with other settings for its language model."""
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | settings}
    return config | settings


def save_family(name, folder, dtype="float32", **settings):
    """Saves seeded weights, the config as it is written above, and the tiny byte-level tokenizer."""
    import torch
    import transformers

    config = with_settings(CONFIGS[name], **settings)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    model = getattr(transformers, config["architectures"][0])(transformers.AutoConfig.from_pretrained(folder))
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for tensor in model.parameters():
            noise = torch.randn(tensor.shape, generator=random)
            tensor.copy_(tensor + noise / 4 if tensor.dim() == 1 else noise / tensor.shape[-1] ** 0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    for file, content in {"config.json": config, **tiny_models.tokenizer_files()}.items():
        (folder / file).write_text(json.dumps(content))
    return folder


PIECES = 320
SENTENCEPIECE_VOCABULARY = PIECES + 32


def save_sentencepiece(folder, *, like_gemma=False):
    """Gives a checkpoint a SentencePiece tokenizer with added tokens of each kind, and returns it."""
    random, model = np.random.default_rng(0), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=("".join(random.choice(list("etaoinsh  "), 60)) for _ in range(50)),
        model_writer=model,
        model_type="bpe",
        vocab_size=PIECES,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=not like_gemma,
        user_defined_symbols=["<unused0>", "\u2581\u2581"] if like_gemma else [],
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = {0: ("<unk>", True), 1: ("<s>", True), 2: ("</s>", True), PIECES: ("<|end|>", True)}
    added[PIECES + 1] = ("<tool>", False)
    if like_gemma:
        added |= {
            3: ("<unused0>", False),
            4: ("\u2581\u2581", False),
            SENTENCEPIECE_VOCABULARY: ("<image>", True),
        }
    tokens = {id: {"content": text, "special": special} for id, (text, special) in added.items()}
    sequence = [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]
    files = {
        "tokenizer.json": {
            "model": {"type": "BPE", "byte_fallback": True},
            "added_tokens": [token | {"id": id} for id, token in tokens.items()],
            "pre_tokenizer": None if like_gemma else {"type": "Metaspace", "prepend_scheme": "first"},
            "post_processor": {"type": "TemplateProcessing", "single": sequence},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "LlamaTokenizer",
            "added_tokens_decoder": tokens,
            "bos_token": "<s>",
            "eos_token": "<|end|>",
            "unk_token": "<unk>",
            "add_eos_token": False,
            "chat_template": "{{ bos_token }}",
        },
        "added_tokens.json": {"<|end|>": PIECES, "<only here>": PIECES + 2},
    }
    if like_gemma:
        files["chat_template.json"] = {"chat_template": "{{ bos_token }} with images"}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
