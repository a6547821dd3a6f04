"""What DeepSpeed needs on rings. Its ZeRO averages over all ranks, as DDP does, which is right."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.utils.deepspeed import DummyScheduler


def is_used(accelerator: Accelerator) -> bool:
    return accelerator.distributed_type == DistributedType.DEEPSPEED


def size_of(accelerator: Accelerator, key: str) -> int:
    """The number of ranks that DeepSpeed's configuration has under a dotted `key`, or else 1."""
    return (is_used(accelerator) and accelerator.deepspeed_plugin.get_value(key)) or 1


def check_can_train(trainer: Any) -> None:
    """For an evaluation on its own, `Trainer` drops the optimizer from DeepSpeed's settings."""
    if trainer.deepspeed is not None and trainer.optimizer is None:
        raise ValueError(
            "An evaluation has set DeepSpeed up for inference, so this trainer cannot train. To "
            "evaluate before training, pass eval_on_start=True to TrainingArguments."
        )


@contextmanager
def schedules_by_ring(objects: Iterable[Any], ring_size: int) -> Iterator[None]:
    """accelerate divides a `DummyScheduler`'s steps by the number of ranks, within this block."""
    totals = {x: x.total_num_steps for x in objects if isinstance(x, DummyScheduler)}
    for scheduler, total in totals.items():
        scheduler.total_num_steps = total and total * ring_size
    try:
        yield
    finally:
        for scheduler, total in totals.items():
            scheduler.total_num_steps = total
