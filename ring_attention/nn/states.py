"""`scan_by_state()`: a linear recurrence on a ring, whose ranks keep their tokens and pass states.

A run of tokens is scanned before the state that enters it is known. Its values get a column of
zeros for each row of the state, and its state starts as `[0 | I]`. By linearity the scan then
returns `[out | reads]` and `[added | kept]`, where an entering state `S` adds `reads @ S` to `out`,
and leaves as `added + kept @ S`. That last recurrence is over runs, and so is short.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ring_attention.nn.scans import Dealt, check_inputs, cut, joined, scan_dealt
from ring_attention.nn.shards import document_rows
from ring_attention.ring import Ring
from ring_kernels.contract import accumulator_dtype

Scan = Callable[..., tuple[Tensor, Tensor]]


class _RunResult(NamedTuple):
    """A run of tokens, scanned as if nothing came before it."""

    outs: list[Tensor]  # For each document of the run. Only the first sees the entering state.
    reads: Tensor  # `(batch, tokens of the first, heads, rows)`
    transition: Tensor  # `[added | kept]`: `(batch, heads, rows, width + rows)`


def scan_by_state(scan: Scan, inputs: Sequence[Tensor], ring: Ring, rows: int) -> Tensor:
    """This rank's shard of `scan` of each whole document. Differentiable.

    It sends a state for each run of consecutive tokens, where `scan_by_heads` sends all inputs, and
    it serves any number of heads. In return, the values that it scans are `rows` wider.

    Args:
        scan: It is called as `scan(state, *inputs)` on consecutive tokens, and returns a tensor of
            the first input's shape and the state after them. A state is `(batch, heads, rows,
            width)`, in fp32 or wider, and `None` stands for zeros. Both results must be linear in
            the state and the first input together, and treat each of their columns alike.
        inputs: This rank's shards. The first is `(batch, n, heads, width)`, and the others are
            `(batch, n, heads or a divisor, ...)`.
        ring: The tokens' ring, whose documents each start from an empty state. Any layout will do,
            but each run is a call of `scan`, so the striped one is slow.
        rows: The rows of a state. For the delta rule, that is the size of a key.

    Returns:
        A tensor of the first input's shape and dtype.
    """
    with ring.checked():
        check_inputs(inputs, ring)
        if inputs[0].dim() != 4:
            shape = tuple(inputs[0].shape)
            raise ValueError(f"inputs[0] has shape {shape}. Pass (batch, n, heads, width).")
        if not isinstance(rows, int) or rows < 1:
            raise ValueError(f"rows is {rows!r}. Pass the number of rows of a state, 1 or more.")
    batch, held = inputs[0].shape[:2]
    runs, documents = _runs_of(ring), document_rows(ring, batch)
    if not held:
        inputs = [torch.cat([x, x.new_zeros(batch, 1, *x.shape[2:])], 1) for x in inputs]

    results = []  # By row of `documents`, and then by run.
    by_row = (cut(x, [batch // len(documents)] * len(documents), 0) for x in inputs)
    for boundaries, *row in zip(documents, *by_row, strict=True):
        own = runs[ring.rank]
        pieces = zip(own, *(cut(x, list(map(len, own)), 1) for x in row), strict=True)
        results.append([_scan_run(scan, xs, run, boundaries, rows) for run, *xs in pieces])

    transitions = joined([torch.stack([r.transition for r in row], 1) for row in results], 0)
    entering = scan_dealt(_entering, [transitions], ring, _in_order(runs), "scan_by_state()")
    entering = entering[..., :-rows].to(inputs[0].dtype)
    outs = []
    for row, states in zip(results, entering.chunk(len(results)), strict=True):
        parts = []
        for ((first, *others), reads, _), state in zip(row, states.unbind(1), strict=True):
            parts += [first + torch.einsum("bnhr,bhrw->bnhw", reads, state), *others]
        outs.append(joined(parts, 1))
    out = joined(outs, 0).to(inputs[0].dtype)
    return out if held else out[:, :0]


def suits_states(ring: Ring) -> bool:
    """Whether ranks hold only a few runs each, so that passing states beats exchanging heads."""
    return ring.size > 1 and not ring.shards.interleaved


def _runs_of(ring: Ring) -> list[Sequence[range]]:
    """Each rank's runs. One without tokens gets a token past the end, to use `scan`'s weights."""
    held, end = map(ring.shards.runs_of, range(ring.size)), ring.seq_len
    return [runs or [range(end + rank, end + rank + 1)] for rank, runs in enumerate(held)]


def _in_order(runs: list[Sequence[range]]) -> Dealt:
    """The sequence whose elements are the runs. It is one document, since they end their own."""
    starts = sorted(run.start for own in runs for run in own)
    places = {start: index for index, start in enumerate(starts)}
    shards = [torch.tensor([places[run.start] for run in own], device="cpu") for own in runs]
    return Dealt(shards, list(map(len, runs)), ((0, len(starts)),))


def _scan_run(
    scan: Scan, inputs: Sequence[Tensor], run: range, boundaries: Sequence[int], rows: int
) -> _RunResult:
    inside = boundaries[bisect_right(boundaries, run.start) : bisect_left(boundaries, run.stop)]
    lengths = [b - a for a, b in pairwise([run.start, *inside, run.stop]) if b > a]
    (values, *others), *later = zip(*(cut(x, lengths, 1) for x in inputs), strict=True)
    batch, _, heads, width = values.shape
    exact = accumulator_dtype(values.dtype)
    start = F.pad(torch.eye(rows, dtype=exact, device=values.device), (width, 0))
    wide, transition = scan(start.repeat(batch, heads, 1, 1), F.pad(values, (0, rows)), *others)
    first, reads = wide.to(values.dtype).split([width, rows], 3)
    outs = [first]
    if later:
        results = [scan(None, *document) for document in later]
        outs += [out for out, _ in results]
        transition = F.pad(results[-1][1], (0, rows))  # Nothing of an earlier document is kept.
    if run.stop in boundaries:  # Nothing leaves, but the backward pass must still come this way.
        transition = transition.masked_fill(transition.new_ones((), dtype=torch.bool), 0)
    return _RunResult(outs, reads, transition.to(exact))


def _entering(heads: slice, transitions: Tensor) -> Tensor:
    """The state that enters each run, in the place of its `added`, and zeros after that."""
    batch, _, count, rows, wide = transitions.shape
    added, kept = transitions.transpose(0, 1).flatten(1, 2).split([wide - rows, rows], 3)
    states = [torch.zeros_like(added[0])]
    with torch.autocast(transitions.device.type, enabled=False):
        for run_added, run_kept in zip(added, kept, strict=True):
            states.append(torch.baddbmm(run_added, run_kept, states[-1]))
    entering = torch.stack(states)[:-1].unflatten(1, (batch, count)).transpose(0, 1)
    return F.pad(entering, (0, rows))
