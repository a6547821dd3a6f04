"""The options of `Trainer` that `RingTrainer` refuses, whatever its kind."""

from collections.abc import Callable

from transformers import Trainer

from ring_attention.hf.accelerator import options as of_accelerator

# For each option, whether a trainer uses it.
REFUSED: dict[str, Callable[[Trainer], object]] = {
    "train_sampling_strategy='batch_rebalance'": lambda trainer: (
        trainer.args.train_sampling_strategy == "batch_rebalance"
    ),
    "dataloader_in_order=False": lambda trainer: not trainer.args.dataloader_in_order,
    "tensor parallelism": lambda trainer: trainer.get_tp_size() > 1,
    "several GPUs in one process (start it with torchrun)": lambda trainer: trainer.args.n_gpu > 1,
}


def refused_options(trainer: Trainer) -> list[str]:
    """Those that `trainer` or its accelerator uses."""
    own = [name for name, is_used in REFUSED.items() if is_used(trainer)]
    return own + of_accelerator.refused_options(trainer.accelerator)
