"""The options of `ring-attention finetune` on which its memory depends."""

from typing import NamedTuple

GIB = 2**30


class Job(NamedTuple):
    """A run's sizes, and how it saves memory."""

    seq_len: int
    ranks: int
    ring_size: int
    rows: int = 1  # Those that a ring takes in one forward pass.
    lora_rank: int | None = None
    save_memory: bool = False
    mlp_tiles: int = 1

    @property
    def tokens(self) -> int:
        """A rank's, in one forward pass."""
        return self.rows * self.seq_len // self.ring_size
