"""Finding out at the start of a run whether all its ranks see one folder."""

import os
import secrets
import time
from pathlib import Path

from ring_attention.launch import World
from ring_attention.transport.errors import name_ranks

_PATIENCE = 5.0  # Seconds for which a network file system may hide a new file.


def check_shared(world: World, folder: Path) -> None:
    """Raise on every rank unless all see what rank 0 writes to `folder`, which must exist there.

    On a disk of each node's own, every save would succeed, and only a resume would fail.
    """
    if world.size == 1:
        return
    probe = folder / world.gather(f".shared-{secrets.token_hex(8)}")[0]
    try:
        with world.together():
            if world.rank == 0:
                _create(probe)
        deadline = time.monotonic() + _PATIENCE
        while not os.path.exists(probe) and time.monotonic() < deadline:
            time.sleep(0.1)
        seen = world.gather(os.path.exists(probe))
    finally:
        if world.rank == 0 and os.path.exists(probe):
            probe.unlink()
    if blind := [rank for rank, sees in enumerate(seen) if not sees]:
        raise ValueError(
            f"What rank 0 writes to '{folder}' does not reach {name_ranks(blind)}, so no "
            "checkpoint there could be resumed. Use a folder on a file system that all nodes share."
        )


def _create(probe: Path) -> None:
    try:
        probe.touch()
    except OSError as error:
        raise ValueError(
            f"'{probe.parent}' cannot be written ({error.strerror}). Use another folder."
        ) from error
