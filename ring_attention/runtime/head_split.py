"""`head_split`: trading tokens for heads among neighbouring ranks, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ring_attention.transport import Transport
from ring_kernels.band import Band, key_ranges


class Tokens:
    """The tokens of one group of ranks, which form a band only when sorted by position."""

    def __init__(self, positions: Sequence[Tensor]) -> None:
        self.counts = [len(held) for held in positions]
        order = torch.cat(list(positions)).argsort()
        # Held as a band for the sake of its tables: uploaded once, with no synchronisation.
        self._orders = Band(torch.stack([order, order.argsort()])[None], len(order))

    def sort(self, pieces: Sequence[Tensor]) -> Tensor:
        """The members' `pieces`, each `(batch, its tokens, ...)`, joined in order of position."""
        order = self._orders.table(pieces[0].device, key_ranges)[0, 0]
        return torch.cat(list(pieces), dim=1).index_select(1, order)

    def unsort(self, x: Tensor) -> Sequence[Tensor]:
        """The inverse of `sort`."""
        order = self._orders.table(x.device, key_ranges)[0, 1]
        return x.index_select(1, order).split(self.counts, dim=1)


class HeadSplit:
    """A group of ranks, each of which takes a share of the heads for all the group's tokens.

    Both directions trade several tensors `(batch, tokens, heads, ...)` in one exchange: first those
    with a row for each query, then those with a row for each key.
    """

    def __init__(self, transport: Transport, members: range, queries: Tokens, keys: Tokens) -> None:
        self._transport, self._members = transport, members
        self._queries, self._keys = queries, keys
        self._index = members.index(transport.rank)
        self.size = len(members)

    def own_heads(self, x: Tensor) -> Tensor:
        """This rank's share of `x`, which is `(heads,)`."""
        return x.chunk(self.size)[self._index]

    def to_heads(self, by_query: Sequence[Tensor], by_key: Sequence[Tensor]) -> list[Tensor]:
        """From this rank's tokens and all heads, to the group's tokens and this rank's heads."""
        sides = self._sides(by_query, by_key)
        pieces = [x.tensor_split(self.size, dim=2) for x, _ in sides]
        arrived = self._trade(pieces, [tokens.counts for _, tokens in sides])
        return [tokens.sort(parts) for (_, tokens), parts in zip(sides, arrived, strict=True)]

    def to_tokens(self, by_query: Sequence[Tensor], by_key: Sequence[Tensor]) -> list[Tensor]:
        """The inverse of `to_heads`."""
        sides = self._sides(by_query, by_key)
        pieces = [tokens.unsort(x) for x, tokens in sides]
        counts = [[tokens.counts[self._index]] * self.size for _, tokens in sides]
        return [torch.cat(parts, dim=2) for parts in self._trade(pieces, counts)]

    def _sides(
        self, by_query: Sequence[Tensor], by_key: Sequence[Tensor]
    ) -> list[tuple[Tensor, Tokens]]:
        return [(x, self._queries) for x in by_query] + [(x, self._keys) for x in by_key]

    def _trade(
        self, pieces: Sequence[Sequence[Tensor]], counts: Sequence[Sequence[int]]
    ) -> list[list[Tensor]]:
        """Send `pieces[t][m]` to member `m`, who sends `counts[t][m]` tokens in return."""
        sends, receives, arrived = [], [], []
        for outgoing, tokens in zip(pieces, counts, strict=True):
            own = outgoing[self._index]
            parts = list(outgoing)
            for member, peer in enumerate(self._members):
                if member != self._index:
                    parts[member] = own.new_empty((len(own), tokens[member], *own.shape[2:]))
                    sends.append((peer, outgoing[member]))
                    receives.append((peer, parts[member]))
            arrived.append(parts)
        self._transport.exchange(sends, receives)()
        return arrived
