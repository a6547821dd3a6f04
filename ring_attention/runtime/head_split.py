"""`head_split`, known as Ulysses: neighbouring ranks exchange tokens for heads around each pass.

A large call runs as two halves of the heads, so that the second arrives while the first computes,
and the first leaves while the second computes. No SMs are left spare for that. An all-to-all is
posted ahead of the sorting that precedes a kernel, so NCCL has its SMs first, and the kernel's
remaining blocks join in when it ends.

Where the members cannot share the K/V heads out, each is repeated. The gradients of its copies are
rounded once, and summed in fp32.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.planning.schedule import HeadShare
from ring_attention.runtime.all_to_all import Field, Tokens
from ring_attention.runtime.workspace import Keys
from ring_attention.transport.check.agreement import Wait, no_wait
from ring_kernels.contract import Partial, Rows, Saved, Totals

# The last argument of each is the half's first head among all of the call's.
RunForward = Callable[[Tensor, Keys, Tensor | None, int], Partial]
RunBackward = Callable[[Saved, Keys, torch.dtype, int], tuple[Tensor, Rows]]


class _Half(NamedTuple):
    """Some of a member's query heads, or all, and the K/V heads that they read."""

    heads: range
    kv_heads: range


class HeadSplit:
    """A group of ranks, each of which takes a share of the heads for all the group's tokens."""

    def __init__(self, member: int, queries: Tokens, keys: Tokens, share: HeadShare) -> None:
        self.width, self._member = len(queries.members), member
        self.queries, self._keys = queries, keys
        self._shared_keys, self._copies = share.shares_keys, share.copies
        heads, kv_heads = share.load.heads, share.load.kv_heads
        self._halves = [
            _Half(
                range(index * heads, (index + 1) * heads),
                range(1) if share.shares_keys else range(index * kv_heads, (index + 1) * kv_heads),
            )
            for index in range(share.halves)
        ]

    def forward(
        self,
        run: RunForward,
        q: Tensor,
        own: Keys,
        sinks: Tensor | None,
        result: Partial,
        await_check: Wait,
    ) -> None:
        """Fill `result`, for this rank's tokens, from `run` on each half."""
        sinks = self._own_sinks(sinks)
        # Backends may differ between a GPU's ranks, and some keep a wider output than the others.
        output = (
            result.out if q.is_cpu or result.out.dtype == q.dtype else q.new_empty(result.out.shape)
        )
        by_query, returning = (output, _tokens_first(result.lse)), list[Wait]()
        for half, (queries,), keys in self._arrivals([q], self._repeated(own), await_check):
            logits = None if sinks is None else sinks[half.heads.start : half.heads.stop]
            out, lse = run(queries, keys, logits, self._first_head(half))
            fields = [Field(x, half.heads) for x in by_query]
            found = [out.to(output.dtype), _tokens_first(lse)]
            returning.append(self.queries.to_tokens(f"results {len(returning)}", found, fields))
        for wait in returning:
            wait()
        if output is not result.out:
            result.out.copy_(output)

    def backward(
        self, run: RunBackward, saved: Saved, delta: Tensor, own: Keys, await_check: Wait
    ) -> tuple[Tensor, Rows]:
        """dQ, dK and dV of this rank's tokens, from `run` on each half."""
        own = self._repeated(own)
        dq, dk, dv = (x.new_empty(x.shape) for x in (saved.q, own.k, own.v))
        # The backward pass reads the output only for delta, so delta travels in its place: with an
        # output of zero, it is minus the gradient of the log-sum-exp.
        dlse = torch.zeros_like(delta) if saved.dlse is None else saved.dlse
        statistics = torch.stack([saved.lse, -delta, dlse], dim=3).transpose(1, 2)
        sinks = self._own_sinks(saved.totals.sinks if saved.totals else None)
        dtype = saved.lse.dtype if self._shared_keys else own.k.dtype
        returning, earlier = list[Wait](), None
        arrivals = self._arrivals([saved.q, saved.dout, statistics], own, await_check)
        for half, (q, dout, statistics), keys in arrivals:
            lse, minus_delta, dlse = statistics.permute(3, 0, 2, 1).contiguous()
            zero = saved.out.new_zeros(dout.shape)
            logits = None if sinks is None else sinks[half.heads.start : half.heads.stop]
            own_heads = Saved(q, zero, lse, dout, minus_delta, Totals(dlse, logits))
            found, gradients = run(own_heads, keys, dtype, self._first_head(half))
            by_key: Sequence[Tensor] = gradients
            if self._shared_keys and earlier is None:
                earlier, by_key = gradients, []
            elif earlier is not None:
                by_key = [a.add_(b).to(dk.dtype) for a, b in zip(earlier, gradients, strict=True)]
            fields = [Field(x, half.kv_heads) for x in (dk, dv) if by_key]
            sides = [(self.queries, [found, *by_key], [Field(dq, half.heads), *fields])]
            if self._keys is not self.queries and by_key:
                sides = [
                    (self.queries, [found], [Field(dq, half.heads)]),
                    (self._keys, [*by_key], fields),
                ]
            for tokens, results, targets in sides:
                returning.append(tokens.to_tokens(f"results {len(returning)}", results, targets))
        for wait in returning:
            wait()
        if self._copies > 1:  # PyTorch sums 16-bit numbers in fp32.
            dk, dv = (x.unflatten(2, (-1, self._copies)).sum(3) for x in (dk, dv))
        return dq, Rows(dk, dv)

    def _own_sinks(self, sinks: Tensor | None) -> Tensor | None:
        return None if sinks is None else sinks.chunk(self.width)[self._member]

    def _repeated(self, own: Keys) -> Keys:
        if self._copies == 1:
            return own
        k, v = (x.repeat_interleave(self._copies, 2) for x in (own.k, own.v))
        return Keys(k, v, own.mask)

    def _first_head(self, half: _Half) -> int:
        return self._member * self._halves[-1].heads.stop + half.heads.start

    def _arrivals(
        self, by_query: Sequence[Tensor], own: Keys, await_check: Wait
    ) -> Iterator[tuple[_Half, list[Tensor], Keys]]:
        """Post the all-to-alls of all halves, and give each half's tensors in turn."""
        pending: list[list[Callable[[], list[Tensor]]]] = []
        for index, half in enumerate(self._halves):
            query_fields = [Field(x, half.heads) for x in by_query]
            key_fields = [] if index and self._shared_keys else self._key_fields(own, half)
            sides = [(self.queries, query_fields), (self._keys, key_fields)]
            if self._keys is self.queries or not key_fields:
                sides = [(self.queries, query_fields + key_fields)]
            pending.append([])
            for tokens, fields in sides:
                name = f"inputs {sum(map(len, pending))}"
                pending[-1].append(tokens.to_heads(name, fields, await_check))
                await_check = no_wait

        for half in self._halves:
            arrived = [x for finish in pending.pop(0) for x in finish()]
            if by_key := arrived[len(by_query) :]:
                k, v, *mask = by_key
                keys = Keys(k, v, mask[0][:, :, 0, 0] if mask else None)
            yield half, arrived[: len(by_query)], keys

    def _key_fields(self, own: Keys, half: _Half) -> list[Field]:
        fields = [Field(own.k, half.kv_heads), Field(own.v, half.kv_heads)]
        if own.mask is not None:  # It travels as one head for each member.
            fields.append(Field(own.mask[:, :, None, None].expand(-1, -1, self.width, 1), range(1)))
        return fields


def _tokens_first(lse: Tensor) -> Tensor:
    """`(batch, heads, tokens)` as a field, `(batch, tokens, heads, 1)`."""
    return lse.mT[..., None]
