"""Split-KV for a forward step with few tiles of queries, such as a gather's first.

cuDNN gives a tile all of its keys, and Hopper's blocks each take two tiles as they start. If a
transfer then holds some multiprocessors, the longest tiles run one after another. So the queries
are repeated, and each copy sees its own part of the keys, which is again a band.
"""

import itertools

import torch
from torch import Tensor

from ring_kernels.band import Band, visible_pairs

_TILE = 128  # Of queries, each of which counts once for each head, and of keys.
WAVES = 8  # So many tiles for each multiprocessor even out their lengths.
LEAST_KEYS = 4096  # That the average query sees in a part, so that merging costs little.


def count_parts(q: Tensor, band: Band) -> int:
    batch, n, heads, _ = q.shape
    if (most := int(band.memo(visible_pairs)) // (n * LEAST_KEYS)) < 2:
        return 1
    multiprocessors = torch.cuda.get_device_properties(q.device).multi_processor_count
    return max(min(WAVES * multiprocessors * _TILE // (batch * n * heads), most), 1)


def in_parts(band: Band, parts: int) -> Band:
    """The band of `parts` copies of the queries, in the form that `Band.memo` takes."""
    length = -(-band.keys // (parts * _TILE)) * _TILE
    edges = [min(part * length, band.keys) for part in range(parts + 1)]
    copies = [band.ranges.clamp(start, stop) for start, stop in itertools.pairwise(edges)]
    return Band(torch.cat(copies, dim=2), band.keys)
