"""Dropout and ALiBi: a call's seed, and where each launch's tokens lie in the whole sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.masks import WindowMask
from ring_attention.planning.plan import PlannedBlock
from ring_attention.planning.program import Launch
from ring_attention.planning.shards import Shards
from ring_kernels.contract import Block, Positions
from ring_kernels.tables import DeviceTable


class Places:
    """The positions of the launches on a plan's `blocks`, for the queries at the positions `own`.

    Blocks share their bands but not their keys, so these tables hold every key that a rank reads.
    """

    def __init__(
        self, blocks: Sequence[PlannedBlock], keywords: WindowMask, own: Tensor, keys: Shards
    ) -> None:
        self._queries, self._aligned = DeviceTable(own), DeviceTable(keywords.diagonal(own))
        self._blocks, self._keys = blocks, keys
        self._found: dict[tuple[int, range], Positions] = {}
        self.nbytes = 4 * (sum(block.keys for block in blocks) + len(own) * (1 + keywords.rows))

    def of_launch(self, launch: Launch) -> Positions:
        keys, cuts = launch.keys, self._blocks[launch.block].cuts
        span = keys if isinstance(keys, range) else range(keys.first, keys.first + keys.rows)
        if (launch.block, span) not in self._found:
            if isinstance(keys, range):
                positions = self._keys.positions(cuts[0].owner, keys)
            else:
                block = torch.cat([self._keys.positions(*x) for x in cuts])
                block = block.sort().values if self._keys.interleaved else block
                positions = block[span.start : span.stop]
            table = DeviceTable(positions)
            self._found[launch.block, span] = Positions(self._queries, table, self._aligned)
        return self._found[launch.block, span]


class Modifying(NamedTuple):
    """What a call with dropout or ALiBi adds to each block. Only `places` outlives the call."""

    places: Places
    seed: Tensor | None = None
    alibi_slopes: Tensor | None = None
    first_head: int = 0

    def apply(self, block: Block, launch: Launch) -> Block:
        """`block`, as `launch` gets it."""
        return block._replace(
            positions=self.places.of_launch(launch),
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
