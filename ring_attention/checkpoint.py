"""Checkpoint files, for scripts such as `finetune.py`. For activations, see `checkpointing`."""

from ring_attention.training.checkpoint import check_writable, load, save

__all__ = ["check_writable", "load", "save"]
