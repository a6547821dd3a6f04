"""Sparse kernels against the float64 reference, on awkward inputs that the contract allows."""

import math
from typing import NamedTuple

import torch

from oracle import error
from ring_kernels import sparse_reference
from ring_kernels.band import Band
from ring_kernels.contract import Saved, Settings
from ring_kernels.sparse_contract import (
    NONE,
    Candidates,
    Scoring,
    Selected,
    SelectFeatures,
    SparseFeatures,
    Sums,
)

# A result that is right to its dtype's rounding lies well below these relative errors.
TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 1e-5}


class Attending(NamedTuple):
    features: SparseFeatures
    kv_heads: int
    n: int
    blocks: int  # Of K.
    count: int
    per_head: bool = False
    batch: int = 2

    def inputs(self, device):
        """Q, the keys, the sinks, dO and the log-sum-exp's gradient."""
        features, generator = self.features, torch.Generator().manual_seed(0)
        heads, m = self.kv_heads * features.group, (self.blocks + 1) * features.block

        def draw(*shape):
            """The batch's stride is below the tokens', as in a ring's workspace."""
            x = torch.randn(shape[0], self.batch, *shape[1:], generator=generator)
            return x.to(device, features.dtype).transpose(0, 1)

        q, dout = (draw(self.n, heads, size) for size in (features.d, features.dv))
        k, v = (draw(m, self.kv_heads, size) for size in (features.d, features.dv))
        kept = None
        if features.key_mask:
            kept = (torch.rand(m, self.batch, generator=generator) > 0.2).to(device).T
            k[~kept], v[~kept] = 0, 0
        indices, lengths = (x.to(device) for x in self._selection(generator))
        keys = Selected(
            k,
            k[..., : features.dv] if features.latent else v,
            indices,
            features.block,
            lengths if features.block > 1 else None,
            kept,
            features.latent,
        )
        sinks = torch.randn(heads, generator=generator).to(device) + 2
        sinks[::2] = -math.inf
        return q, keys, sinks, dout, draw(self.n, heads).float().mT

    def _selection(self, generator):
        """Off the grid, with holes and short blocks. Query 1 has none, and 2's are unsorted."""
        block, shape = self.features.block, (self.batch, self.n, self.kv_heads**self.per_head)
        order = torch.rand(*shape, self.blocks, generator=generator)
        order[..., 0] = 0  # All queries select this one, as they do in trained models.
        drawn = order.topk(self.count, largest=False).indices
        numbers = drawn.sort().values
        numbers[:, 2] = drawn[:, 2]
        shifts = torch.randint(block, (*shape, 1), generator=generator)
        shifts[:, ::2] = 0
        luck = torch.rand(numbers.shape, generator=generator)
        short = torch.randint(1, block + 1, numbers.shape, generator=generator)
        unused = luck < 0.1
        unused[:, 1], unused[:, 3, :, self.count // 3 + 1 :] = True, True
        lengths = torch.where(luck > 0.8, short, block).masked_fill(unused, 0)
        return (numbers * block + shifts).masked_fill(unused, NONE).int(), lengths.int()

    def results(self, kernels, q, keys, sinks, dout, dlse):
        softcap = 3.0 if self.features.softcap else None
        settings = Settings(q.shape[3] ** -0.5, softcap, deterministic=self.features.deterministic)
        out, lse = kernels.forward(q, keys, settings, sinks)
        dk, dv = (lse.new_ones(x.shape) for x in (keys.k, keys.v))
        sums = Sums(dk, None if keys.latent else dv)
        dq, delta = kernels.backward(Saved(q, out, lse, dout, dlse), keys, settings, sums)
        found = {"out": out, "lse": lse, "dq": dq, "delta": delta, "dk": dk - 1}
        return found if keys.latent else found | {"dv": dv - 1}

    def exact(self, q, keys, *others):
        wide = keys._replace(k=keys.k.double(), v=keys.v.double())
        return self.results(sparse_reference, q.double(), wide, *(x.double() for x in others))

    def check(self, kernels, device):
        inputs = self.inputs(device)
        found, exact = self.results(kernels, *inputs), self.exact(*inputs)
        errors = {name: error(found[name], exact[name]) for name in exact}
        assert all(x < TOLERANCE[self.features.dtype] for x in errors.values()), errors
        if self.features.deterministic:
            again = self.results(kernels, *inputs)
            assert all(torch.equal(found[name], again[name]) for name in exact)


class Selecting(NamedTuple):
    features: SelectFeatures
    n: int
    m: int

    def inputs(self, device, whole=True):
        """Q, its weights and the keys. Two documents share row 0, and row 1 has a window.

        With `whole` numbers, every score is exact, and many tie.
        """
        features, generator = self.features, torch.Generator().manual_seed(0)

        def draw(*shape):
            x = torch.randn(2, *shape, generator=generator)
            return (x.round() if whole else x).to(device)

        q = draw(self.n, features.heads, features.d).to(features.dtype)
        k = draw(self.m, features.kv_heads, features.d).to(features.dtype)
        kept = None
        if features.key_mask:
            kept = draw(self.m) > -1
            kept[0, self.m // 2 : self.m * 3 // 4] = False
            k[~kept] = 0
        ends = torch.linspace(0, self.m, self.n).int()
        second = torch.where(ends > self.m // 7, self.m // 7, 0)
        starts = torch.stack([second, (ends - self.m * 3 // 4).clamp(min=0)])
        band = Band(torch.stack([starts, ends.expand(2, -1)], 1).int(), self.m)
        origins = torch.stack([second, torch.full_like(ends, -1)]).int().to(device)
        keys = Candidates(k, kept, band, origins if features.scoring.block > 1 else None)
        return q, draw(self.n, features.heads) if features.weighted else None, keys

    def check(self, kernels, device):
        q, weights, keys = self.inputs(device)
        found = kernels.select(q, weights, keys, self.features.scoring)
        wide = None if weights is None else weights.double()
        exact = sparse_reference.select(q.double(), wide, keys, self.features.scoring)
        assert torch.equal(found.indices, exact.indices)
        chosen = exact.indices >= 0
        assert torch.equal(found.scores[chosen].double(), exact.scores[chosen])

    def check_any_place(self, kernels, device):
        """A query's scores have the same bits among other queries, at another place in a tile."""
        q, weights, keys = self.inputs(device, whole=False)
        every = kernels.select(q, weights, keys, self.features.scoring)
        some = slice(1, None, 3)
        keys = keys._replace(
            band=Band(keys.band.ranges[..., some].contiguous(), self.m),
            origins=None if keys.origins is None else keys.origins[:, some].contiguous(),
        )
        weights = None if weights is None else weights[:, some]
        found = kernels.select(q[:, some], weights, keys, self.features.scoring)
        assert torch.equal(found.indices, every.indices[:, some])
        chosen = found.indices >= 0
        assert torch.equal(found.scores[chosen], every.scores[:, some][chosen])

    def check_not_finite(self, kernels, device):
        """Whatever is chosen is visible, and is chosen once."""
        q, weights, keys = self.inputs(device)
        scoring = self.features.scoring
        everything = scoring._replace(top_k=self.m // scoring.block + 2)
        visible = sparse_reference.select(q, weights, keys, everything).indices
        q[:, ::2], q[:, 1::4] = math.nan, -math.inf
        found = kernels.select(q, weights, keys, scoring).indices
        counts = (visible >= 0).sum(-1)
        assert torch.equal((found >= 0).sum(-1), counts.clamp(max=scoring.top_k))
        assert ((found[..., None] == visible[..., None, :]).any(-1) | (found < 0)).all()
        assert ((found[..., 1:] > found[..., :-1]) | (found[..., 1:] < 0)).all()


def selecting(dtype, d, heads, scoring: Scoring, n, m, kv_heads=1, **options):
    return Selecting(SelectFeatures(dtype, d, heads, kv_heads, scoring, **options), n, m)
