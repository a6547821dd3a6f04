"""The options of `Trainer` that `RingTrainer` refuses, whatever its kind."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer

from ring_attention.hf.accelerator import options as of_accelerator

# For each option, whether a trainer uses it.
REFUSED: dict[str, Callable[[Trainer], object]] = {
    "train_sampling_strategy='batch_rebalance'": lambda trainer: (
        trainer.args.train_sampling_strategy == "batch_rebalance"
    ),
    "dataloader_in_order=False": lambda trainer: not trainer.args.dataloader_in_order,
    "pipeline parallelism": lambda trainer: _as_loaded(trainer, "pp_size", 1) > 1,
    "enable_sequence_parallel": lambda trainer: _as_loaded(trainer, "enable_sequence_parallel"),
    "several GPUs in one process (start it with torchrun)": lambda trainer: trainer.args.n_gpu > 1,
}


def _as_loaded(trainer: Trainer, name: str, default: Any = None) -> Any:
    """An entry of the `DistributedConfig` with which transformers has loaded the model."""
    config = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    return getattr(config, name, None) or default


def refused_options(trainer: Trainer) -> list[str]:
    """Those that `trainer` or its accelerator uses."""
    own = [name for name, is_used in REFUSED.items() if is_used(trainer)]
    return own + of_accelerator.refused_options(trainer.accelerator)
