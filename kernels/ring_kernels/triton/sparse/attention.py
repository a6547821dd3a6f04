"""A `SparseBackend`: which kernels a call takes.

The output comes from `by_query`, which walks where a query selects much of its band, and gathers
elsewhere. The backward pass has three forms, each of which takes a chunk of queries at a time:

- `inverted` sorts the queries by the tiles of keys that they touch. It suits blocks, and walks.
- `scattered` adds to each selected key's gradients in turn. It suits many heads on single keys.
- `kept` saves P and dS from the walk for dQ. It suits wide heads on few keys.
"""

from types import ModuleType

import torch
from torch import Tensor

from ring_kernels.contract import Partial, Saved, Settings
from ring_kernels.sparse_contract import QueryGradients, Selected, SparseFeatures, Sums
from ring_kernels.triton.sparse import inverted, kept, scattered, support
from ring_kernels.triton.sparse.by_query import attend
from ring_kernels.triton.sparse.chunks import chunks
from ring_kernels.triton.sparse.operands import view_of, with_contiguous_rows
from ring_kernels.triton.sparse.passes import Backward, Pass, part_of

_LONGEST_TAIL = 64  # Beyond the largest head size of the dense kernels.
# `inverted` reads a query's heads for each block, where `scattered` adds to each of its keys.
_HEADS_PER_ADDITION = 4

trial_key = support.trial_key


def unsupported_reason(device: torch.device, features: SparseFeatures) -> str | None:
    main = 1 << (features.d.bit_length() - 1)
    size = main if features.d - main <= _LONGEST_TAIL else features.d
    return support.unsupported_reason(device, features.dtype, max(size, features.dv))


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def forward(q: Tensor, keys: Selected, settings: Settings, sinks: Tensor | None) -> Partial:
    batch, n, heads, _ = q.shape
    out = q.new_empty(batch, n, heads, keys.v.shape[3])
    lse = q.new_empty(batch, heads, n, dtype=torch.float32)
    with torch.cuda.device(q.get_device()):
        work, q = Pass(q, keys, settings), with_contiguous_rows(q)
        tile = work.tiles.walk if work.walks else work.tiles.gather
        for chunk in chunks(batch, n, work.most_marked if work.walks else batch * n):
            own = part_of(work.keys, chunk)
            attend[work.grid(own, tile)](
                Q=view_of(q[chunk]),
                sinks=sinks,
                Out=view_of(out[chunk]),
                Lse=view_of(lse.mT[chunk]),
                **work.key_arguments(work.survey(own, tile), tile),
                **work.arguments(tile),
            )
    return Partial(out, lse)


def backward(saved: Saved, keys: Selected, settings: Settings, sums: Sums) -> QueryGradients:
    batch, n, _, _ = saved.q.shape
    with torch.cuda.device(saved.q.get_device()):
        work = Backward(saved, keys, settings, sums)
        form = _form(work)
        for chunk in chunks(batch, n, form.chunk_size(work)):
            work.find_statistics(chunk)
            form.differentiate(work, chunk)
    return QueryGradients(work.dq, work.statistics[..., 1].mT.contiguous())


def _form(work: Backward) -> ModuleType:
    if work.walks:
        return kept if kept.suits(work) else inverted
    few_heads = work.sizes.group <= _HEADS_PER_ADDITION * work.sizes.block
    return inverted if work.is_narrow and few_heads else scattered
