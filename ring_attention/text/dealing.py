"""Rows into steps, and a step's rows to its rings, so that no ring waits long for another.

Which rows make a step must not depend on the rings, since a run may resume on others. So a step
takes rows of about equal work, which any number of rings can share evenly.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

EMPTY = -1  # A row of padding alone, which fills the step that an epoch leaves short.

_GRADES_A_DOUBLING = 16  # Rows of one grade differ in work by 4.4% at most.


def epoch_steps(work: Sequence[int], batch_size: int, seed: int) -> Tensor:
    """`(steps, batch_size)`: every row once, beside rows of like `work`, and else at random."""
    generator = torch.Generator().manual_seed(seed)
    grades = torch.tensor([int(_GRADES_A_DOUBLING * math.log2(x)) for x in work], device="cpu")
    rows = torch.randperm(len(work), generator=generator, device="cpu")
    rows = rows[grades[rows].argsort(descending=True, stable=True)]
    steps = torch.cat([rows, rows.new_full((-len(rows) % batch_size,), EMPTY)]).view(-1, batch_size)
    return steps[torch.randperm(len(steps), generator=generator, device="cpu")]


def deal(rows: list[int], work: Sequence[int], rings: int, passes: int) -> list[list[list[int]]]:
    """For each ring, its equally many rows in each pass. FSDP keeps the rings in step in each."""
    rows = sorted(rows, key=lambda row: 0 if row == EMPTY else work[row], reverse=True)
    dealt = [[list[int]() for _ in range(passes)] for _ in range(rings)]
    for place, row in enumerate(rows):
        turn, ring = divmod(place, rings)
        # Every other turn goes backwards, so that no ring always gets the most work.
        dealt[-1 - ring if turn % 2 else ring][place * passes // len(rows)].append(row)
    return dealt


@functools.lru_cache(maxsize=2)
def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu")
