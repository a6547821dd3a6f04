"""Tied embeddings that transformers' own FSDP cannot train, with or without a ring.

Its `fsdp_size` gives the one weight to two FSDP units. If the rows do not divide among the ranks,
each unit pads them into a copy of its own, and the optimizer updates only one of those.
"""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ring_attention.hf.context import ShardRun
from ring_attention.hf.features.feature import Feature


class UnevenTiedWeights(Feature):
    def applies(self, model: Any) -> bool:
        loaded_with = getattr(model.config, "distributed_config", None)
        if (getattr(loaded_with, "fsdp_size", None) or 1) == 1:
            return False
        weight, head = model.get_input_embeddings().weight, model.get_output_embeddings()
        is_tied = isinstance(weight, DTensor) and getattr(head, "weight", None) is weight
        return is_tied and len(weight) % _row_shards(weight) > 0

    def install(self, model: Any) -> None:
        self.shards = _row_shards(model.get_input_embeddings().weight)

    def check(self, model: Any, run: ShardRun) -> None:
        weight = model.get_input_embeddings().weight
        if torch.is_grad_enabled() and weight.requires_grad:
            raise ValueError(
                f"The tied embeddings have {len(weight)} rows, which do not divide among "
                f"{self.shards} ranks, so transformers' fsdp_size would leave some of them stale. "
                f"Call resize_token_embeddings(pad_to_multiple_of={self.shards}) on a whole copy "
                "of the model, save that, and load it with distributed_config."
            )


def _row_shards(weight: DTensor) -> int:
    by_dimension = zip(weight.device_mesh.shape, weight.placements, strict=True)
    return math.prod(size for size, how in by_dimension if getattr(how, "dim", None) == 0)
