"""The softmax of a head's logits in one kernel. `ring_attention/nn/softmax.py` specifies it.

A program takes one token. It reads that row of logits once for its sum, once more for any
statistics, and a last time to overwrite it with its gradient. Nothing wider is ever stored.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ring_kernels.triton.primitives import INF, finite, tanh

BLOCK = 4096  # The logits that a program holds at once.
_WARPS = 8


def score_rows(
    logits: Tensor,
    labels: Tensor,
    scale: float,
    softcap: float | None,
    upstream: Tensor | None,
    found: Tensor,
) -> None:
    """Write each row's scores to `found`, whose width says whether they include the statistics.

    With `upstream`, of the same shape, write minus the scores' gradient to `logits`.
    """
    with torch.cuda.device_of(logits):
        _score_row[(len(logits),)](
            logits,
            labels.contiguous(),
            None if upstream is None else upstream.contiguous(),
            found,
            logits.shape[1],
            float(scale),
            float(scale if softcap is None else scale / softcap),
            None if softcap is None else float(softcap),
            COLUMNS=found.shape[1],
            BLOCK=BLOCK,
            num_warps=_WARPS,
            # A scaled logit must be rounded, as the row's largest was, before that is subtracted.
            enable_fp_fusion=False,
        )


@triton.jit
def _finished(
    row: tl.tensor, words: tl.tensor, vocabulary: tl.tensor, factor: tl.tensor, softcap: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Scaled and capped logits, minus infinity past the row's end, and the cap's slope."""
    exists = words < vocabulary
    x = tl.load(row + words, exists, other=0.0).to(tl.float32) * factor
    slope = 1.0
    if softcap is not None:
        # The slope is `1 - tanh(x) ** 2`, which would cancel where the cap bites.
        decay = tl.exp(-2 * tl.abs(x))
        slope = 4 * decay / ((1 + decay) * (1 + decay))
        x = softcap * tanh(x, False)
    return tl.where(exists, x, -INF), slope


@triton.jit(do_not_specialize_on_alignment=["labels", "upstream", "found"])
def _score_row(
    logits: tl.tensor,
    labels: tl.tensor,
    upstream: tl.tensor,
    found: tl.tensor,
    vocabulary: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    softcap: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, label = logits + token * vocabulary, tl.load(labels + token).to(tl.int32)
    found += token * COLUMNS
    own, _own_slope = _finished(row, label, vocabulary, factor, softcap)

    # The other words have a sum of their own, since one less a likely label's share would cancel.
    largest, sums = own, tl.zeros([BLOCK], tl.float32)
    for first in tl.range(0, vocabulary, BLOCK):
        x, _slope = _finished(row, first + lanes, vocabulary, factor, softcap)
        before = largest
        largest = tl.maximum(largest, tl.max(x))
        terms = tl.where(first + lanes == label, 0.0, tl.exp(x - finite(largest)))
        sums = sums * tl.exp(before - finite(largest)) + terms
    others = tl.sum(sums)
    total = others + tl.exp(own - largest)
    log_total = tl.log(total)
    tl.store(found, own - largest - log_total)

    if COLUMNS > 1:
        entropies, means = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        squares, tops = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32) + vocabulary
        for first in tl.range(0, vocabulary, BLOCK):
            x, _slope = _finished(row, first + lanes, vocabulary, factor, softcap)
            log_probs = x - largest - log_total
            probs = tl.exp(log_probs)
            entropies -= probs * tl.where(probs == 0, 0.0, log_probs)
            means += tl.where(first + lanes < vocabulary, x, 0.0)
            squares += probs * probs
            tops = tl.where(x == largest, tl.minimum(tops, first + lanes), tops)
        entropy = tl.sum(entropies)
        tl.store(found + 1, entropy)
        tl.store(found + 2, tl.sum(means) / vocabulary)
        tl.store(found + 3, tl.log(tl.sum(squares)))
        tl.store(found + 4, (tl.min(tops) == label).to(tl.float32))

    if upstream is not None:
        of_label = tl.load(upstream + token * COLUMNS) * scale
        if COLUMNS > 1:
            of_entropy = tl.load(upstream + token * COLUMNS + 1) * scale
        at_label = -others / total
        tl.debug_barrier()  # Every thread has read the label's logit before one overwrites it.
        for first in tl.range(0, vocabulary, BLOCK):
            x, slope = _finished(row, first + lanes, vocabulary, factor, softcap)
            log_probs = x - largest - log_total
            probs = tl.exp(log_probs)
            gradient = tl.where(first + lanes == label, at_label, probs) * of_label
            if COLUMNS > 1:
                gradient += probs * tl.where(probs == 0, 0.0, log_probs + entropy) * of_entropy
            rounded = (gradient * slope).to(logits.dtype.element_ty)
            tl.store(row + first + lanes, rounded, first + lanes < vocabulary)
