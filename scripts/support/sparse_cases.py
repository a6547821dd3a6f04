"""The cases of `bench_sparse.py`: their shapes, their inputs, and their errors against float64."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ring_kernels import sparse_reference
from ring_kernels.band import Band
from ring_kernels.contract import Saved, Settings
from ring_kernels.sparse_contract import (
    NONE,
    Candidates,
    Scoring,
    Selected,
    SelectFeatures,
    Selector,
    SparseBackend,
    SparseFeatures,
    Sums,
)

_SAMPLES = 12  # The queries that are checked.
_DRAWS = 2**27  # The most random numbers that are held at once.


class Prepared(NamedTuple):
    """A case on some kernels."""

    passes: dict[str, Callable[[], object]]
    error: float  # The largest relative error of its results.


def _positions(queries: int, keys: int, last: bool) -> Tensor:
    """Queries that are spread evenly have the work of one rank of a causal ring."""
    if last:
        return torch.arange(keys - queries, keys)
    return torch.arange(1, queries + 1) * keys // queries - 1


def _sampled(queries: int) -> list[int]:
    return sorted(set(torch.linspace(0, queries - 1, _SAMPLES).int().tolist()))


def _error(x: Tensor, exact: Tensor) -> float:
    return float(((x - exact).norm() / exact.norm()).nan_to_num(math.inf))


class AttentionInputs(NamedTuple):
    q: Tensor
    keys: Selected
    dout: Tensor


class Attending(NamedTuple):
    """Causal attention. Each query selects its own block, and others uniformly at random."""

    features: SparseFeatures
    kv_heads: int
    top_k: int  # The blocks of each query.
    keys: int
    queries: int
    per_head: bool = False
    speedup: float | None = None  # The target: the dense kernels' time over ours.
    last: bool = False  # Whether the queries are the sequence's last, and not spread over it.
    overlap: float = 0.0  # From 0 to 1: how much of a block's luck is the same for all queries.
    over_cudnn: tuple[float, ...] = ()  # The target of each pass: cuDNN's time over ours.

    def inputs(self, device: torch.device) -> AttentionInputs:
        features, block = self.features, self.features.block
        draw = functools.partial(torch.randn, dtype=features.dtype, device=device)
        heads, sizes = self.kv_heads * features.group, (features.d, features.dv)
        q, dout = (draw(1, self.queries, heads, size) for size in sizes)
        k, v = (draw(1, self.keys, self.kv_heads, size) for size in sizes)
        positions = _positions(self.queries, self.keys, self.last).to(device)[:, None, None]
        selecting, numbers = (
            self.kv_heads**self.per_head,
            torch.arange(self.keys // block).to(device),
        )
        firsts, common = [], torch.rand(len(numbers), device=device)
        for own in (positions // block).split(max(1, _DRAWS // (selecting * len(numbers)))):
            luck = torch.rand(len(own), selecting, len(numbers), device=device)
            luck.lerp_(common, self.overlap)
            luck.masked_fill_(numbers > own, -1).masked_fill_(numbers == own, 2)
            firsts.append(luck.topk(self.top_k).indices.sort().values.int() * block)
        indices = torch.cat(firsts)[None]
        lengths = (positions.int() + 1 - indices).clamp(0, block)
        keys = Selected(
            k,
            k[..., : features.dv] if features.latent else v,
            indices.masked_fill(lengths == 0, NONE),
            block,
            lengths if block > 1 else None,
            latent=features.latent,
        )
        return AttentionInputs(q, keys, dout)

    def flops(self, inputs: AttentionInputs) -> dict[str, float]:
        """Those of the selected pairs."""
        keys, d, dv = inputs.keys, self.features.d, self.features.dv
        selected = int((keys.indices >= 0 if keys.lengths is None else keys.lengths).sum())
        pairs = selected * inputs.q.shape[2] / keys.indices.shape[2]
        return {"forward": 2 * pairs * (d + dv), "backward": 2 * pairs * (3 * d + 2 * dv)}

    def prepare(self, kernels: SparseBackend, inputs: AttentionInputs) -> Prepared:
        """For the check, dO is zero but for the sampled queries, so dK and dV are theirs alone."""
        (q, keys, dout), rows = inputs, _sampled(self.queries)
        settings = Settings(self.features.d**-0.5, deterministic=self.features.deterministic)
        forward = functools.partial(kernels.forward, q, keys, settings, None)
        out, lse = forward()
        sampled = torch.zeros_like(dout)
        sampled[:, rows] = dout[:, rows]
        sums = self._zeros(keys, lse)
        dq = kernels.backward(Saved(q, out, lse, sampled, None), keys, settings, sums).dq

        few = keys._replace(
            k=keys.k.double(),
            v=keys.v.double(),
            indices=keys.indices[:, rows],
            lengths=None if keys.lengths is None else keys.lengths[:, rows],
        )
        exact = sparse_reference.forward(q[:, rows].double(), few, settings, None)
        saved = Saved(q[:, rows].double(), *exact, dout[:, rows].double(), None)
        exact_sums = self._zeros(keys, exact.lse)
        exact_dq = sparse_reference.backward(saved, few, settings, exact_sums).dq
        errors = [_error(out[:, rows], exact.out), _error(dq[:, rows], exact_dq)]
        errors.append(_error(sums.dk, exact_sums.dk))
        if sums.dv is not None and exact_sums.dv is not None:
            errors.append(_error(sums.dv, exact_sums.dv))
        backward = functools.partial(
            kernels.backward, Saved(q, out, lse, dout, None), keys, settings, sums
        )
        return Prepared({"forward": forward, "backward": backward}, max(errors))

    def _zeros(self, keys: Selected, like: Tensor) -> Sums:
        dv = None if keys.latent else like.new_zeros(keys.v.shape)
        return Sums(like.new_zeros(keys.k.shape), dv)


class IndexInputs(NamedTuple):
    q: Tensor
    weights: Tensor | None
    keys: Candidates


class Selecting(NamedTuple):
    """A causal indexer with one head of K."""

    features: SelectFeatures
    keys: int
    queries: int
    last: bool = False  # These two are as in `Attending`.
    over_cudnn: tuple[float, ...] = ()

    def inputs(self, device: torch.device) -> IndexInputs:
        features, ends = self.features, _positions(self.queries, self.keys, self.last).int() + 1
        draw = functools.partial(torch.randn, dtype=features.dtype, device=device)
        q, k = draw(1, self.queries, features.heads, features.d), draw(1, self.keys, 1, features.d)
        weights = torch.randn(q.shape[:3], device=device) if features.weighted else None
        starts = torch.zeros_like(ends)
        band = Band(torch.stack([starts, ends])[None], self.keys)
        origins = starts[None].to(device) if features.scoring.block > 1 else None
        return IndexInputs(q, weights, Candidates(k, None, band, origins))

    def flops(self, inputs: IndexInputs) -> dict[str, float]:
        pairs = int(inputs.keys.band.ranges[0, 1].sum())
        return {"selection": 2 * pairs * self.features.heads * self.features.d}

    def prepare(self, kernels: Selector, inputs: IndexInputs) -> Prepared:
        """Rounding may swap near ties, so the check compares the true scores of what is chosen."""
        (q, weights, keys), scoring = inputs, self.features.scoring
        select = functools.partial(kernels.select, *inputs, scoring)
        indices, k = select().indices, keys.k[0, :, 0].double()
        found, exact, distinct = [], [], True
        for row in _sampled(self.queries):
            scores = q[0, row].double() @ k[: keys.band.ranges[0, 1, row]].T
            scores = scores.relu() if scoring.relu else scores
            scores = scores if weights is None else scores * weights[0, row, :, None]
            scores = scores if scoring.per_head else scores.sum(0, keepdim=True)
            scores = torch.max_pool1d(scores, scoring.block, ceil_mode=True)
            count = min(scoring.top_k, scores.shape[1])
            chosen = indices[0, row, :, :count].long()
            true = scores.gather(1, chosen.clamp(0, scores.shape[1] - 1))
            found.append(true.sort(descending=True).values)
            exact.append(scores.topk(count).values)
            distinct &= bool((chosen.sort().values.diff() > 0).all())
        error = _error(torch.cat(found, 1), torch.cat(exact, 1)) if distinct else math.inf
        return Prepared({"selection": select}, error)


Case = Attending | Selecting

_BF16, _8K, _16K, _128K, _1M = torch.bfloat16, 2**13, 2**14, 2**17, 2**20
_FINE = SparseFeatures(_BF16, 256, 256, group=12, block=4)
_BLOCKS = SparseFeatures(_BF16, 128, 128, group=16, block=128)


def _latent(heads: int, d: int, dv: int, block: int = 1, deterministic: bool = False) -> Attending:
    features = SparseFeatures(_BF16, d, dv, heads, block, latent=True, deterministic=deterministic)
    return Attending(features, 1, 2048 // block, _128K, _8K)


def _indexer(heads: int, d: int, scoring: Scoring, keys: int, queries: int) -> Selecting:
    return Selecting(SelectFeatures(_BF16, d, heads, 1, scoring, scoring.relu), keys, queries)


def _beside_cudnn(heads: int, overlap: float, targets: tuple[float, float]) -> Attending:
    case = _latent(heads, 576, 512)
    return case._replace(queries=4096, last=True, overlap=overlap, over_cudnn=targets)


CASES: dict[str, Case] = {
    "fine-128k": Attending(_FINE, 2, 512, _128K, _128K, speedup=2.5),
    "fine-8k": Attending(_FINE, 2, 512, _8K, _8K, speedup=1 / 1.5),
    "blocks-128k": Attending(_BLOCKS, 4, 16, _128K, _128K, per_head=True, speedup=6),
    "blocks-8k": Attending(_BLOCKS, 4, 16, _8K, _8K, per_head=True, speedup=1 / 1.5),
    "blocks-deterministic": Attending(
        _BLOCKS._replace(deterministic=True), 4, 16, _128K, _16K, True
    ),
    "latent-128": _latent(128, 576, 512),
    "latent-64": _latent(64, 576, 512),
    "latent-64-deterministic": _latent(64, 576, 512, deterministic=True),
    "latent-512": _latent(64, 512, 512, block=16),
    "latent-160": _latent(32, 160, 128),
    "scattered-64": _beside_cudnn(64, 0, (1.1, 1.3)),
    "scattered-128": _beside_cudnn(128, 0, (1.1, 1.3)),
    "overlapping-64": _beside_cudnn(64, 0.97, (1, 1)),
    "overlapping-128": _beside_cudnn(128, 0.97, (1, 1)),
    "select-128k": _indexer(64, 128, Scoring(2048), _128K, _16K),
    "select-last": _indexer(64, 128, Scoring(2048), _128K, 4096)._replace(
        last=True, over_cudnn=(1.3,)
    ),
    "select-1m": _indexer(64, 128, Scoring(2048), _1M, _128K),
    "select-groups-1m": _indexer(4, 256, Scoring(512), _1M // 4, _128K),
    "select-blocks-1m": _indexer(4, 128, Scoring(16, False, 128, per_head=True), _1M, _128K),
}
