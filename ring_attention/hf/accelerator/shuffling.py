"""The random state with which a prepared loader starts an epoch, which is rank 0's on all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import broadcast_object_list
from torch import Tensor

_FILE = "ring_loaders.pt"  # In the folder of `save_state`.


@dataclass
class Shuffling:
    """One loader's states: that of the global generator, and those of its own.

    `load_state` restores the global one as it was in the middle of an epoch. That would give
    another order, in which `skip_first_batches` would skip other samples than those already seen.
    """

    latest: dict[str, Tensor] | None = None  # At the start of its latest epoch.
    loaded: dict[str, Tensor] | None = None  # The same, from a checkpoint.

    @contextmanager
    def epoch_start(self, loader: Any, order: Any) -> Iterator[None]:
        """The loader's generators keep the state, and the global one has it within this block."""
        if isinstance(order, SeedableRandomSampler):  # Without a `data_seed`, it took this rank's.
            (order.initial_seed,) = broadcast_object_list([order.initial_seed])
        owners = {"loader": loader, "dataset": loader.dataset, "sampler": order}
        found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
        generators = {name: x for name, x in found.items() if isinstance(x, torch.Generator)}
        own = torch.get_rng_state()
        states = {"global": own} | {name: x.get_state() for name, x in generators.items()}
        if self.loaded and (
            loader.skip_batches or getattr(loader.batch_sampler, "skip_batches", 0)
        ):
            states |= self.loaded
        (states,) = broadcast_object_list([states])
        self.latest, self.loaded = states, None
        for name, generator in generators.items():
            generator.set_state(states[name])
        # Ranks that were seeded alike all move on, and so stay alike.
        with torch.random.fork_rng(devices=[], enabled=not torch.equal(own, states["global"])):
            torch.set_rng_state(states["global"])
            yield


def save(shufflings: list[Shuffling], _models: Any, _weights: Any, folder: str) -> None:
    """A hook of `save_state`, for rank 0."""
    torch.save([x.latest for x in shufflings], Path(folder, _FILE))


def load(shufflings: list[Shuffling], _models: Any, folder: str) -> None:
    """A hook of `load_state`, for rank 0. A stock `Accelerator`'s checkpoint has no such file."""
    if (path := Path(folder, _FILE)).exists():
        # Loaders are matched by the order of their preparation, and some may be prepared later.
        for shuffling, states in zip(shufflings, torch.load(path, weights_only=True), strict=False):
            shuffling.loaded = states
