"""The softmax of a chunk of logits: its labels' scores, and in the logits' place their gradient.

On a GPU it is one Triton kernel. The PyTorch here specifies that kernel, and runs where it cannot.
"""

import functools
import math
import warnings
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
        # PyTorch 2.11 cannot take what `_replace` returns across a graph break.
        return Softmax(self.scale / temperature, softcap, self.statistics)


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
    if _suits_kernel(logits):
        form = _Form(softmax.softcap is not None, softmax.statistics, upstream is not None)
        if _passes_trial(logits.device, logits.dtype, logits.shape[1], form):
            return _score_in_kernel(logits, labels, softmax, upstream)
    found = logits.new_empty(len(logits), softmax.columns, dtype=accumulator_dtype(logits.dtype))
    size = math.ceil(chunk_size / _PIECES)
    for start in range(0, len(logits), size):
        piece = slice(start, start + size)
        factors = None if upstream is None else upstream[piece]
        found[piece] = _score_piece(logits[piece], labels[piece], softmax, factors)
    return found


class _Form(NamedTuple):
    """What the kernel is compiled for, beside the logits' dtype and the vocabulary."""

    is_capped: bool
    statistics: bool
    differentiates: bool


def _suits_kernel(logits: Tensor) -> bool:
    """A subclass, such as a fake tensor, may have no memory for a kernel to read."""
    is_plain = type(logits) is Tensor and logits.is_contiguous()
    return is_plain and logits.is_cuda and logits.dtype != torch.float64


def _score_in_kernel(
    logits: Tensor, labels: Tensor, softmax: Softmax, upstream: Tensor | None
) -> Tensor:
    from ring_kernels.triton.softmax_kernel import score_rows  # Triton may be missing.

    found = logits.new_empty(len(logits), softmax.columns, dtype=torch.float32)
    score_rows(logits, labels, softmax.scale, softmax.softcap, upstream, found)
    return found


@functools.cache
def _passes_trial(device: torch.device, dtype: torch.dtype, vocabulary: int, form: _Form) -> bool:
    """Whether this form of the kernel builds here, and gives PyTorch's results on a few tokens."""
    softmax = Softmax(0.7, 9.0 if form.is_capped else None, form.statistics)
    random = torch.Generator().manual_seed(0)

    def draw(columns: int) -> Tensor:
        return torch.randn(3, columns, generator=random, dtype=torch.float32, device="cpu")

    logits = (3 * draw(vocabulary)).to(device, dtype)
    labels = torch.tensor([0, vocabulary - 1, vocabulary // 2], device=device)
    upstream = draw(softmax.columns).to(device) if form.differentiates else None
    gradient, expected_gradient = logits.clone(), logits.clone()
    expected = _score_piece(expected_gradient, labels, softmax, upstream)
    try:
        found = _score_in_kernel(gradient, labels, softmax, upstream)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        if form.differentiates:
            slack = max(2 * torch.finfo(dtype).eps, 1e-4)
            torch.testing.assert_close(gradient, expected_gradient, rtol=slack, atol=1e-6)
    except Exception as error:  # Triton needs a C compiler too, and fails in many ways without.
        warnings.warn(
            "Log-probabilities use PyTorch's slower softmax, because the Triton kernel failed its "
            f"trial with {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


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
