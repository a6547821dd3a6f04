"""cuDNN's kernels for DeepSeek's sparse attention, as a contender of `bench_sparse.py`.

They come with `nvidia-cudnn-frontend`, and take one sequence.
"""

import math

import torch
from torch import Tensor

from ring_kernels.contract import Partial, Saved, Settings
from ring_kernels.sparse_contract import (
    Candidates,
    Chosen,
    QueryGradients,
    Scoring,
    Selected,
    Sums,
)
from support.sparse_cases import Case, Selecting


def contender(case: Case, device: torch.device) -> "CudnnKernels | None":
    """The kernels, for the cases whose speeds are held to theirs."""
    return CudnnKernels(case, device) if case.over_cudnn else None


class CudnnKernels:
    """Only what the benchmark calls, with nothing timed that a user of cuDNN could leave out."""

    def __init__(self, case: Case, device: torch.device) -> None:
        from cudnn import DSA

        self._dsa = DSA
        heads = case.features.heads if isinstance(case, Selecting) else case.features.group
        self._no_sinks = torch.full((heads,), -math.inf, device=device)
        self._ends = torch.arange(case.keys - case.queries, case.keys, device=device).int() + 1
        self._first_position = self._ends[:1] - 1
        self._sums: Sums | None = None

    def forward(self, q: Tensor, keys: Selected, settings: Settings, sinks: None) -> Partial:
        found = self._dsa.sparse_attention_forward_wrapper(
            q[0], keys.k[0, :, 0], keys.indices[0, :, 0], softmax_scale=settings.scale
        )
        return Partial(found["out"][None], found["lse"].T[None])

    def backward(
        self, saved: Saved, keys: Selected, settings: Settings, sums: Sums
    ) -> QueryGradients:
        """cuDNN returns a rounded dK. Only the first call, which is checked, adds it to `sums`."""
        found = self._dsa.sparse_attention_backward_wrapper(
            saved.q[0],
            keys.k[0, :, 0],
            saved.out[0],
            saved.dout[0],
            saved.lse[0].T,
            self._no_sinks,
            keys.indices[0, :, 0],
            softmax_scale=settings.scale,
        )
        if sums is not self._sums:
            self._sums = sums
            sums.dk[0, :, 0] += found["dkv"]
        return QueryGradients(found["dq"][None], delta=saved.lse.new_empty(0))

    def select(self, q: Tensor, weights: Tensor, keys: Candidates, scoring: Scoring) -> Chosen:
        """Its quickest form, in which ties fall as they may and the indices have no order."""
        scores = self._dsa.indexer_forward_wrapper(
            q, keys.k, weights, ratio=1, q_causal_offsets=self._first_position
        )["scores"]
        found = self._dsa.indexer_top_k_wrapper(
            scores[0], self._ends, scoring.top_k, return_val=False
        )
        return Chosen(found["indices"][None, :, None], scores=scores.new_empty(0))
