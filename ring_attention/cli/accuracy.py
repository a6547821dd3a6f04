"""The errors of causal attention: on few tokens against float64, and on many against a plain ring.

Few tokens take the paths of small messages only, and float64 cannot reach a real length. There,
each way to move keys is compared with another, since they share no schedule and no buffer.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ring_attention.functional import attention
from ring_attention.ring import Ring

HEAD_SIZE, GROUP = 128, 4  # Each K/V head serves a group of query heads.
FEWEST_HEADS = 8
RESULTS = "out", "dq", "dk", "dv"


def draw(tokens: int, heads: int, dtype: torch.dtype, generator: torch.Generator) -> list[Tensor]:
    """Q, K, V and the output's gradient, on the device of `generator`."""
    shapes = [(1, tokens, x, HEAD_SIZE) for x in (heads, heads // GROUP, heads // GROUP, heads)]
    return [torch.randn(x, generator=generator, device=generator.device).to(dtype) for x in shapes]


def both_passes(inputs: Sequence[Tensor], ring: Ring | None, backend: str = "auto") -> list[Tensor]:
    """`RESULTS`, for what `draw` gives."""
    q, k, v = leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    out = attention(q, k, v, causal=True, ring=ring, backend=backend)
    return [out.detach(), *torch.autograd.grad(out, leaves, inputs[3])]


def errors_against_float64(
    length: int, ring: Ring | None, backend: str, device: torch.device, dtype: torch.dtype
) -> list[float]:
    whole, exact = _exact(length, dtype)
    own = [(x if ring is None else ring.shard(x)).to(device) for x in whole]
    found = both_passes(own, ring, backend)
    if ring is not None:
        found = [ring.unshard(x) for x in found]
    return [float(_error(x.cpu().double(), y)) for x, y in zip(found, exact, strict=True)]


@functools.cache
def _exact(length: int, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
    """Inputs, and their results by PyTorch's own attention."""
    whole = draw(length, FEWEST_HEADS, dtype, torch.Generator().manual_seed(0))
    wide = [x.double().requires_grad_() for x in whole[:3]]
    q, k, v = (x.transpose(1, 2) for x in wide)
    out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    return whole, [out.detach(), *torch.autograd.grad(out, wide, whole[3].double())]


class Baseline:
    """Two inputs of this rank, and their results on `ring`."""

    def __init__(self, ring: Ring, heads: int, device: torch.device, dtype: torch.dtype) -> None:
        generator = torch.Generator(device).manual_seed(ring.rank)
        self._inputs = [draw(len(ring.positions), heads, dtype, generator) for _ in range(2)]
        self._results = [both_passes(inputs, ring) for inputs in self._inputs]

    def difference(self, ring: Ring, rounds: int) -> float:
        """The largest of any result on `ring`, which has the same layout, in so many calls.

        The inputs take turns, and the host never waits. So a kernel that starts before its keys
        have arrived finds wrong ones, and not an equal copy from the call before.
        """
        errors = []
        for turn in range(rounds):
            found, expected = both_passes(self._inputs[turn % 2], ring), self._results[turn % 2]
            errors += [_error(x.float(), y.float()) for x, y in zip(found, expected, strict=True)]
        return float(torch.stack(errors).max())  # NaN counts as the largest.


def _error(x: Tensor, expected: Tensor) -> Tensor:
    return (x - expected).norm() / expected.norm()
