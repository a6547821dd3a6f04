"""The softmax of a chunk of logits: its labels' scores, and in the logits' place their gradient."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.contract import accumulator_dtype

# PyTorch's softmax needs a few fp32 copies, so it takes a chunk in pieces.
_PIECES = 8


class TokenScores(NamedTuple):
    """What a model made of each token. All are 0, or false, where a token has no label.

    Only `log_probs` and `entropy` are differentiable. All come after any temperature.
    """

    log_probs: Tensor  # Of the label.
    entropy: Tensor  # Of the distribution from which the label is predicted, in nats.
    mean_logits: Tensor  # Over the vocabulary.
    log_sum_sq_probs: Tensor  # `log(sum(p ** 2))`
    is_top1: Tensor  # Whether the label is the logits' `argmax`.

    @classmethod
    def from_columns(cls, columns: Tensor) -> "TokenScores":
        """Within the library they are one tensor, whose last dimension has the fields in order."""
        log_probs, entropy, mean, squares, is_top1 = (x.clone() for x in columns.unbind(-1))
        return cls(log_probs, entropy, mean.detach(), squares.detach(), is_top1 != 0)


class Softmax(NamedTuple):
    """The softmax of `scale * x`, or with a cap of `softcap * tanh(scale * x / softcap)`."""

    scale: float
    softcap: float | None
    statistics: bool  # Whether to find all of `TokenScores`, or the log-probabilities alone.

    @property
    def columns(self) -> int:
        return len(TokenScores._fields) if self.statistics else 1

    def at(self, temperature: float) -> "Softmax":
        """The same, with the finished logits divided by `temperature`."""
        softcap = None if self.softcap is None else self.softcap / temperature
        return self._replace(scale=self.scale / temperature, softcap=softcap)


def score_chunk(
    logits: Tensor,
    labels: Tensor,
    softmax: Softmax,
    chunk_size: int,
    upstream: Tensor | None,
) -> Tensor:
    """The `(tokens, columns)` scores of `(tokens, vocabulary)` logits, which it overwrites.

    With `upstream`, the scores' gradient, it leaves minus their own gradient in the logits.
    """
    found = logits.new_empty(len(logits), softmax.columns, dtype=accumulator_dtype(logits.dtype))
    size = math.ceil(chunk_size / _PIECES)
    for start in range(0, len(logits), size):
        piece = slice(start, start + size)
        factors = None if upstream is None else upstream[piece]
        found[piece] = _score_piece(logits[piece], labels[piece], softmax, factors)
    return found


def scores_of(logits: Tensor, log_probs: Tensor, labels: Tensor, statistics: bool) -> Tensor:
    """The `(tokens, columns)` scores of finished logits, in a way that autograd can follow."""
    found = log_probs.gather(1, labels[:, None])
    if not statistics:
        return found
    probs = log_probs.exp()
    # A logit of minus infinity adds nothing, where the product would be NaN.
    entropy = -(probs * log_probs.masked_fill(probs == 0, 0)).sum(1)
    with torch.no_grad():
        mean, squares = logits.mean(1), probs.square().sum(1).log()
        is_top1 = (logits.argmax(1) == labels).to(found.dtype)
    return torch.stack([found[:, 0], entropy, mean, squares, is_top1], 1)


def _score_piece(
    logits: Tensor, labels: Tensor, softmax: Softmax, upstream: Tensor | None
) -> Tensor:
    scale, softcap = softmax.scale, softmax.softcap
    wide, tanh = logits.to(accumulator_dtype(logits.dtype)), None
    if softcap is not None:
        tanh = wide.mul_(scale / softcap).tanh_()
        wide = tanh * softcap
    elif scale != 1:
        wide = wide.mul_(scale)
    log_probs = wide.log_softmax(1)
    found = scores_of(wide, log_probs, labels, softmax.statistics)
    del wide
    if upstream is None:
        return found

    # Minus a log-probability's gradient is the probabilities, less one at the label, and minus the
    # entropy's is `p * (log p + entropy)`. Their sum is rounded only once.
    factors, of_entropy = scale * upstream, None
    if softmax.statistics:
        probs = log_probs.exp()
        of_entropy = (log_probs + found[:, 1:2]).masked_fill_(probs == 0, 0).mul_(probs)
        del probs
    gradient = log_probs.exp_().scatter_(1, labels[:, None], found[:, :1].expm1())
    if of_entropy is None and tanh is None:
        torch.mul(gradient, factors, out=logits)
        return found
    gradient.mul_(factors[:, :1])
    if of_entropy is not None:
        gradient.addcmul_(of_entropy, factors[:, 1:2])
    if tanh is not None:
        gradient.addcmul_(gradient, tanh.square_(), value=-1)
    logits.copy_(gradient)
    return found
