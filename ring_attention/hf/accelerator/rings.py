"""Which ranks form an accelerator's rings, and the groups over which they communicate."""

from typing import Any, NamedTuple

from accelerate import Accelerator
from torch.distributed import ProcessGroup

from ring_attention.groups import Group
from ring_attention.launch import World


class Rings(NamedTuple):
    """The rings, as one rank sees them. In one process, all the groups are `None`."""

    size: int  # The number of ranks over which a sequence is spread.
    number: int  # How many rings there are, and so how many batches at a time.
    own: int  # Which of them this rank is in.
    group: ProcessGroup | None = None  # The ranks over which this rank's sequences are spread.
    batch_group: ProcessGroup | None = None  # All those that need this rank's batch.
    data_group: ProcessGroup | None = None  # This rank, and its like in each other ring, in order.
    loss_group: Group = None  # Those whose gradients are averaged, where `None` is the world.

    def one_of_each(self, of_ranks: list[Any]) -> list[Any]:
        """A value for each ring, out of one for each rank of the world."""
        return of_ranks[:: len(of_ranks) // self.number]


def form_rings(accelerator: Accelerator, ring_size: int | None) -> Rings:
    """Rings of `ring_size` neighbouring ranks, or one of all. All ranks call this together."""
    state = accelerator.state
    world = World(state.device, state.process_index, state.num_processes)
    size = world.size if ring_size is None else ring_size
    if not isinstance(size, int) or size < 1 or world.size % size:
        raise ValueError(
            f"ring_size is {ring_size!r}. Pass a divisor of the number of processes, {world.size}, "
            "and start them with torchrun."
        )
    if (mesh := world.mesh(size)) is None:
        return Rings(size=1, number=1, own=0)
    ring = mesh.get_group("ring")
    return Rings(
        size=size,
        number=world.size // size,
        own=world.rank // size,
        group=ring,
        batch_group=ring,
        data_group=mesh.get_group("data"),
    )
