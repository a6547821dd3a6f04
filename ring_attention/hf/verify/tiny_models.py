"""Small random models of any of transformers' architectures, to compare with and without a ring."""

import copy
import re
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from ring_attention.hf.verify.tiny_sparse import shrink_sparse

VOCABULARY = 64
_MOST_WEIGHTS = 30_000_000

# Each setting that a configuration has, under any of these names, takes this value.
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    48: """intermediate_size ffn_dim n_inner d_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size block_ff_dim dff""",
    32: """hidden_size d_model n_embd embedding_size word_embed_proj_dim embed_dim emb_dim lru_width
        out_hidden_size projector_hidden_size base_channels latent_channels
        projection_dim image_token_embed_dim""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank
        moe_hidden_size global_head_dim mamba_d_head mamba_head_dim""",
    8: """head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim swa_head_dim kv_channels
        linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input
        state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size""",
    6: "attention_chunk_size local_attention",
    5: "sliding_window sliding_window_size",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads
        mamba_n_heads mamba_num_heads num_experts num_local_experts n_routed_experts
        moe_num_experts time_step_rank mamba_dt_rank rotary_dim""",
    2: """num_key_value_heads swa_num_key_value_heads num_global_key_value_heads
        linear_num_key_heads num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts
        n_groups mamba_n_groups""",
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers",
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
_BY_LAYER = re.compile("layer|limit_list|sparsity")  # Lists with an entry for each layer.
_THREE_AXES = re.compile("qwen2_vl|qwen2_5_|glm4v|glm_ocr|paddleocr_vl")  # By default.
_RATES = ("dropout", "pdrop", "layerdrop", "jitter", "drop_path")

_ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_hidden_size": 64,
    "attention_head_dim": 16,
}
# What the table above gets wrong for some types.
_CORRECTIONS: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": 48, "audio_token_offset": 56},
    "apertus1p5_vision_tokenizer": {"codebook_size": 8},
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "clip_vision_model": {"hidden_size": 64},  # Granite 4 Vision makes a head for each 64.
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4},
    },
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32},
    "dots3_note_text": {
        "head_dim": 16,
        **dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads"), 2),
        **dict.fromkeys(("swa_qk_nope_head_dim", "swa_v_head_dim"), 8),
        **dict.fromkeys(("swa_q_lora_rank", "swa_kv_lora_rank", "swa_head_dim"), 16),
        "shared_experts_intermediate_size": 16,
    },
    "dots3_note_vision_encoder": {"adapter_in_dim": 32, "adapter_out_dim": 32},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": [
            "sliding_attention",
            "mlp",
            "full_attention",
            "mlp",
            "full_attention",
            "mlp",
        ],
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
        "initializer_range": 0.5,  # Some weights are divided by it, and so are their perturbations.
    },
    "ernie4_5_vl_moe_text": {
        "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]},
        "moe_intermediate_size": [16, 16],
    },
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_audio": {"vocab_offset": VOCABULARY},
    "gemma3n_vision": {"vocab_offset": VOCABULARY, "architecture": "test_resnet"},
    "gemma3n_text": {"intermediate_size": 48, "laurel_rank": 8},
    "granite_speech_encoder": {"hidden_dim": 32},
    "granite_speech_plus_encoder": {"hidden_dim": 32},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"head_dim": 16},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [8] * 4},
    "timm_wrapper": {"architecture": "test_vit", "model_args": {"embed_dim": 32}},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "wavtokenizer_encoder": {"codebook_size": 8, "codebook_dim": 32},
    "zamba": _ZAMBA,
    "zamba2": {**_ZAMBA, "mamba_headdim": 8, "hybrid_layer_ids": [1, 2], "kv_channels": 8},
}


def tiny_model(config: PreTrainedConfig) -> PreTrainedModel:
    """A small model with the kinds of layer that `config` has, eager attention and no dropout.

    It is the same on every call. All its weights are perturbed, since a branch whose weights start
    at zero would hide its faults.
    """
    return random_model(type(config).from_dict(shrunk(config)))


def random_model(small: PreTrainedConfig) -> PreTrainedModel:
    """`tiny_model`, for a configuration that is small already."""
    weights = skeleton(small).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"A small {small.model_type} still has {weights:,} weights.")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = _build(small)
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.add_(0.1 * torch.randn_like(weight))
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):  # Each id's experts in DeepSeek V4, which start as zeros.
                table.copy_(torch.arange(table.numel()).view_as(table) % 3)
    return model


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model at its true size, without memory for its weights."""
    with torch.device("meta"):
        return _build(copy.deepcopy(config))


def _build(config: PreTrainedConfig) -> PreTrainedModel:
    causal = transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    media = transformers.AutoModelForMultimodalLM, transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    masked = transformers.AutoModelForMaskedLM, transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder = not getattr(config, "is_decoder", False)
    for auto, mapping in [media, *[masked] * is_encoder, causal]:
        if type(config) in mapping:
            return auto.from_config(config, attn_implementation="eager", dtype=torch.float32)
    raise ValueError(f"transformers has no language model of type {config.model_type!r}.")


def shrunk(config: PreTrainedConfig) -> dict[str, Any]:
    """The settings of `tiny_model(config)`."""
    settings = config.to_dict()
    given = dict(settings)
    for size, names in _SIZES.items():
        settings |= {name: size for name in names.split() if _is_size(given.get(name))}
    for name, value in given.items():
        part = vars(config).get(name)
        if isinstance(part, PreTrainedConfig):
            settings[name] = shrunk(part)
        elif isinstance(value, float) and any(word in name for word in _RATES):
            settings[name] = 0.0
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = 0 if name.startswith("pad") else 1
    if given.get("num_key_value_heads") == given.get("num_attention_heads", 0):
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "qk_rope_head_dim" in given:  # Latent attention has as many heads for K and V as for Q.
        settings["num_key_value_heads"] = settings.get("num_attention_heads")
        settings.pop("qk_head_dim", None)
        if given.get("head_dim", 0) == given.get("qk_head_dim"):
            settings["head_dim"] = settings["qk_nope_head_dim"] + settings["qk_rope_head_dim"]
    settings.pop("quantization_config", None)
    settings.pop("kv_source_layers", None)  # Its entries are indices, and no kinds of layer.
    _keep_few_layers(settings)
    shrink_sparse(settings, given)
    _shrink_rotary(settings)
    return settings | _CORRECTIONS.get(config.model_type, {})


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


def _keep_few_layers(settings: dict[str, Any]) -> None:
    """Keep the first layer of each kind, and the last layer."""
    depths = [name for name in _DEPTHS if _is_size(settings.get(name))]
    described = settings.get("layer_types") or settings.get("layers_block_type") or ()
    depth = settings[depths[0]] if depths else len(described)
    lists = [
        name
        for name, x in settings.items()
        if isinstance(x, list) and len(x) == depth and "ind" not in name and _BY_LAYER.search(name)
    ]
    kinds = [tuple(str(settings[name][i]) for name in lists) for i in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds} | {depth - 1}) if depth else []
    kept = kept if len(kept) <= 6 else kept[:4] + kept[-2:]
    settings |= {name: [settings[name][i] for i in kept] for name in lists}
    settings |= dict.fromkeys(depths, len(kept))
    if settings.get("num_kv_shared_layers"):  # One more layer like the last reads its K and V.
        settings |= {name: [*settings[name], settings[name][-1]] for name in lists}
        settings |= dict.fromkeys(depths, len(kept) + 1) | {"num_kv_shared_layers": 1}
    if isinstance(settings.get("per_layer_config"), dict):
        del settings["per_layer_config"]


def _shrink_rotary(settings: dict[str, Any]) -> None:
    """Fit the rotary parameters to small heads, and let short sequences count as long."""
    rope = settings.get("rope_parameters") or {}
    for parameters in (rope, *rope.values()):
        if not isinstance(parameters, dict):
            continue
        if parameters.get("partial_rotary_factor", 1) < 1:
            parameters["partial_rotary_factor"] = 0.5
            if "partial_rotary_factor" in settings:
                settings["partial_rotary_factor"] = 0.5
        pairs = int(4 * parameters.get("partial_rotary_factor", 1))
        has_axes = _THREE_AXES.match(settings.get("model_type", "")) and "rope_type" in parameters
        if has_axes or "mrope_section" in parameters:
            parameters["mrope_section"] = [pairs - 2, 1, 1]
        if parameters.get("rope_type") == "dynamic":
            settings["max_position_embeddings"] = 16
        if parameters.get("rope_type") == "longrope":
            parameters |= {
                name: parameters[name][-pairs:] for name in ("short_factor", "long_factor")
            }
            parameters["original_max_position_embeddings"] = 16
            settings["original_max_position_embeddings"] = 16
