"""Small multimodal models whose encoders run too, on a few pixels and samples of sound."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ring_attention.hf.verify.tiny_models import random_model, shrunk

SIDE = 8  # Of an image or a tile, in pixels.
PATCH = 2
BINS = 8  # Of a spectrogram.
TEXT = range(24, 48)  # Below these ids are those that mark media, and above them codes of pixels.

# Each setting that the model or an encoder has, under any of these names, takes this value.
_SIZES = {
    32: """alignment_intermediate_size downsample_hidden_size mlp_dim mm_embed_dim output_channels
        output_dim output_proj_dims projection_hidden_size projector_input_dim projector_output_dim
        text_hidden_size vision_hidden_size vision_output_dim""",
    16: "num_position_embeddings num_patches",
    8: """image_size max_img_size crop_size resolution window_size num_mel_bins audio_embed_dim
        input_feat_size max_source_positions position_embedding_size mm_posemb_size pos_emb_height
        pos_emb_width num_embeddings codebook_size""",
    4: "mm_tokens_per_image",
    2: "patch_size pooling_kernel_size scale_factor encoder_layers conf_num_hidden_layers",
    1: "num_res_blocks resampler_depth",
    0: "insert_layer_id",
}
_SETTINGS: dict[str, Any] = {
    **{name: size for size, names in _SIZES.items() for name in names.split()},
    "channel_multiplier": [1, 1],
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [0],
    "global_attn_indexes": [1],
    "image_grid_pinpoints": [[SIDE, 2 * SIDE], [2 * SIDE, SIDE], [2 * SIDE, 2 * SIDE]],
    "visual_indicator_token_ids": list(range(19, 24)),
}
_CODES = range(8)
# What the table above gets wrong for some types.
_CORRECTIONS: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 3}},
    "chameleon": {
        "vocabulary_map": {"<image>": 2} | {f"IMGIMG{i}Z": TEXT.stop + i for i in _CODES},
        "image_token_id": 2,
    },
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [32, 32], "global_attn_indexes": []},
    "dots3_note_audio_encoder": {"feature_size": BINS, "hop_length": 2, "conv_output_size": 32},
    "emu3": {
        "vocabulary_map": {"<image>": 2, "<|extra_200|>": 3}
        | {f"<|visual token {i:06}|>": TEXT.stop + i for i in _CODES},
        "image_token_id": 2,
    },
    "fast_vlm": {
        "vision_config": {
            "model_type": "timm_wrapper",
            "architecture": "test_convnext",
            "hidden_size": 64,
        }
    },
    "gemma3n": {"vision_soft_tokens_per_image": 1, "audio_soft_tokens_per_image": 4},
    "gemma3n_audio": {"sscp_conv_channel_size": [8, 4], "vocab_offset": 56, "vocab_size": 8},
    "gemma3n_vision": {
        "architecture": "test_convnext",
        "hidden_size": 64,
        "vocab_offset": 48,
        "vocab_size": 8,
    },
    "gemma4_audio": {"subsampling_conv_channels": [BINS, 4]},
    "glmasr_encoder": {"intermediate_size": 128},
    "granite4_vision": {"downsample_rate": "1/2", "spatial_target_layers": [1]},
    "blip_2_qformer": {"hidden_size": 64, "encoder_hidden_size": 64},
    "hunyuan_vl_vision": {"max_image_size": 2 * SIDE},
    "hy_v4_vl_vision": {"max_image_size": 2 * SIDE},
    "idefics2_perceiver": {
        "resampler_n_latents": 3,
        "resampler_n_heads": 4,
        "resampler_head_dim": 8,
    },
    "kimi_k25_vision": {"pos_emb_time": 8},
    "llama4_vision_model": {"intermediate_size": 128},
    "molmo3": {"subpatch_hidden_size": 32, "point_query_dims": [8, 8, 8]},
    "muse_glimmer": {"out_hidden_size": 128},
    "muse_spark": {"out_hidden_size": 128},
    "muse_spark_audio": {"patch_sizes": [2, 2, 2, 2]},
    "omniasr_audio": {"conv_dim": [8, 8], "conv_kernel": [4, 3], "conv_stride": [3, 2]},
    "parakeet_encoder": {
        "subsampling_conv_channels": 8,
        "projection_hidden_size": 32,
        "projection_bias": False,
    },
    "phi4_multimodal_audio": {
        "num_blocks": 1,
        "input_size": BINS,
        "nemo_final_size": 1,
        **dict.fromkeys(
            ("ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"), 32
        ),
    },
    "qwen2_5_omni_audio_encoder": {"max_source_positions": 100},
    "qwen3_omni_moe_audio_encoder": {"max_source_positions": 16},
    "timm_wrapper": {"model_args": {"embed_dim": 32, "img_size": SIDE, "patch_size": PATCH}},
    "vibevoice_acoustic_tokenizer_encoder": {
        "downsampling_ratios": [2, 4],
        "depths": [1, 1, 1],
        "vae_std": 0.0,
    },
    "vipllava": {"vision_feature_layer": [-2, -1]},
    "voxtral_encoder": {"intermediate_size": 128},
    "wavtokenizer_encoder": {"upsampling_ratios": [2, 4], "num_filters": 4},
}


def tiny_multimodal_model(config: PreTrainedConfig) -> PreTrainedModel:
    """`tiny_model`, with small patches, and an id of its own for each kind of placeholder."""
    settings = _for_media(shrunk(config), itertools.count(2))
    model = random_model(type(config).from_dict(settings))
    for name, buffer in model.named_buffers():
        if name.endswith("codebook.embed"):  # It starts as zeros, which give all sounds one code.
            buffer.normal_(generator=torch.Generator().manual_seed(0))
    for part in model.modules():
        # Gemma 4 does not scale its scores. As drawn, they would magnify rounding past the limit.
        if getattr(part, "scaling", None) == 1 and hasattr(part, "q_norm"):
            part.get_parameter("q_norm.weight").detach().mul_(0.3)
    return model


def _for_media(settings: dict[str, Any], ids: Iterator[int]) -> dict[str, Any]:
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            settings[name] = value if name == "text_config" else _for_media(value, ids)
        elif name in _SETTINGS and value is not None:
            is_pair = isinstance(value, list | tuple) and isinstance(_SETTINGS[name], int)
            settings[name] = [_SETTINGS[name]] * len(value) if is_pair else _SETTINGS[name]
        elif name.endswith(("_id", "_token_index")) and not name.startswith(("pad", "bos", "eos")):
            settings[name] = next(ids) if "_pad" not in name else value
    return settings | _CORRECTIONS.get(settings["model_type"], {})
