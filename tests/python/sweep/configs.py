"""Shrinks an architecture's default configuration by the names of its fields."""

import re

import transformers

WIDTH, HEADS, HEAD, VOCABULARY, WINDOW = 32, 2, 16, 128, 4
IMAGE, PATCH = 16, 4

# The first pattern that matches a whole name gives the value of a field that holds a larger number.
SIZES = {
    r"(.*_)?(vocab_size.*|codebook_size|hash_group_vocab)": VOCABULARY,
    r"max_source_positions|num_position_embeddings": 64,
    r"index_topk|index_top_k|indexer_budget": 2 * WINDOW,
    r"index_kpool|index_group_size": 2,
    r"(.*_)?(num_key_value_heads|num_kv_heads|num_query_groups)": HEADS,
    r"(.*_)?(qk_rope_head_dim|qk_nope_head_dim|rotary_dim)": HEAD // 2,
    r"mamba_(d_head|head_dim)|linear_(key_|value_)?head_dim": HEAD,
    r"mamba_(n_heads|num_heads)|n_mamba_heads": 2 * WIDTH // HEAD,
    r"mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    r"upsample_groups|lru_width|condition_dim": WIDTH,
    r"(mamba_)?(d_state|chunk_size)|ssm_state_size|state_size": 8,
    r"(.*_)?(head_dim|head_size|d_kv|kv_channels|dim_head|d_head)": HEAD,
    r"(.*_)?(n_heads?|heads|nhead)": HEADS,
    r"(.*_)?(n_groups?|topk_group|o_groups|n_shared_experts|num_shared_experts)": 1,
    r"(.*_)?(experts_per_tok(en)?|top_?k(_experts)?|moe_k|num_selected_experts)": 2,
    r"(.*_)?(experts|expert_num)": 4,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"(.*_)?(sliding_window(_size)?|attention_chunk_size|local_attention)": WINDOW,
    r"(.*_)?(layers?|depth|num_blocks)": 2,
    r"(.*_)?(max_position_embeddings|n_positions|max_seq_len|max_target_positions)": 128,
    r"image_size|img_size": IMAGE,
    r"patch_size": PATCH,
    r"num_conv_pos_embeddings|num_conv_pos_embedding_groups": 4,
    r"num_queries|num_query_tokens|.*n_latents|num_latents": 4,
    r"mm_tokens_per_image": 4,
    r"(.*_)?(lora_rank|rank)": 16,
    r"(.*_)?(hidden|intermediate|embedding|embed|ffn|ff|mlp|projection|proj|output|out|input|inner|model|feature|emb"
    r"|expert|encoder|decoder|text|vision|audio|bottleneck|codevector|codebook|fusion|neck)_(size|dim|dims|channels)(_.*)?"
    r"|d_model|d_ff|dff|dim|n_embd|n_inner|d_inner|width|dim_feedforward|num_filters": WIDTH,
}
MULTIMODAL_ROPE = (
    r"(_vl|glm4v|ocr|omni|qwen3_5|glm_image|cosmos|qwen4).*text|paddleocr"  # the default is not in the config
)
# For fields that a default configuration leaves empty, and that some models need.
UNSET = {
    "head_dim": HEAD,
    "num_key_value_heads": HEADS,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "vocab_size": VOCABULARY,
    "indexer_n_heads": HEADS,
    "indexer_kv_heads": 1,
    "indexer_head_dim": HEAD,
    "indexer_budget": 2 * WINDOW,
    "indexer_compress_ratio": 2,
}
# What no rule by name can find.
BY_HAND = {
    "esm": {"pad_token_id": 1, "mask_token_id": 3, "position_embedding_type": "rotary"},
    "falcon_h1": {"mamba_d_head": HEAD},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "dots3_note_text": {"per_layer_config": {1: {"head_dim": HEAD}}},
    "hy_v4_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}},
    "kolibri1_1": {
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "mistral_large4_text": {"kv_source_layers": [0, 0], "no_rope_layers": [1, 1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": HEAD // 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "attention_window_size": WINDOW},
    "swin": {"image_size": 64, "patch_size": 1, "window_size": WINDOW},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "hybrid_layer_ids": [1], "mamba_headdim": HEAD},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "blip-2": {"image_token_index": VOCABULARY - 1},
    "bridgetower_vision_model": {"hidden_size": 64},
}
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")


def tiny_config(name):
    default = transformers.CONFIG_MAPPING[name]()
    return type(default)(**_fields(default, {}))


def _fields(config, tokens):
    """`tokens` renumbers the special tokens, alike in all the parts of a model."""
    fields = config.to_dict()
    for name in ("transformers_version", "_name_or_path", "architectures"):
        fields.pop(name, None)
    layers = next((fields[name] for name in LAYER_COUNTS if isinstance(fields.get(name), int)), 0)
    kept = _one_of_each_kind(fields, layers)
    small = {}
    for name, value in fields.items():
        part = getattr(config, name, None) if name in config.sub_configs else None
        if isinstance(part, transformers.PreTrainedConfig):
            small[name] = _fields(part, tokens)
        elif name in LAYER_COUNTS and isinstance(value, int):
            small[name] = len(kept)
        elif (
            isinstance(value, list | tuple)
            and len(value) == layers > 2
            and not re.match("conv_|depths|num_heads", name)
        ):
            small[name] = [_shrink(name, value[i], tokens) for i in kept]
        else:
            small[name] = _shrink(name, value, tokens)
    return _consistent(small, fields, kept)


def _one_of_each_kind(fields, layers):
    """Which layers to keep, so that a hybrid keeps its attention."""
    lists = [x for name, x in fields.items() if "type" in name and isinstance(x, list) and len(x) == layers]
    last = {kinds: i for i, kinds in enumerate(zip(*lists, strict=True))}
    kept = sorted(last.values())[-4:]
    return kept if len(kept) > 1 else list(range(min(layers, 2)))


def _shrink(name, value, tokens):
    if isinstance(value, dict):
        return {key: _shrink(str(key), x, tokens) for key, x in value.items()}
    if re.search(r"(token|pad|eos|bos)_(id|index|idx)s?$", name):
        if isinstance(value, list):
            return [_shrink(name, x, tokens) for x in value]
        is_large = isinstance(value, int) and value > 3
        return tokens.setdefault(value, VOCABULARY - 1 - len(tokens)) if is_large else value
    if name == "mrope_section" and value:
        return [2] * (len(value) - 1) + [HEAD // 2 - 2 * (len(value) - 1)]
    if name == "num_feat_extract_layers":
        return value
    if name == "image_grid_pinpoints":
        return [[IMAGE, IMAGE]]
    if name in ("vision_feature_layer", "vision_feature_layers") and value is not None:
        return -1 if isinstance(value, int) else [-1]
    if name == "num_heads" and isinstance(value, list | tuple):
        return [HEADS] * len(value)
    if value is None and name in UNSET:
        return UNSET[name]
    if name in ("conv_dim", "tdnn_dim"):
        return [8] * len(value)
    if name == "depths":
        return [min(x, 2) for x in value]
    if name in ("image_size", "patch_size") and isinstance(value, list | tuple):
        return [_shrink(name, x, tokens) for x in value]
    if type(value) is int:
        return min(value, next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value))
    return value


def _consistent(small, fields, kept):
    """Repairs the fields that depend on others."""
    if "qk_rope_head_dim" in small and "qk_nope_head_dim" in small:
        small.pop("qk_head_dim", None)
        small.pop("head_dim", None)
    elif small.get("num_key_value_heads") == HEADS and fields["num_key_value_heads"] != fields.get(
        "num_attention_heads"
    ):
        small["num_key_value_heads"] = 1
    for name in ("out_features", "out_indices", "stage_names", "_out_features", "_out_indices"):
        if "depths" not in small:
            small.pop(name, None)
    for name in ("deepstack_visual_indexes", "fullatt_block_indexes", "attn_layer_indices", "cross_attention_layers",
                 "intermediate_layers_indices", "moe_layers", "full_attn_idxs"):  # fmt: skip
        if name in small and (small[name] or name == "attn_layer_indices"):
            small[name] = [len(kept) - 1 if kept else 1]
    if "attn_layer_period" in small:
        small |= {"attn_layer_period": 2, "attn_layer_offset": 1}
    if "depths" in fields:
        small.pop("num_layers", None)
    rope = small.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope and re.search(MULTIMODAL_ROPE, fields["model_type"]):
        rope.setdefault("mrope_section", [3, 3, 2])
    if isinstance(small.get("per_layer_config"), dict):
        special = {int(i): x for i, x in small["per_layer_config"].items()}
        small["per_layer_config"] = {new: special[old] for new, old in enumerate(kept) if old in special}
    if isinstance(rope, dict) and rope.get("partial_rotary_factor") and "qk_rope_head_dim" not in small:
        rope["partial_rotary_factor"] = small["partial_rotary_factor"] = 1.0
    return small | BY_HAND.get(fields["model_type"], {})
