"""A step's tensors, in the head sizes and layouts that cuDNN's kernels take.

Their masks are planned with a read by the host, so a key mask cannot be one of them without a wait
in every call. It becomes one more column of Q and K instead, whose product sinks the score of a
masked key and adds 0 to any other. Both factors are powers of two and a masked key is otherwise 0,
so its score is scaled without rounding, and a tile of nothing else still has finite weights.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels.contract import Block, Saved, Settings

HOPPER, BLACKWELL = (9, 0), ((10, 0), (10, 3))
LARGEST_SIZE = 256
_MASK_FACTOR = {torch.bfloat16: 2.0**35, torch.float16: 2.0**15}
_LEAST_MASK_BIAS = 2.0**16  # How far a masked key's logit lies below zero, at least.
_NEGLIGIBLE = 2.0**-60


class Form(NamedTuple):
    """How the tensors of a step are given to cuDNN."""

    d: int
    dv: int
    mask_factor: float  # Or 0 without a key mask.
    # Q is multiplied by `shrink` and the scale divided by it, where the mask's bias would be small.
    shrink: float
    scale: float
    takes_dlse: bool

    @property
    def least_lse(self) -> float:
        """A query whose log-sum-exp lies below this has seen masked keys only."""
        return -(self.mask_factor**2) * self.scale / 2

    def queries(self, q: Tensor) -> Tensor:
        if not self.mask_factor:
            return fitted(q, self.d)
        wide, d = _padded(q, self.d), q.shape[3]
        if self.shrink != 1:
            wide.mul_(self.shrink)
        wide[..., d].fill_(self.mask_factor)
        return wide

    def keys(self, block: Block) -> tuple[Tensor, Tensor]:
        if block.key_mask is None:
            return fitted(block.k, self.d), fitted(block.v, self.dv)
        wide, d = _padded(block.k, self.d), block.k.shape[3]
        wide[..., d].masked_fill_(~block.key_mask[..., None], -self.mask_factor)
        return wide, fitted(block.v, self.dv)

    def saved(self, saved: Saved) -> Saved:
        dlse = None if saved.dlse is None else _dense(saved.dlse)
        if dlse is None or self.takes_dlse:
            out, dout = fitted(saved.out, self.dv), fitted(saved.dout, self.dv)
        else:
            out, dout = _padded(saved.out, self.dv), _padded(saved.dout, self.dv)
            _fold_in(dlse, out, dout)
            dlse = None
        return Saved(self.queries(saved.q), out, _dense(saved.lse), dout, dlse)


def form_of(q: Tensor, block: Block, settings: Settings) -> Form:
    """`q` has only the heads that `block` serves."""
    grouped, masked = q.shape[2] > block.k.shape[2], block.key_mask is not None
    return _form(q.device, q.dtype, q.shape[3], block.v.shape[3], grouped, masked, settings.scale)


@functools.lru_cache(maxsize=64)
def _form(
    device: torch.device,
    dtype: torch.dtype,
    d: int,
    dv: int,
    grouped: bool,
    masked: bool,
    scale: float,
) -> Form:
    capability = torch.cuda.get_device_capability(device)
    d, dv = padded_sizes(d + masked, dv)
    if capability == HOPPER and grouped:  # Its backward kernel then needs equal sizes.
        d, dv = padded_sizes(max(d, dv), max(d, dv))
    factor, shrink = _MASK_FACTOR[dtype] * masked, 1.0
    if masked:
        shrink = min(1.0, 2.0 ** math.floor(math.log2(factor**2 * scale / _LEAST_MASK_BIAS)))
    takes_dlse = capability == HOPPER or d < LARGEST_SIZE
    return Form(d, dv, factor, shrink, scale / shrink, takes_dlse)


def padded_sizes(d: int, dv: int) -> tuple[int, int]:
    """The smallest head sizes of cuDNN's that hold these."""
    if max(d, dv) <= 128:
        return -(-d // 8) * 8, -(-dv // 8) * 8
    return (192, 128) if d <= 192 and dv <= 128 else (LARGEST_SIZE, LARGEST_SIZE)


def fits(x: Tensor, size: int) -> bool:
    """Whether cuDNN can read or write `x` in place, as heads of `size`."""
    alignment = 128 if size == LARGEST_SIZE else 16
    *outer, inner = x.stride()
    # A stride of 0 would be compiled into a kernel of its own.
    rows_fit = all(stride and stride * x.itemsize % alignment == 0 for stride in outer)
    return x.shape[3] == size and inner == 1 and rows_fit and x.data_ptr() % alignment == 0


def fitted(x: Tensor, size: int) -> Tensor:
    return x if fits(x, size) else _padded(x, size)


def _padded(x: Tensor, size: int) -> Tensor:
    wide, own = x.new_empty(*x.shape[:3], size), x.shape[3]
    wide[..., :own] = x
    if own < size:
        wide[..., own:].zero_()
    return wide


def _dense(x: Tensor) -> Tensor:
    """`contiguous` would leave any stride to a last dimension of size one."""
    return x if x.is_contiguous() and x.stride(2) == 1 else x.new_empty(x.shape).copy_(x)


def _fold_in(dlse: Tensor, out: Tensor, dout: Tensor) -> None:
    """Change two columns of `out` and `dout`, so that a backward pass needs no `dlse`.

    The output is only read for `delta = sum(dout * out) - dlse`. The second column takes what the
    first loses to rounding. Where `dout` is 0, a negligible number replaces it, which takes
    bfloat16's range.
    """
    owed = -dlse.mT
    least = (owed.abs() * _NEGLIGIBLE).to(dout.dtype)
    for column in range(2):
        entry, factor = out[..., column], dout[..., column]
        factor.copy_(factor.where(factor.abs() >= least, least))
        product = entry.float() * factor + owed
        entry.copy_((product / factor).where(factor != 0, entry))
        owed = product - entry.float() * factor
