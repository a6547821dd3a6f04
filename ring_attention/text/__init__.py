"""Text to train on: `read_texts` gives files as strings, and `Corpus` as rows of tokens."""

from ring_attention.text.corpus import Corpus
from ring_attention.text.end_to_end import EndToEndCorpus
from ring_attention.text.files import read_texts

__all__ = ["Corpus", "EndToEndCorpus", "read_texts"]
