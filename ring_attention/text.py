"""Reading text files, for scripts such as `finetune.py`."""

from ring_attention.training.text import read_texts

__all__ = ["read_texts"]
