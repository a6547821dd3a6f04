"""`head_split`, known as Ulysses: neighbouring ranks trade tokens for heads around each pass.

A large call runs as two chunks of heads, so that the second arrives while the first computes, and
the first leaves while the second computes. No SMs are left spare for that. A trade is posted ahead
of the sorting that precedes a kernel, so NCCL has its SMs first, and the kernel's remaining blocks
join in when it ends. Those blocks would also keep out a second trade, so more chunks hide no more.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ring_attention.runtime.trades import Field, Tokens
from ring_attention.runtime.workspace import KeyGradients, Keys
from ring_attention.transport.check.agreement import Wait, no_wait
from ring_kernels.contract import Partial, Saved

# The bytes of a rank's q from which a second chunk saves more than it costs the host.
CHUNKED_BYTES = 32 * 2**20

# The last argument of each is the chunk's first head among all of the call's.
RunForward = Callable[[Tensor, Keys, Tensor | None, int], Partial]
RunBackward = Callable[[Saved, Keys, torch.dtype, int], tuple[Tensor, KeyGradients]]


class Chunk(NamedTuple):
    """Some of a member's query heads, and the K/V heads that they read."""

    heads: range
    kv_heads: range


def choose_chunks(heads: int, kv_heads: int, q_bytes: int, in_ring: bool) -> list[Chunk]:
    """Equal chunks of a member's heads. `in_ring` is whether K and V travel on between groups."""
    if q_bytes >= CHUNKED_BYTES:
        if kv_heads % 2 == 0:
            return list(map(Chunk, _halves(heads), _halves(kv_heads)))
        if kv_heads == 1 and heads % 2 == 0 and not in_ring:  # Both chunks read that one head.
            return [Chunk(half, range(1)) for half in _halves(heads)]
    return [Chunk(range(heads), range(kv_heads))]


def _halves(count: int) -> list[range]:
    return [range(count // 2), range(count // 2, count)]


class HeadSplit:
    """A group of ranks, each of which takes a share of the heads for all the group's tokens."""

    def __init__(
        self, members: range, rank: int, queries: Tokens, keys: Tokens, chunks: Sequence[Chunk]
    ) -> None:
        self._size, self._index = len(members), members.index(rank)
        self._queries, self._keys, self._chunks = queries, keys, chunks
        self._shared_keys = len(chunks) > 1 and chunks[0].kv_heads == chunks[1].kv_heads

    def forward(
        self,
        run: RunForward,
        q: Tensor,
        own: Keys,
        sinks: Tensor | None,
        result: Partial,
        await_check: Wait,
    ) -> None:
        """Fill `result`, for this rank's tokens, from `run` on each chunk."""
        sinks = None if sinks is None else sinks.chunk(self._size)[self._index]
        by_query, returning = (result.out, _tokens_first(result.lse)), []
        for chunk, (queries,), keys in self._arrivals([q], own, await_check):
            logits = None if sinks is None else sinks[chunk.heads.start : chunk.heads.stop]
            out, lse = run(queries, keys, logits, self._first_head(chunk))
            fields = [Field(x, chunk.heads) for x in by_query]
            returning.append(self._queries.to_tokens([out, _tokens_first(lse)], fields))
        for wait in returning:
            wait()

    def backward(
        self, run: RunBackward, saved: Saved, delta: Tensor, own: Keys, await_check: Wait
    ) -> tuple[Tensor, KeyGradients]:
        """dQ, dK and dV of this rank's tokens, from `run` on each chunk."""
        dq, dk, dv = (x.new_empty(x.shape) for x in (saved.q, own.k, own.v))
        # The backward pass reads the output only for delta, so delta travels in its place: with an
        # output of zero, it is minus the gradient of the log-sum-exp.
        statistics = torch.stack([saved.lse, -delta], dim=3).transpose(1, 2)
        dtype = saved.lse.dtype if self._shared_keys else own.k.dtype
        returning, earlier = list[Wait](), None
        arrivals = self._arrivals([saved.q, saved.dout, statistics], own, await_check)
        for chunk, (q, dout, statistics), keys in arrivals:
            lse, dlse = statistics.permute(3, 0, 2, 1).contiguous()
            zero = saved.out.new_zeros(dout.shape)
            own_heads = Saved(q, zero, lse, dout, dlse)
            found, gradients = run(own_heads, keys, dtype, self._first_head(chunk))
            by_key: Sequence[Tensor] = gradients
            if self._shared_keys and earlier is None:
                earlier, by_key = gradients, []
            elif earlier is not None:
                by_key = [a.add_(b).to(dk.dtype) for a, b in zip(earlier, gradients, strict=True)]
            fields = [Field(x, chunk.kv_heads) for x in (dk, dv) if by_key]
            if self._keys is self._queries or not by_key:
                fields = [Field(dq, chunk.heads), *fields]
                returning.append(self._queries.to_tokens([found, *by_key], fields))
            else:
                returning.append(self._queries.to_tokens([found], [Field(dq, chunk.heads)]))
                returning.append(self._keys.to_tokens(by_key, fields))
        for wait in returning:
            wait()
        return dq, KeyGradients(dk, dv)

    def _first_head(self, chunk: Chunk) -> int:
        return self._index * self._chunks[-1].heads.stop + chunk.heads.start

    def _arrivals(
        self, by_query: Sequence[Tensor], own: Keys, await_check: Wait
    ) -> Iterator[tuple[Chunk, list[Tensor], Keys]]:
        """Post the trades of all chunks, and give each chunk's tensors in turn."""
        pending: list[list[Callable[[], list[Tensor]]]] = []
        for index, chunk in enumerate(self._chunks):
            query_fields = [Field(x, chunk.heads) for x in by_query]
            key_fields = [] if index and self._shared_keys else self._key_fields(own, chunk)
            trades = [(self._queries, query_fields), (self._keys, key_fields)]
            if self._keys is self._queries or not key_fields:
                trades = [(self._queries, query_fields + key_fields)]
            pending.append([])
            for tokens, fields in trades:
                pending[-1].append(tokens.to_heads(fields, await_check))
                await_check = no_wait

        for chunk in self._chunks:
            arrived = [x for finish in pending.pop(0) for x in finish()]
            if by_key := arrived[len(by_query) :]:
                k, v, *mask = by_key
                keys = Keys(k, v, mask[0][:, :, 0, 0] if mask else None)
            yield chunk, arrived[: len(by_query)], keys

    def _key_fields(self, own: Keys, chunk: Chunk) -> list[Field]:
        fields = [Field(own.k, chunk.kv_heads), Field(own.v, chunk.kv_heads)]
        if own.mask is not None:  # It travels as one head for each member.
            fields.append(Field(own.mask[:, :, None, None].expand(-1, -1, self._size, 1), range(1)))
        return fields


def _tokens_first(lse: Tensor) -> Tensor:
    """`(batch, heads, tokens)` as a field, `(batch, tokens, heads, 1)`."""
    return lse.mT[..., None]
