"""The entries of a processor's output that belong to images, video or sound, and not to tokens."""

import io
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Entries = dict[str, Any]  # Those of one kind of media, by their names in a batch.

# FSDP2, DeepSpeed and users cast the floats among a model's keywords, and see neither media on the
# host nor blanks. So a shard with those has this empty tensor, and they follow if it is cast.
DTYPE_PROBE = "media_dtype"
UNCAST = torch.float64

# What an encoder turns into features.
_SIGNALS = {
    "image": """pixel_values pixel_values_images pixel_values_local high_res_pixel_values
        image_pixel_values image_patches""",
    "video": "pixel_values_videos",
    "audio": "input_features input_values audio_input_features",
}
# What says how those are laid out. The names are those of the `get_*_features` methods.
_LAYOUTS = {
    "image": """batch_num_images image_attention_mask image_grid_hw image_grid_thw image_grids
        image_merge_sizes image_num_crops image_position_ids image_sizes image_token_pooling
        num_local_patches pixel_attention_mask pixel_mask spatial_shapes target_sizes""",
    "video": """image_sizes_videos num_frames_per_video second_per_grid_ts target_sizes_videos
        video_compression_mask video_grid_thw video_grids video_merge_sizes video_position_ids
        video_second_per_grid video_token_pooling""",
    "audio": """audio_attention_mask audio_embed_sizes audio_feature_lengths chunk_sample_lengths
        feature_attention_mask input_features_mask input_values_mask padding_mask""",
}
KINDS = tuple(_SIGNALS)
SIGNALS = frozenset(" ".join(_SIGNALS.values()).split())
KIND_OF = {name: kind for kind in KINDS for name in f"{_SIGNALS[kind]} {_LAYOUTS[kind]}".split()}
TOKENS = frozenset(["input_ids", "inputs_embeds"])  # Either holds the places of the features.


def kinds_of(names: Iterable[str]) -> frozenset[str]:
    """The kinds of media in a batch whose entries have these names."""
    return frozenset(KIND_OF[name] for name in SIGNALS.intersection(names))


def media_in(batch: Mapping[str, Any]) -> dict[str, Entries]:
    """The entries of each kind of media that `batch` has."""
    found: dict[str, Entries] = {}
    for name, value in batch.items():
        if name in KIND_OF and value is not None:
            found.setdefault(KIND_OF[name], {})[name] = (
                value.tensor if isinstance(value, OnHost) else value
            )
    return {kind: entries for kind, entries in found.items() if SIGNALS & entries.keys()}


class OnHost:
    """A shard's pixels or sound, whole. The model takes this rank's part of `tensor` to its GPU.

    It is no tensor itself, because DDP, FSDP2 and `Trainer` would move all of one there.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def to(self, *args: Any, **kwargs: Any) -> "OnHost":
        """As `Tensor.to`, but only the dtype changes."""
        return OnHost(self.tensor.to(self.tensor.new_empty(0).to(*args, **kwargs).dtype))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A shard's pixels and sound stay on the host, in a wrapper that has no {name}. Change "
            "them before hf.shard_batch, or use the wrapper's tensor."
        )

    def __repr__(self) -> str:
        return f"OnHost(shape={tuple(self.shape)}, dtype={self.dtype})"


def kept_on_host(batch: Mapping[str, Any]) -> dict[str, OnHost]:
    """Those of the media in `batch` that are large, and that are not on a GPU already."""
    return {
        name: OnHost(x)
        for entries in media_in(batch).values()
        for name, x in entries.items()
        if isinstance(x, Tensor) and x.is_cpu and (name in SIGNALS or x.dim() > 2)
    }


def blank(entries: Entries) -> Entries:
    """Media of the same layout that show nothing, and whose signals take no memory.

    They are ones, since some models take an image of zeros for padding.
    """
    return entries | {
        name: torch.ones((), dtype=x.dtype, device="cpu").expand(x.shape)
        for name, x in entries.items()
        if name in SIGNALS and isinstance(x, Tensor)
    }


def blank_as_text(entries: Entries) -> str:
    """`blank(entries)`, to send to a ring that has no such media."""
    buffer = io.BytesIO()
    torch.save(blank(entries), buffer)
    return zlib.compress(buffer.getvalue(), 1).hex()


def blank_from_text(text: str) -> Entries:
    stored = io.BytesIO(zlib.decompress(bytes.fromhex(text)))
    return torch.load(stored, map_location="cpu", weights_only=True)
