"""Comparing the floats of a ring's batches, token by token.

A fingerprint has only a sample of them. That would miss batches that differ in a few tokens, as two
answers to one long prompt do. So the ring's first rank sends a number for each token to the others.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ring_attention.hf.batch.reading import Sequences
from ring_attention.hf.media.entries import SIGNALS
from ring_attention.ring import Ring

_ROUNDING = 1 / 3  # Numbers may differ by their dtype's epsilon to this power, as in a fingerprint.
_MOST_FOR_MEDIA = 2**16  # About so many numbers stand for a video, however long it is.


def float_entries(wholes: Sequence[Sequences]) -> Iterator[tuple[str, Tensor]]:
    """The batches' tensors of floats, by name. A fingerprint hashes those of 8 bits whole."""
    for whole in wholes:
        for name, x in sorted((whole.tokens | whole.rest).items()):
            is_plain = type(x) in (Tensor, torch.nn.Parameter)
            if is_plain and x.is_floating_point() and x.itemsize > 1 and x.numel():
                yield name, x.detach()


def differing_floats(wholes: Sequence[Sequences], ranks: Ring, operation: str) -> str | None:
    """The name of an entry that is not the first rank's, to rounding. All `ranks` call this."""
    own = [(name, _numbers(name, x), x.dtype) for name, x in float_entries(wholes)]
    sent = [] if ranks.rank else [numbers.tobytes().hex() for _, numbers, _ in own]
    firsts = ranks.gather(sent, operation)[0]
    # Other entries or shapes than the first rank's are for the fingerprints to find.
    for (name, ours, dtype), first in zip(own, firsts, strict=False):
        theirs = np.frombuffer(bytes.fromhex(first), np.float32)
        if len(ours) == len(theirs) and not _are_close(ours, theirs, dtype):
            return name
    return None


def _numbers(name: str, x: Tensor) -> np.ndarray:
    """`x`, with one number in place of each token's vector, and of each run of pixels or sound."""
    if name in SIGNALS:
        run = -(-x.numel() // _MOST_FOR_MEDIA)
        runs, rest = x.flatten().tensor_split([x.numel() // run * run])
        if run > 1:
            return np.concatenate([_numbers("", runs.view(1, -1, run)), _numbers("", rest)])
    elif x.dim() > 2:
        # A plain sum would be the same for all vectors that are normalised.
        x = x @ torch.arange(x.shape[-1], device=x.device).cos().to(x.dtype)
    return x.flatten().to("cpu", torch.float32).numpy()


def _are_close(ours: np.ndarray, theirs: np.ndarray, dtype: torch.dtype) -> bool:
    slack = torch.finfo(dtype).eps ** _ROUNDING
    typical = np.abs(theirs[np.isfinite(theirs)]).sum(dtype=np.float64) / len(theirs)
    return np.allclose(ours, theirs, rtol=slack, atol=slack * typical, equal_nan=True)
