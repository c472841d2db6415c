"""Lists the keys of a block drafter's own config sections that we know. Any other is named in a warning."""

from eagle3_convert.readers.config import CheckpointConfig

# The converter reads these, or refuses the values that it cannot honour.
_READ = """
    attention_sink_bias attention_value_scale block_size causal context_source conv_group_size
    conv_kernel_size dspark_block_size dspark_ffn_hidden_size dspark_hybrid_context_fusion
    dspark_markov_head_type dspark_n_routed_experts dspark_noise_token_id dspark_num_experts_per_tok
    dspark_target_layer_ids final_logit_softcapping has_embed_tokens input_embedding_scale is_causal
    lilicorr_candidate_topk lilicorr_factor_dim lilicorr_hidden_size lilicorr_logit_scale lilicorr_num_heads
    lilicorr_num_layers lilicorr_vector_eps markov_head_type mask_token_id num_target_layers output_multiplier
    rope_is_neox_style sample_from_anchor selector_rank selector_top_k
    sliding_window_non_causal swa_window_size target_layer_ids use_swa
"""
# These say which tensors there are, or how large, and the converter goes by the tensors.
_SHOWN_BY_TENSORS = """
    attention_mode confidence_head_with_markov dspark_markov_rank dspark_use_dense_ffn enable_confidence_head
    ffn_hidden_size lilicorr_enabled lilicorr_mlp_ratio markov_rank use_confidence_head use_dense_ffn
"""
_ONLY_FOR_TRAINING = " confidence_head_alpha loss_decay_gamma num_anchors"
_METHODS = ("dflash", "dflash2", "dspark", "lilicorr")


def known_keys(config: CheckpointConfig) -> list[str]:
    """Returns the keys that need no warning. `projector_type` is one only if it names one of our methods."""
    keys = (_READ + _SHOWN_BY_TENSORS + _ONLY_FOR_TRAINING).split()
    return (
        [*keys, "projector_type"]
        if config.overlaid("dflash_config").get("projector_type") in _METHODS
        else keys
    )
