"""`RingAccelerator`'s options: those of its rings, and those of accelerate that it refuses."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from accelerate import Accelerator, DistributedType

from ring_attention.hf.accelerator import deepspeed
from ring_attention.hf.accelerator.rings import tp_size_of
from ring_attention.ring import Ring

# For each option, whether an accelerator uses it. `RingTrainer` refuses these too.
REFUSED: dict[str, Callable[[Accelerator], object]] = {
    "split_batches": lambda accelerator: accelerator.split_batches,
    "dispatch_batches": lambda accelerator: accelerator.dispatch_batches,
    "use_stateful_dataloader": lambda accelerator: accelerator.use_stateful_dataloader,
    "parallelism_config's cp_size or sp_size": lambda accelerator: (
        (config := accelerator.parallelism_config) and config.cp_size * config.sp_size > 1
    ),
    "DeepSpeed beside tensor parallelism": lambda accelerator: (
        deepspeed.is_used(accelerator) and tp_size_of(accelerator) > 1
    ),
    "DeepSpeed's autotp_size": lambda accelerator: (
        deepspeed.size_of(accelerator, "tensor_parallel.autotp_size") > 1
    ),
    "DeepSpeed's autoep_size": lambda accelerator: (
        deepspeed.size_of(accelerator, "expert_parallel.autoep_size") > 1
    ),
    "DeepSpeed's sequence_parallel_size": lambda accelerator: (
        deepspeed.size_of(accelerator, "sequence_parallel_size") > 1
    ),
    "Megatron-LM": lambda accelerator: accelerator.distributed_type == DistributedType.MEGATRON_LM,
}


def refused_options(accelerator: Accelerator) -> list[str]:
    return [name for name, is_used in REFUSED.items() if is_used(accelerator)]


def refuse(user: str, names: list[str]) -> None:
    """Raise if there are any `names`, which are options that the class `user` cannot honour."""
    if names:
        raise ValueError(
            f"{user} does not support {', '.join(names)}. Leave that out, or write the loop "
            "yourself with hf.shard_batch."
        )


def checked_ring_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"ring_options is {options!r}. Pass a dict, such as {{'head_split': 2}}.")
    given = dict(options or {})
    decided = ("seq_len", "group", "cu_seqlens")
    known = [name for name in inspect.signature(Ring).parameters if name not in decided]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"ring_options has {unknown}. Use only {known}.")
    return given
