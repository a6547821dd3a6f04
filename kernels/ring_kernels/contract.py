"""What every backend does: one step, which folds one block of keys into fp32 accumulators.

Backends know bands and the key mask, and nothing of rings, layouts, causality or documents.
Tensors are `(batch, tokens, heads, size)` with any strides and no empty dimension. Query head `h`
reads K/V head `h // (heads // kv_heads)`. "fp32" means fp64 throughout for fp64 input.

Two modifiers depend on where a query `i` and a key `j` lie in the whole sequence:

- ALiBi adds `-slope * |i' - j|` to a score, after the scale and the softcap. The log-sum-exp
  includes it. The slopes get no gradient.
- Dropout zeroes each of the softmax's weights with probability `dropout`, and divides the others by
  `1 - dropout`. The log-sum-exp ignores it. Which weights go is a function of the seed, the batch
  row, the head, `i` and `j` alone, which `reference.dropout_keeps` defines for every backend.

For either, the caller names it in `Features` when it chooses a backend, and fills in the last four
fields of every `Block`, alike in the forward and the backward pass. Nothing else changes: carries,
`Saved` and `delta` mean what they do without them.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from ring_kernels.band import Band
from ring_kernels.tables import DeviceTable

# The modifiers that a call uses, by the names of `attention()`'s arguments.
Modifiers = tuple[Literal["dropout", "alibi_slopes"], ...]

CHUNK_ROWS = 128  # See `Settings.chunked`.


class Features(NamedTuple):
    """What a call asks of its kernels. With the device, it decides which backends can do it."""

    dtype: torch.dtype
    d: int
    dv: int
    softcap: bool = False
    key_mask: bool = False
    deterministic: bool = False
    modifiers: Modifiers = ()
    decoding: bool = False  # Whether each call has a new band, which may live on the GPU.

    @property
    def head_size(self) -> int:
        return max(self.d, self.dv)


class Settings(NamedTuple):
    """What stays the same for all steps of a call."""

    scale: float  # Positive, so that it keeps the order of scores.
    softcap: float | None = None
    bucket_size: int | None = None  # The reference backend's block length.
    dropout: float = 0.0  # From 0 to 1. If it is not 0, every block has a `seed` and `positions`.
    deterministic: bool = False  # Whether a rerun of the backward pass must give the same bits.
    # About how many keys the average query sees in all steps. It may guide the choice of kernels.
    keys_per_query: float = math.inf
    # Whether runs of `CHUNK_ROWS` queries may each see keys of their own, as in decoding. A tile
    # that spanned two would then pass the keys of both.
    chunked: bool = False

    def base_two_scales(self) -> tuple[float, float]:
        """`(a, b)`: a base-2 logit is `a * q.k`, or with a softcap `a * tanh(b * q.k)`."""
        if self.softcap is None:
            return self.scale / math.log(2), 0.0
        return self.softcap / math.log(2), self.scale / self.softcap

    def dropout_threshold(self) -> int:
        """A weight is kept if its random, signed 32-bit integer is at least this."""
        return min(round(self.dropout * 2**32), 2**32 - 1) - 2**31

    def dropout_gain(self) -> float:
        """The factor of a weight that is kept."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Positions(NamedTuple):
    """Where a step's queries and keys lie in their whole sequences, in any order.

    Wrap each host tensor of integers in a `DeviceTable` once, when planning, and keep it for as
    long as the band: a table uploads itself at its first use. Blocks may share tables.
    """

    queries: DeviceTable  # `(queries,)`: `i`. Only dropout reads it.
    keys: DeviceTable  # `(keys,)`: `j`, for each row of the block's K.
    # `(batch or 1, queries)`: `i'`, the query's place among the keys, which may be negative. It is
    # `i` plus the end of the document's keys, less the end of its queries. Only ALiBi reads it.
    aligned: DeviceTable


class Block(NamedTuple):
    """Keys and values, and which of them each query sees."""

    k: Tensor
    v: Tensor
    key_mask: Tensor | None  # Bool `(batch, keys)`, any strides. K and V are 0 where it is false.
    band: Band
    spare_sms: int = 0  # Multiprocessors that a persistent kernel leaves to transfers meanwhile.
    positions: Positions | None = None  # Needed for dropout and for ALiBi.
    # Dropout's seed: one int64 of any value, on K's device. The host never reads it, so a CUDA
    # graph follows what is written to it between replays.
    seed: Tensor | None = None
    # ALiBi's slopes, or `None` for no ALiBi: fp32 `(batch or 1, all of the call's query heads)` on
    # K's device, with any strides. They stay whole under a head split.
    alibi_slopes: Tensor | None = None
    first_head: int = 0  # Head `h` of Q is the call's query head `first_head + h`.
    # The heads of Q that these K/V heads serve, if not all. The step leaves the others alone.
    heads: range | None = None

    def of_heads(self, x: Tensor, dim: int = 2) -> Tensor:
        """The part of `x`, which has all heads of Q along `dim`, that this block serves."""
        return x if self.heads is None else x.narrow(dim, self.heads.start, len(self.heads))

    @property
    def first_served(self) -> int:
        """The call's query head that is the first to be served."""
        return self.first_head + (0 if self.heads is None else self.heads.start)


class Partial(NamedTuple):
    """Attention over the keys so far. A row that has seen none holds 0 and `-inf`."""

    out: Tensor  # Contiguous `(batch, queries, heads, dv)`, normalised.
    lse: Tensor  # Contiguous fp32 `(batch, heads, queries)`, a natural logarithm.


class Carry(NamedTuple):
    """The fp32 `Partial` that a step starts from. `None` stands for 0 and for `-inf`."""

    out: Tensor | None = None
    lse: Tensor | None = None


class Totals(NamedTuple):
    """What a row of dS sums to over all steps: `dlse + exp(sink - lse) * delta`, softcap aside.

    Rounding dS and an inexact delta miss that sum, and dQ gains the remainder times any offset that
    the keys share. A backend that knows the sum can take that off again.
    """

    dlse: Tensor | None = None  # The true one, even where `Saved.dlse` stands in for delta.
    sinks: Tensor | None = None  # Contiguous fp32 `(heads,)`, as the forward pass's carry had them.


class Saved(NamedTuple):
    """The queries' side of a backward pass: the final results, and their gradients."""

    q: Tensor
    out: Tensor
    lse: Tensor
    dout: Tensor
    dlse: Tensor | None
    totals: Totals | None = None  # Only if the pass's steps have all the keys that `lse` counts.


class Gradients(NamedTuple):
    """Where a backward step puts dK and dV.

    They have the shapes of the block's K and V, an innermost stride of 1, and any other strides.
    """

    dk: Tensor
    dv: Tensor
    add: bool  # Whether to add to what is there, in fp32 only. If not, every element is written.


class Rows(NamedTuple):
    """K and V, or dK and dV: `(batch, rows, heads, size)`, with any strides."""

    k: Tensor
    v: Tensor


class Backward(Protocol):
    """One backward pass, which keeps an fp32 dQ between its steps."""

    @property
    def delta(self) -> Tensor:
        """`sum(dout * out, -1) - dlse`, fp32 `(batch, heads, queries)`."""

    def step(
        self, block: Block, dtype: torch.dtype, last: bool, into: Gradients | None = None
    ) -> tuple[Tensor, Tensor]:
        """Add `block`'s share to dQ, and return its dK and dV in `dtype`.

        They are the tensors of `into`, or else new and contiguous. `dtype` is fp32 or the input's.
        `last` promises that no step follows on the block's heads. Two steps have the same heads, or
        none in common.
        """

    def finish(self) -> Tensor:
        """Contiguous dQ in the input's dtype, once every head has had a step marked `last`."""


class LoadFailure(str):
    """The unsupported reason of a backend that suits the call, but not this machine."""


class Backend(Protocol):
    """A module with these members."""

    def unsupported_reason(self, device: torch.device, features: Features) -> str | None:
        """Why this backend cannot do such a call, or `None` if it can."""

    def trial_key(self, device: torch.device, features: Features) -> str | None:
        """A name for the code of a call that it can do, or `None` if that is tested on such a GPU.

        Each name must pass a trial on each model of GPU, so it changes whenever the code does.
        """

    def output_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which the final output is kept for the backward pass."""

    def forward(
        self, q: Tensor, block: Block, settings: Settings, carry: Carry, result: Partial
    ) -> None:
        """Write `carry` merged with attention over `block` to `result`.

        `result.out` is fp32 or has the input's dtype. `carry.lse` is `result.lse` or `None`, and
        `carry.out` may be `result.out`.
        """

    @property
    def Backward(self) -> Callable[[Saved, Settings], Backward]: ...

    def sum_rows(self, source: Rows, target: Rows, table: DeviceTable, carry: Rows | None) -> None:
        """Write sums of rows of `source`, which has the input's dtype, to rows of `target`.

        Each column of `table` has a row of `target`, and then its rows of `source`, or -1 for none.
        They are summed in fp32, in that order, and the same row of an fp32 `carry` is added.
        `target` is fp32 or has the input's dtype. It may be `carry`, or other rows of `source`.
        """


def new_gradients(block: Block, dtype: torch.dtype) -> Gradients:
    """Contiguous, uninitialised tensors for `block`'s dK and dV."""
    dk = torch.empty_like(block.k, dtype=dtype, memory_format=torch.contiguous_format)
    dv = torch.empty_like(block.v, dtype=dtype, memory_format=torch.contiguous_format)
    return Gradients(dk, dv, add=False)


def deliver(dk: Tensor, dv: Tensor, into: Gradients) -> tuple[Tensor, Tensor]:
    """Put gradients that were summed elsewhere where `into` asks for them."""
    if into.add:
        return into.dk.add_(dk), into.dv.add_(dv)
    return into.dk.copy_(dk), into.dv.copy_(dv)


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums and statistics for input of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
