"""Reading text files and records, for scripts such as `finetune.py`."""

from ring_attention.training.corpus import Corpus
from ring_attention.training.text import read_texts

__all__ = ["Corpus", "read_texts"]
