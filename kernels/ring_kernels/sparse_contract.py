"""What the backends of sparse attention do: select keys, and attend to a selection.

A module does one of the two, and `sparse_choice` lists it. As in `contract`, it knows nothing of
rings, tensors are `(batch, tokens, heads, size)` with any strides and no empty dimension, and
"fp32" means fp64 for fp64 input. It never waits for the device, and holds nothing of the size
queries x keys. A call has all the keys of its queries, so nothing is carried between calls.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ring_kernels.band import Band
from ring_kernels.contract import Partial, Saved, Settings

NONE = -1  # The index of no key.


class Scoring(NamedTuple):
    """How keys are ranked. A key's score is the sum of `weight * relu(q . k)` over heads."""

    top_k: int
    relu: bool = True  # If not, the product counts as it is.
    block: int = 1  # So many keys are ranked as one, by the largest score that the query sees.
    per_head: bool = False  # Whether each head of Q selects by itself, in place of the sum.


class SelectFeatures(NamedTuple):
    """What a call asks of a `Selector`."""

    dtype: torch.dtype
    d: int
    heads: int
    kv_heads: int
    scoring: Scoring
    weighted: bool = False
    key_mask: bool = False


class Candidates(NamedTuple):
    """An indexer's keys, and which of them each query may select."""

    k: Tensor  # Head `h` of Q reads head `h // (heads // kv_heads)`.
    key_mask: Tensor | None  # Bool `(batch, keys)`, any strides. K is 0 where it is false.
    band: Band  # On the host, or in decoding on the device.
    # For blocks of several keys: contiguous int32 `(batch or 1, queries)` on K's device. Block `t`
    # of a query begins at row `origin + t * block`. An origin may be negative, and is never past
    # the query's first key. Neighbours in one document usually share theirs.
    origins: Tensor | None = None


class Chosen(NamedTuple):
    """Each query's best keys. Both are contiguous `(batch, queries, 1 or heads, top_k)`."""

    # Int32 rows of K, or numbers `t` of blocks. They ascend, and `NONE` fills the end of a query
    # that sees too few.
    indices: Tensor
    scores: Tensor  # Their fp32 scores. Anything may stand beside `NONE`.


class Selector(Protocol):
    """A module with these members."""

    def unsupported_reason(self, device: torch.device, features: SelectFeatures) -> str | None:
        """As for `contract.Backend`."""

    def trial_key(self, device: torch.device, features: SelectFeatures) -> str | None:
        """As for `contract.Backend`."""

    def select(
        self, q: Tensor, weights: Tensor | None, keys: Candidates, scoring: Scoring
    ) -> Chosen:
        """The `top_k` keys or blocks with the highest scores, among those that each query sees.

        `weights` is fp32 `(batch, queries, heads)` of either sign, and `None` stands for ones.
        Products are summed in fp32. The earlier key wins a tie, and -0.0 ties with 0.0. Where
        scores are not finite, any of the visible keys may be chosen, each at most once.
        """


class SparseFeatures(NamedTuple):
    """What a call asks of a `SparseBackend`."""

    dtype: torch.dtype
    d: int
    dv: int
    group: int  # The query heads of each K/V head.
    block: int = 1
    latent: bool = False  # Whether V is the first `dv` columns of K.
    softcap: bool = False
    key_mask: bool = False  # Only with blocks of several keys.
    deterministic: bool = False


class Selected(NamedTuple):
    """Keys and values, and which of them each query sees.

    The caller has applied the band and removed repeats. So every row that is named lies in K, and
    no query names one twice for the same head.
    """

    k: Tensor
    v: Tensor  # For a latent, the view `k[..., :dv]`.
    # Contiguous int32 `(batch, queries, 1 or kv_heads, count)`: the first row of each block, which
    # lies on no fixed grid. `NONE` may stand anywhere. The others usually ascend.
    indices: Tensor
    block: int = 1
    # Only for blocks of several keys, like `indices`: how many rows each has, from 1 to `block`, or
    # 0 beside `NONE`. Most are whole.
    lengths: Tensor | None = None
    # Only for blocks of several keys, since a single key that is masked has become `NONE`.
    key_mask: Tensor | None = None  # Bool `(batch, keys)`. K and V are 0 where it is false.
    latent: bool = False


class Sums(NamedTuple):
    """The fp32 dK and dV that a backward pass adds to. Both are contiguous."""

    dk: Tensor
    dv: Tensor | None  # `None` for a latent, whose dV is added to the first columns of `dk`.


class QueryGradients(NamedTuple):
    """What a backward pass gives for its queries."""

    dq: Tensor  # Contiguous, in the input's dtype.
    delta: Tensor  # `sum(dout * out, -1) - dlse`, fp32 `(batch, heads, queries)`.


class SparseBackend(Protocol):
    """A module with these members.

    Of `Settings`, dropout is never set, and `keys_per_query` counts the rows from a query's first
    visible key to its last, among which its selection lies.
    """

    def unsupported_reason(self, device: torch.device, features: SparseFeatures) -> str | None:
        """As for `contract.Backend`."""

    def trial_key(self, device: torch.device, features: SparseFeatures) -> str | None:
        """As for `contract.Backend`."""

    def output_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which the output is kept for the backward pass."""

    def forward(
        self, q: Tensor, keys: Selected, settings: Settings, sinks: Tensor | None
    ) -> Partial:
        """Attention over the selected keys, in new tensors.

        `sinks` is contiguous fp32 `(heads,)`: one more logit in each row, with no value. It may be
        `-inf`. A row with neither keys nor a sink gives 0 and `-inf`.
        """

    def backward(
        self, saved: Saved, keys: Selected, settings: Settings, sums: Sums
    ) -> QueryGradients:
        """Add these queries' dK and dV to `sums`. All of `saved` may have any strides.

        The queries may come in several runs. A backend may sort or invert the selection in
        tensors of its own, and leaves `keys` as they are.
        """
