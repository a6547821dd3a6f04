"""Random images, video and sound, shaped as each type's processor gives them.

Every kind has three items. The first is the largest, so that ranks part within it if they can.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ring_attention.hf.media.entries import Entries
from ring_attention.hf.verify.tiny_encoders import BINS, PATCH, SIDE

PHI4_TOKENS = {"image": [19, 13, 17], "audio": [4, 2, 3]}  # The placeholders of each item.
_IMAGE_GRIDS = [[1, 4, 6], [1, 2, 4], [1, 4, 2]]  # In frames and patches.
_VIDEO_GRIDS = [[6, 4, 4], [2, 2, 4], [2, 4, 2]]
_SIZES = [[2 * SIDE, 2 * SIDE], [SIDE, 2 * SIDE], [2 * SIDE, SIDE - 2]]


def random_media(model: Any, kind: str) -> Entries:
    return _RECIPES.get((model.config.model_type, kind), _USUAL[kind])(model)


def _takes(model: Any, name: str) -> bool:
    return name in inspect.signature(type(model).forward).parameters


def _pixels(*leading: int, side: int = SIDE) -> Tensor:
    return torch.randn(*leading, 3, side, side)


def _mask(lengths: list[int]) -> Tensor:
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def _patches(model: Any, grids: Tensor) -> Tensor:
    vision = model.config.vision_config
    depth = getattr(vision, "temporal_patch_size", getattr(vision, "patch_temporal", 1))
    patches = torch.randn(int(grids.prod(1).sum()), 3 * depth * PATCH**2)
    as_images = model.config.model_type in ("kimi_k25", "paddleocr_vl")
    return patches.view(-1, 3, PATCH, PATCH) if as_images else patches


def _images(model: Any) -> Entries:
    if _takes(model, "image_grid_thw"):
        grids = torch.tensor(_IMAGE_GRIDS)
        entries = {"pixel_values": _patches(model, grids), "image_grid_thw": grids}
        merged = _takes(model, "image_merge_sizes")
        return entries | ({"image_merge_sizes": torch.tensor([2, 1, 2])} if merged else {})
    if _takes(model, "target_sizes"):
        return _strips("pixel_values", "target_sizes")
    if _takes(model, "image_position_ids") and not _takes(model, "image_grids"):
        return _positioned(model, 3, "pixel_values", "image_position_ids")
    if _takes(model, "image_grids"):
        return _crops(model)
    if _takes(model, "pixel_values_local"):
        # DeepSeek-OCR 2 has queries for 12 by 12 features, of which each takes 4 by 4 patches.
        side = 48 * PATCH if model.config.model_type == "deepseek_ocr2" else SIDE
        local = {"pixel_values_local": _pixels(2, side=side), "num_local_patches": [1, 0, 1]}
        return {"pixel_values": _pixels(3, side=side), **local}
    if _takes(model, "pixel_attention_mask"):
        return _padded_tiles()
    if hasattr(model.config, "image_grid_pinpoints"):
        return {"pixel_values": _pixels(3, 5), "image_sizes": torch.tensor(_SIZES)}
    if _takes(model, "image_sizes") and _has_any_size(model.config):
        return {"pixel_values": _pixels(3), "image_sizes": torch.tensor([[8, 8], [4, 8], [8, 4]])}
    name = "pixel_values_images" if _takes(model, "pixel_values_images") else "pixel_values"
    return {name: _pixels(3)}


def _has_any_size(config: Any) -> bool:
    return config.model_type != "llava" or config.vision_config.model_type == "pixtral"


def _videos(model: Any) -> Entries:
    if _takes(model, "video_grid_thw"):
        grids = torch.tensor(_VIDEO_GRIDS)
        entries = {"pixel_values_videos": _patches(model, grids), "video_grid_thw": grids}
        rates = torch.tensor([1.0, 0.5, 2.0])
        extras = {
            "second_per_grid_ts": rates,
            "video_second_per_grid": rates,
            "video_merge_sizes": torch.tensor([2, 2, 2]),
            "video_compression_mask": torch.arange(int(grids.prod(1).sum()) // 4) % 5 != 3,
        }
        return entries | {name: x for name, x in extras.items() if _takes(model, name)}
    if _takes(model, "target_sizes_videos"):
        return _strips("pixel_values_videos", "target_sizes_videos")
    if _takes(model, "video_position_ids"):
        entries = _positioned(model, 6, "pixel_values_videos", "video_position_ids")
        if _takes(model, "num_frames_per_video"):
            return entries | {"num_frames_per_video": torch.tensor([3, 2, 1])}
        return {name: x.unflatten(0, (3, 2)) for name, x in entries.items()}
    return {"pixel_values_videos": _pixels(4, 2)}  # On three ranks, four videos must be parted.


def _sounds(model: Any) -> Entries:
    if _takes(model, "input_values"):
        name = "padding_mask" if _takes(model, "padding_mask") else "input_values_mask"
        channels = [1] * (name == "padding_mask")
        return {"input_values": torch.randn(3, *channels, 64), name: _mask([64, 37, 50])}
    if _takes(model, "feature_attention_mask"):
        mask = _mask([260, 101, 130])
        return {"input_features": torch.randn(3, BINS, 260), "feature_attention_mask": mask}
    entries = {"input_features": torch.randn(3, BINS, 2 * BINS)}
    if _takes(model, "input_features_mask"):
        entries["input_features_mask"] = _mask([16, 9, 12])
    return entries | ({"padding_mask": _mask([25, 12])} if _takes(model, "padding_mask") else {})


def _strips(pixels: str, sizes: str) -> Entries:
    grids = torch.tensor([[8, 8], [4, 8], [8, 4]])
    return {pixels: torch.randn(1, 3, PATCH, PATCH * int(grids.prod(1).sum())), sizes: grids}


def _positioned(model: Any, count: int, pixels: str, positions: str) -> Entries:
    """Gemma 4's patches. Every second item is half as high, and padded."""
    vision = model.config.vision_config
    side = 2 * vision.pooling_kernel_size if model.config.model_type == "gemma4" else 2
    places = (
        torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1).repeat(count, 1, 1)
    )
    places[1::2, side**2 // 2 :] = -1
    width = 3 * getattr(vision, "model_patch_size", PATCH) ** 2
    return {pixels: torch.rand(count, side**2, width), positions: places}


def _crops(model: Any) -> Entries:
    crops, patches = torch.tensor([3, 2, 2]), (SIDE // PATCH) ** 2
    sides = torch.tensor([[2, 2, 2, 3], [1, 2, 2, 1], [2, 1, 1, 2]])
    entries = {
        "pixel_values": torch.randn(int(crops.sum()), patches, 3 * PATCH**2),
        "image_token_pooling": torch.randint(2 * patches, (18, 4)),
        "image_grids": sides,
        "image_num_crops": crops,
    }
    if _takes(model, "image_position_ids"):
        entries["image_position_ids"] = torch.randint(8, (int(crops.sum()), patches, 3))
    return entries


def _padded_tiles() -> Entries:
    real = torch.tensor([[1, 1, 1], [1, 0, 0], [1, 1, 0]])
    mask = real[..., None, None].repeat(1, 1, SIDE, SIDE)
    mask[0, 1, SIDE // 2 :] = 0
    return {"pixel_values": _pixels(3, 3) * mask[:, :, None], "pixel_attention_mask": mask.bool()}


def _spectrograms(model: Any, scale: float = 1) -> Entries:
    """`(clips, frames, bins)`, as conformers take them."""
    return {
        "input_features": scale * torch.randn(3, 32, BINS),
        "input_features_mask": _mask([32, 9, 21]) > 0,
    }


_USUAL = {"image": _images, "video": _videos, "audio": _sounds}
_RECIPES: dict[tuple[str, str], Callable[[Any], Entries]] = {
    ("aria", "image"): lambda _: {
        "pixel_values": _pixels(3),
        "pixel_mask": torch.ones(3, SIDE, SIDE) > 0,
    },
    ("deepseek_vl_hybrid", "image"): lambda _: {
        "pixel_values": _pixels(3),
        "high_res_pixel_values": _pixels(3),
    },
    ("dots3_note", "audio"): lambda _: {
        "input_features": torch.randn(3, BINS, 32),
        "chunk_sample_lengths": torch.tensor([64, 21, 40]),
    },
    ("fuyu", "image"): lambda model: {
        "image_patches" if _takes(model, "image_patches") else "pixel_values": torch.randn(
            3, 4, 3 * PATCH**2
        )
    },
    ("fast_vlm", "image"): lambda _: {"pixel_values": _pixels(3, side=64)},
    ("gemma3n", "image"): lambda _: {"pixel_values": _pixels(3, side=32)},
    ("qwen3_asr", "audio"): lambda _: {
        "input_features": torch.randn(3, BINS, 200),
        "input_features_mask": _mask([200, 37, 130]),
    },
    ("gemma3n", "audio"): _spectrograms,
    ("gemma4", "audio"): _spectrograms,
    ("gemma4_unified", "audio"): _spectrograms,
    ("nemotron_h_omni", "audio"): lambda model: _spectrograms(model, 30),
    ("granite_docling", "image"): lambda _: {
        "pixel_values": _pixels(3, 2),
        "pixel_attention_mask": _mask([2, 1, 2]) > 0,
    },
    ("lfm2_vl", "image"): lambda _: {
        "pixel_values": torch.randn(3, 24, 3 * PATCH**2),
        "spatial_shapes": torch.tensor(_IMAGE_GRIDS)[:, 1:],
        "pixel_attention_mask": _mask([24, 8, 8]),
    },
    ("llava_onevision", "image"): lambda _: {
        "pixel_values": _pixels(6, 5),
        "image_sizes": torch.tensor(_SIZES * 2),
        "batch_num_images": torch.tensor([5, 1]),
    },
    ("nemotron_h_omni", "image"): lambda _: {
        "pixel_values": torch.randn(40, 3 * PATCH**2),
        "image_grid_hw": torch.tensor(_IMAGE_GRIDS)[:, 1:],
    },
    ("nemotron_h_omni", "video"): lambda _: {
        "pixel_values_videos": torch.randn(4, 2, 6, SIDE, SIDE)
    },
    ("phi4_multimodal", "image"): lambda _: {
        "image_pixel_values": _pixels(3, 3),
        "image_sizes": torch.tensor([[2 * SIDE, SIDE], [SIDE, SIDE], [SIDE, 2 * SIDE]]),
        "image_attention_mask": torch.ones(3, 3, SIDE // PATCH, SIDE // PATCH),
    },
    ("phi4_multimodal", "audio"): lambda _: {
        "audio_input_features": torch.randn(3, 32, BINS),
        "audio_embed_sizes": torch.tensor(PHI4_TOKENS["audio"]),
    },
    ("perception_lm", "image"): lambda _: {"pixel_values": _pixels(3, 2)},
}
