"""Checkpoint files, for scripts such as `finetune.py`. For activations, see `checkpointing`."""

from ring_attention.training.checkpoint import check_writable, load, save
from ring_attention.training.run_folder import RunFolder

__all__ = ["RunFolder", "check_writable", "load", "save"]
