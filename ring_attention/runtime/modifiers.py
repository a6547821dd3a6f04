"""Dropout and ALiBi: a call's seed, and where each launch's tokens lie in the whole sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks import WindowMask
from ring_attention.planning.program import Region
from ring_attention.planning.shards import Shards
from ring_attention.planning.steps import OwnedKeys, Step
from ring_kernels.contract import Block, Positions
from ring_kernels.tables import DeviceTable


class Places:
    """The positions of the launches of a plan's `steps`, for the queries of shard `rank`.

    Steps share their bands but not their keys, so these tables hold every key that a rank reads.
    """

    def __init__(
        self, steps: Sequence[Step], keywords: WindowMask, queries: Shards, keys: Shards, rank: int
    ) -> None:
        own = queries[rank]
        self._queries, self._aligned = DeviceTable(own), DeviceTable(keywords.diagonal(own))
        self._cuts = [
            [OwnedKeys(rank, range(keys.counts[rank]))],
            *(step.cuts for step in steps[1:]),
        ]
        self._keys = keys
        self._found: dict[tuple[int, range], Positions] = {}
        self.nbytes = 4 * (sum(step.keys for step in steps) + len(own) * (1 + keywords.rows))

    def of_launch(self, step: int, keys: Region | range) -> Positions:
        """The positions of a launch on `keys`, which count from the first of the step's block."""
        span = keys if isinstance(keys, range) else range(keys.first, keys.first + keys.rows)
        if (step, span) not in self._found:
            block = torch.cat([self._keys.positions(*cut) for cut in self._cuts[step]])
            table = DeviceTable(block[span.start : span.stop])
            self._found[step, span] = Positions(self._queries, table, self._aligned)
        return self._found[step, span]


class Modifying(NamedTuple):
    """What a call with dropout or ALiBi adds to each block. Only `places` outlives the call."""

    places: Places
    seed: Tensor | None = None
    alibi_slopes: Tensor | None = None
    first_head: int = 0

    def apply(self, block: Block, step: int, keys: Region | range) -> Block:
        """`block`, as the launch on `keys` of `step` gets it."""
        return block._replace(
            positions=self.places.of_launch(step, keys),
            seed=self.seed,
            alibi_slopes=self.alibi_slopes,
            first_head=self.first_head,
        )


def snapshot_seed(seed: Tensor) -> Tensor:
    """`seed` as a `(1,)` tensor that keeps its value if the caller advances `seed`."""
    if torch.compiler.is_compiling():
        return torch.ops.ring_attention.copy_seed(seed)
    return _copy_seed(seed)


def _copy_seed(seed: Tensor) -> Tensor:
    return seed.reshape(1).clone()


# Inductor would drop a plain copy, and the backward pass would then read the caller's tensor.
_library = torch.library.Library("ring_attention", "FRAGMENT")
_library.define("copy_seed(Tensor seed) -> Tensor")
_library.impl("copy_seed", _copy_seed, "CompositeExplicitAutograd")
