"""Shrinks an architecture's default config. A size is only ever lowered."""

from typing import Any

from transformers import PretrainedConfig

PAD, BOS, EOS, MASK = range(4)
FIRST_WORD, VOCAB = 8, 128

_NAMES_BY_SIZE = {
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim d_latents
        input_embedding_size output_embedding_size pooler_hidden_size cross_attention_hidden_size lru_width
        attention_hidden_size prediction_head_size entity_emb_size shape_embed_dim pronunciation_embed_dim
        ple_embed_dim hidden_size_global out_hidden_size projection_dim mm_embed_dim
        adapter_in_dim adapter_input_size audio_hidden_size output_proj_dims""",
    48: """intermediate_size d_ff dff d_inner dim_ff ffn_dim hidden_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim
        feed_forward_size dense_intermediate_size intermediate_size_mlp first_dense_intermediate_size
        mlp_only_intermediate_size prompt_mid_dim speech_encoder_intermediate_size""",
    16: """moe_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size shared_intermediate_size
        shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank kv_lora_rank o_lora_rank
        qk_head_dim index_head_dim indexer_head_dim mamba_d_head mamba_head_dim mamba_headdim router_hidden_size
        true_hidden_size intra_bottleneck_size embedding_rank num_latents entity_vocab_size block_multiple_of""",
    8: """head_dim d_kv d_head dim_head kv_channels attention_head_size qk_nope_head_dim qk_rope_head_dim v_head_dim
        swa_head_dim swa_v_head_dim global_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim rotary_dim
        mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size hidden_size_per_layer_input adapter_rank
        hc_lowrank laurel_rank attention_window local_attn_chunk_length lsh_attn_chunk_length""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads num_self_attention_heads num_cross_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads mamba_n_heads mamba_num_heads n_mamba_heads
        index_n_heads index_num_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts
        zero_expert_num mamba_dt_rank time_step_rank split_ngram_parts num_attention_heads_per_layer""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_query_groups num_experts_per_tok moe_k
        num_experts_per_token moe_topk top_k_experts o_groups heads_per_ngram hc_sinkhorn_iters L_cycles
        num_self_attends_per_block num_layers_per_stack""",
    1: """n_group n_groups topk_group num_expert_group first_k_dense_replace num_dense_layers attn_layer_offset
        n_input_layers n_output_layers n_recurrent_layers moe_layer_end_index num_sparse_encoder_layers
        num_sparse_decoder_layers speech_encoder_layers depth""",
    0: "num_kv_shared_layers",
    64: "mamba_d_ssm",
    VOCAB: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input
        ngram_vocab_size_base encoder_hash_byte_group_vocab shape_vocab_size pronunciation_vocab_size""",
    512: "max_position_embeddings n_positions max_seq_len max_encoder_position_embeddings",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_DEPTHS = {
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks"),
    *("encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers"),
}
_TOKENS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}
LAYERS = 2

# What the table above cannot know: sizes that are tied to each other, and settings that have no usable default.
_BERT = {"model_type": "bert", "vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48}
_BERT |= {"num_hidden_layers": LAYERS, "num_attention_heads": 4}
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"num_hidden_layers": 3, "layer_types": None},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "encoder-decoder": {
        "encoder": _BERT,
        "decoder": {**_BERT, "is_decoder": True, "add_cross_attention": True},
        **_TOKENS,
    },
    "esm": {"vocab_size": VOCAB, "mask_token_id": MASK},
    "esmc": {"vocab_size": VOCAB},
    "falcon_h1": {"mamba_d_head": 16},
    "flaubert": {"pad_index": PAD},
    "funnel": {"block_sizes": [1, 1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"use_cache": False},
    "jamba": {"attn_layer_period": 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 16},
    "neomme": {"head_dim": 16},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "local_attn_chunk_length": 16,
        # It seeds its dropout from the operating system, so with dropout no two runs are equal.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xlm": {"pad_index": PAD},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16},
}


def shrunk(default: PretrainedConfig, *, grouped: bool) -> dict[str, Any]:
    """The arguments that make this config tiny. `grouped` allows fewer key heads than query heads."""
    values = {name: value for name, value in vars(default).items() if not name.startswith("_")}
    depths = {value for name, value in values.items() if name in _DEPTHS and type(value) is int}
    small: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, PretrainedConfig):
            small[name] = shrunk(value, grouped=grouped)
            if value.model_type:
                small[name]["model_type"] = value.model_type
        elif name in _TOKENS:
            small[name] = _TOKENS[name]
        elif type(value) is int and name in _DEPTHS:
            small[name] = min(value, LAYERS)
        elif type(value) is int and name in SIZES:
            small[name] = min(value, SIZES[name])
        elif isinstance(value, list | tuple) and len(value) in depths and len(value) > LAYERS:
            small[name] = [min(item, SIZES[name]) if name in SIZES else item for item in _two_kinds(value)]
    if values.get("is_encoder_decoder"):
        small["decoder_start_token_id"] = BOS
    if "num_key_value_heads" in values:
        small["num_key_value_heads"] = min(values["num_key_value_heads"] or 4, 2) if grouped else 4
    if not grouped and values.get("head_dim", 0) is None:
        small["head_dim"] = SIZES["head_dim"]
    return small


def _two_kinds(per_layer: Any) -> list[Any]:
    """The first layer's setting and the first that differs, so that a hybrid keeps both kinds of layer."""
    return [per_layer[0], next((item for item in per_layer if item != per_layer[0]), per_layer[0])]
