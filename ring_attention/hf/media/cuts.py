"""Ways to cut media into units that an encoder may see apart, and the deal of those to ranks.

A cut gets the entries of one kind of media and the model's configuration. It returns `None` for
entries that it cannot cut, which every rank then encodes whole.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ring_attention.hf.media.entries import SIGNALS, Entries

# In a transformer of width 1,152, as most encoders of images are, attention over this many patches
# costs as much as all the products with weights.
_PATCHES_THAT_DOUBLE_THE_COST = 7000


class Units(NamedTuple):
    """Media as a row of units. Their features, end to end, are those of the whole."""

    costs: Sequence[float]
    take: Callable[[int, int], Entries]  # The entries for the units from a start to a stop.
    # From the number of all units' features, flags on those that the whole has too. By default all.
    kept: Callable[[int], Tensor] | None = None


Cut = Callable[[Entries, Any], Units | None]


def deal(costs: Sequence[float], ranks: int) -> list[range]:
    """A run of units for each rank. None has more than its share of the cost and one unit."""
    total, counts = sum(costs) or 1, [0] * ranks
    for cost, end in zip(costs, accumulate(costs), strict=True):
        counts[min(int((end - cost / 2) / total * ranks), ranks - 1)] += 1
    return [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]


def whole(entries: Entries, config: Any) -> None:
    """For an encoder whose units are not known to be independent."""


def items(entries: Entries, config: Any) -> Units | None:
    """Along the first axis of every entry: images, tiles, videos or clips of sound."""
    return _units(entries, [1] * len(_signal(entries)))


def chunks(entries: Entries, config: Any) -> Units | None:
    """`items` of 30 seconds, beside a mask over whole recordings that the encoder does not read."""
    unread = {name: x[:1] for name, x in entries.items() if name == "padding_mask"}
    units = items({name: x for name, x in entries.items() if name not in unread}, config)
    return units and Units(units.costs, lambda start, stop: units.take(start, stop) | unread)


def sized_images(entries: Entries, config: Any) -> Units | None:
    """`items` of which the encoder sees only as much as `image_sizes` says, as Pixtral's does."""
    if "image_sizes" not in entries:
        return items(entries, config)
    patches = torch.as_tensor(entries["image_sizes"]).prod(1) / config.vision_config.patch_size**2
    return _units(entries, _costs(patches.tolist()))


def clips(entries: Entries, config: Any) -> Units | None:
    """`items` of sound of which the encoder sees only as much as their mask says."""
    mask = entries.get("feature_attention_mask")
    return None if mask is None else _units(entries, mask.sum(1).tolist())


def clips_of_full_chunks(entries: Entries, config: Any) -> Units | None:
    """Qwen3-Omni pads chunks of sound to the longest in the call, and convolves over the padding.

    So a clip that fills no chunk has other features alone than beside a longer one.
    """
    units = clips(entries, config)
    return units if units and min(units.costs) >= 2 * config.audio_config.n_window else None


def grids(entries: Entries, config: Any) -> Units | None:
    """Images or videos whose patches lie end to end, with a grid that says how many each has."""
    if (name := _grid_name(entries)) is None:
        return None
    patches = entries[name].prod(1).tolist()
    return _units(entries, _costs(patches), dict.fromkeys(SIGNALS, patches))


def grid_frames(entries: Entries, config: Any) -> Units | None:
    """The frames of such videos, or as many of them at a time as the model merges."""
    if "video_grid_thw" not in entries:
        return None
    step = getattr(config.vision_config, "temporal_merge_size", 1)
    grid = entries["video_grid_thw"].cpu()
    if (grid[:, 0] % step).any():
        return None
    video = torch.arange(len(grid), device="cpu").repeat_interleave(grid[:, 0] // step)
    patches = (step * grid[video, 1:].prod(1)).tolist()
    pixels = {"pixel_values_videos": entries["pixel_values_videos"]}
    units = _units(pixels, _costs(patches), dict.fromkeys(SIGNALS, patches))
    if units is None:
        return None

    def take(start: int, stop: int) -> Entries:
        videos, counts = video[start:stop].unique_consecutive(return_counts=True)
        own = {name: x[videos] for name, x in entries.items() if name == "video_merge_sizes"}
        own["video_grid_thw"] = torch.cat([step * counts[:, None], grid[videos, 1:]], 1)
        return units.take(start, stop) | own

    return Units(units.costs, take)


def frames(entries: Entries, config: Any) -> Units | None:
    """Videos as `(videos, frames, ...)`, of which each frame becomes a video of its own."""
    pixels = _signal(entries)
    if pixels.dim() < 5:
        return None
    return items({name: pixels.flatten(0, 1)[:, None] for name in SIGNALS & entries.keys()}, config)


def frames_before_a_newline(entries: Entries, config: Any) -> Units | None:
    """`frames`, for LLaVA-OneVision, which ends each video with one more feature."""
    if (units := frames(entries, config)) is None:
        return None
    videos, length = _signal(entries).shape[:2]

    def kept(features: int) -> Tensor:
        flags = torch.ones(videos, length, features // (videos * length), device="cpu").bool()
        flags[:, :-1, -1] = False
        return flags.flatten()

    return units._replace(kept=kept)


def positioned_frames(entries: Entries, config: Any) -> Units | None:
    """Gemma 4's frames of patches. transformers 5.17 has an axis of videos before them."""
    pixels = entries["pixel_values_videos"]
    if pixels.dim() == 4:
        return items({name: x.flatten(0, 1)[:, None] for name, x in entries.items()}, config)
    one_each = torch.ones(len(pixels), dtype=torch.int64, device="cpu")
    return items(entries | {"num_frames_per_video": one_each}, config)


def padded_tiles(entries: Entries, config: Any) -> Units | None:
    """Idefics' `(rows, tiles, ...)`, in which a tile of zeros is padding."""
    tiles = {name: x.flatten(0, 1) for name, x in entries.items()}
    real = _signal(tiles).flatten(1).any(1).nonzero().flatten().cpu()

    def take(start: int, stop: int) -> Entries:
        return {name: x[real[start:stop]][None] for name, x in tiles.items()}

    return Units([1] * len(real), take) if len(real) else None


def images_of_samples(entries: Entries, config: Any) -> Units | None:
    """LLaVA-OneVision tiles an image only if it is its sample's one, so others go in pairs."""
    if "batch_num_images" not in entries:
        return items(entries, config)
    groups = []
    for count in filter(None, map(int, entries["batch_num_images"])):
        groups += [count] if count < 4 else [2] * (count // 2 - 1) + [2 + count % 2]
    costs = [_signal(entries).shape[1] if count == 1 else count for count in groups]
    lengths = {"pixel_values": groups, "image_sizes": groups}
    return _units(entries | {"batch_num_images": groups}, costs, lengths)


def images_with_crops(entries: Entries, config: Any) -> Units | None:
    """Molmo's images, each of several crops and with a table of the patches that it pools."""
    if "image_num_crops" not in entries:
        return None
    crops, sides = entries["image_num_crops"].tolist(), entries["image_grids"]
    tokens = (sides[:, 0] * sides[:, 1] + sides[:, 2] * sides[:, 3]).tolist()
    lengths = {"pixel_values": crops, "image_position_ids": crops, "image_token_pooling": tokens}
    return _units(entries, crops, lengths)


def strips(entries: Entries, config: Any) -> Units | None:
    """MiniCPM's slices or frames, whose patches lie side by side along the last axis."""
    name = next((name for name in entries if name.startswith("target_sizes")), None)
    (signal,), pixels = SIGNALS & entries.keys(), _signal(entries)
    if name is None or len(pixels) != 1:
        return None
    patches = entries[name].prod(1).tolist()
    widths = {signal: [count * pixels.shape[2] for count in patches]}
    units = _units({signal: pixels.movedim(-1, 0), name: entries[name]}, _costs(patches), widths)
    if units is None:
        return None

    def take(start: int, stop: int) -> Entries:
        own = units.take(start, stop)
        return own | {signal: own[signal].movedim(0, -1)}

    return Units(units.costs, take)


def _units(
    entries: Entries, costs: Sequence[float], lengths: Mapping[str, Sequence[int]] | None = None
) -> Units | None:
    """Each unit has one row of each entry, or as many as `lengths` says for it."""
    ends = {name: [0, *accumulate((lengths or {}).get(name, [1] * len(costs)))] for name in entries}
    if not costs or any(len(x) != ends[name][-1] for name, x in entries.items()):
        return None

    def take(start: int, stop: int) -> Entries:
        return {name: x[ends[name][start] : ends[name][stop]] for name, x in entries.items()}

    return Units(costs, take)


def _signal(entries: Entries) -> Tensor:
    return entries[min(SIGNALS & entries.keys())]


def _grid_name(entries: Entries) -> str | None:
    return next((name for name in entries if name.endswith(("_grid_thw", "_grid_hw"))), None)


def _costs(patches: Sequence[float]) -> list[float]:
    return [count * (1 + count / _PATCHES_THAT_DOUBLE_THE_COST) for count in patches]
