"""Images on a ring: one rank encodes each, and sends its features to the ranks of its tokens."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ring_attention.hf.batch import PER_IMAGE
from ring_attention.hf.context import Stock, current_run, within
from ring_attention.hf.features.feature import Feature
from ring_attention.nn import sum_over_ring
from ring_attention.patching import wrap_method
from ring_attention.ring import Ring

_TYPES = ("gemma3", "gemma4", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


class Images(Feature):
    media = PER_IMAGE

    def applies(self, model: Any) -> bool:
        return model.config.model_type in _TYPES

    def install(self, model: Any) -> None:
        wrap_method(model.base_model, "get_image_features", _encode_once)


@torch.compiler.disable
def _encode_once(model: Any, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """`get_image_features`, for this rank's image tokens alone."""
    run = current_run()
    if run is None:
        return stock(*args, **kwargs)
    # After the pixels may come Qwen's grids or Gemma 4's positions of patches, one for each image.
    ring, pixels, layout = run.ring, args[0], args[1:]
    images = len(layout[0]) if layout else len(pixels)
    own = range(-(-images * ring.rank // ring.size), -(-images * (ring.rank + 1) // ring.size))
    # DDP and FSDP2 need every rank to run the encoder, so one without images encodes a blank.
    inputs = _images(model, pixels, layout, own) if own else _blank(model, pixels, layout)
    encoded = within(None, stock, *inputs, return_dict=True)

    deeper = getattr(encoded, "deepstack_features", None) or []  # Qwen3-VL's, for its first layers.
    kinds = [encoded.pooler_output, *deeper]
    features = torch.stack([_rows(kind) for kind in kinds], 1)
    is_image = run.inputs["input_ids"] == model.config.image_token_id
    arrived = _deliver(features if own else features[:0], is_image, ring).unbind(1)
    encoded.pooler_output, *deeper = map(_shaped_like, arrived, kinds)
    if deeper:
        encoded.deepstack_features = deeper
    return encoded


def _has_grids(model: Any) -> bool:
    """Whether all images' patches lie end to end, and a grid says how many each has."""
    return hasattr(model.config.vision_config, "spatial_merge_size")


def _images(model: Any, pixels: Tensor, layout: tuple[Tensor, ...], own: range) -> list[Tensor]:
    span = patches = slice(own.start, own.stop)
    if _has_grids(model):
        ends = [0, *accumulate(layout[0].prod(1).tolist())]
        patches = slice(ends[own.start], ends[own.stop])
    return [pixels[patches], *(x[span] for x in layout)]


def _blank(model: Any, pixels: Tensor, layout: tuple[Tensor, ...]) -> list[Tensor]:
    if not _has_grids(model):
        return [torch.zeros_like(pixels[:1]), *(x[:1] for x in layout)]
    side = model.config.vision_config.spatial_merge_size
    return [torch.zeros_like(pixels[: side * side]), layout[0].new_tensor([[1, side, side]])]


def _rows(features: Any) -> Tensor:
    """`(tokens, width)`, from one tensor or from one for each image."""
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat(list(features))


def _shaped_like(rows: Tensor, features: Any) -> Any:
    """`rows` as the features of a single image."""
    if not isinstance(features, Tensor):
        return (rows,)
    return rows[None] if features.dim() == 3 else rows


def _deliver(features: Tensor, is_image: Tensor, ring: Ring) -> Tensor:
    """The features of this rank's image tokens. Rank after rank, they fill the batch."""
    owners = ring.unshard(torch.where(is_image, ring.rank, -1)).cpu()
    owners = owners[owners >= 0]
    held = torch.zeros(ring.size, dtype=torch.int64, device=features.device)
    held[ring.rank] = len(features)
    counts = sum_over_ring(held, ring).tolist()
    if sum(counts) != len(owners):
        raise ValueError(
            f"The batch has {len(owners)} image tokens, but its images give {sum(counts)} "
            "features. Pass what the processor gives, and do not truncate within an image."
        )
    by_encoder = owners.split(counts)
    order = by_encoder[ring.rank].argsort(stable=True).to(features.device)
    parcels = (
        features[order].split(by_encoder[ring.rank].bincount(minlength=ring.size).tolist()),
        [(int((part == ring.rank).sum()), *features.shape[1:]) for part in by_encoder],
    )
    compared = {"features": counts}
    (arrived,) = ring.all_to_all(parcels, operation="sharing image features", compared=compared)
    return torch.cat(list(arrived))
