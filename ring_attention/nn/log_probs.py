"""The log-probabilities of labels under a linear head, a chunk of logits at a time."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from ring_attention.nn.softmax import Softmax, TokenScores, score_chunk, scores_of
from ring_attention.torch_helpers import untraced
from ring_kernels.contract import accumulator_dtype

# Each chunk reads the whole weight and adds to its whole gradient, so chunks should be large.
_CHUNK_BYTES = 2**30


def token_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    statistics: bool = False,
    ignore_index: int = -100,
    reduction: Literal["none", "sum"] = "none",
    chunk_size: int | None = None,
) -> Any:
    """Each label's log-probability under `logits = scale * linear(hidden, weight, bias)`.

    It is differentiable, follows autocast, and never holds all the logits. It sends nothing: on a
    ring, pass this rank's tokens. Without any label, the gradients are zero and not `None`.

    Args:
        hidden: `(..., width)`.
        weight: `(vocabulary, width)`.
        labels: `(...)`, already shifted: see `next_token_labels`.
        bias: `(vocabulary,)`.
        scale: The logits' factor.
        softcap: Replace the scaled logits by `softcap * tanh(logits / softcap)`.
        temperature: Divide the logits by it, after any cap.
        statistics: Return `TokenScores`, which have the entropy too.
        ignore_index: The label of tokens that get 0, and whose logits are not computed.
        reduction: `"sum"` adds all the tokens up. That saves a quarter of the work, since the
            backward pass need not compute the logits again.
        chunk_size: The tokens in a chunk. The default makes 1 GiB of logits.

    Returns:
        A tensor like `labels`, or a scalar, in fp32 (fp64 for fp64 inputs). With `statistics`,
        `TokenScores` of tensors like `labels`.
    """
    _check_options(scale, softcap, reduction, chunk_size)
    check_scoring(temperature, statistics)
    if statistics and reduction != "none":
        raise ValueError("statistics are given for each token. Pass reduction='none'.")
    softmax = Softmax(scale, softcap, statistics).at(temperature)
    found = linear_scores(
        hidden, weight, bias, labels, softmax, ignore_index, reduction == "sum", chunk_size
    )
    return found if reduction == "sum" else as_asked(found)


def as_asked(columns: Tensor) -> Tensor | TokenScores:
    """What users get for `(..., columns)` scores."""
    return columns.squeeze(-1) if columns.shape[-1] == 1 else TokenScores.from_columns(columns)


def linear_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax,
    ignore_index: int = -100,
    summed: bool = False,
    chunk_size: int | None = None,
) -> Tensor:
    """`token_log_probs` as `(..., columns)`, or `summed` the sum of its one column."""
    if torch.is_autocast_enabled(hidden.device.type) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    _check_head(hidden, weight, bias)
    labelled = _labelled(hidden, labels, ignore_index)
    check_range(labelled.labels, len(weight))

    chunk_size = chunk_size or max(_CHUNK_BYTES // (len(weight) * weight.element_size()), 1)
    arguments = labelled.hidden, weight, bias, labelled.labels, _Options(softmax, chunk_size)
    # Gradients in fp16 need the loss scale, which only the backward pass knows.
    if summed and torch.is_grad_enabled() and weight.dtype != torch.float16:
        return _Summed.apply(*arguments)
    found = _PerToken.apply(*arguments)
    return found.sum() if summed else labelled.spread(found)


def log_probs_by_chunks(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    labels: Tensor,
    vocabulary: int,
    temperature: float,
    statistics: bool,
) -> Tensor:
    """`linear_scores` for any `head` from `(1, tokens, width)` to logits, through checkpoints."""
    labelled = _labelled(hidden, labels, -100)

    def chunk(states: Tensor, targets: Tensor) -> Tensor:
        logits = head(states[None])[0]
        check_range(targets, logits.shape[1])
        logits = logits.to(accumulator_dtype(logits.dtype))
        logits = logits if temperature == 1 else logits / temperature
        found = scores_of(logits, logits.log_softmax(1), targets.to(logits.device), statistics)
        return found.to(targets.device)

    size = max(_CHUNK_BYTES // ((16 if statistics else 8) * vocabulary), 1)
    chunks = zip(labelled.hidden.split(size), labelled.labels.split(size), strict=True)
    return labelled.spread(torch.cat([checkpoint(chunk, *c, use_reentrant=False) for c in chunks]))


class _Labelled(NamedTuple):
    """The tokens that have a label, in one row."""

    hidden: Tensor
    labels: Tensor
    places: Tensor
    shape: torch.Size  # Of all the labels.

    def spread(self, values: Tensor) -> Tensor:
        zeros = values.new_zeros(self.shape.numel(), values.shape[1])
        spread = zeros.index_copy(0, self.places, values).view(*self.shape, values.shape[1])
        return spread.clone()  # FSDP2 warns of a module that returns a view.


def _labelled(hidden: Tensor, labels: Tensor, ignore_index: int) -> _Labelled:
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"hidden and labels have shapes {tuple(hidden.shape)} and {tuple(labels.shape)}. Pass "
            "one label for each token: in a ring, shard the labels like the tokens."
        )
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise TypeError(f"labels has dtype {labels.dtype}. Pass token indices as integers.")
    flat = labels.flatten().to(hidden.device, torch.int64)
    places = (flat != ignore_index).nonzero()[:, 0]
    rows = hidden.reshape(len(flat), hidden.shape[-1])
    if len(places) < len(flat):
        rows, flat = rows.index_select(0, places), flat[places]
    return _Labelled(rows, flat, places, labels.shape)


class _Options(NamedTuple):
    softmax: Softmax
    chunk_size: int


class _PerToken(torch.autograd.Function):
    """The backward pass computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, options: _Options
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, labels)
        ctx.options = options
        return _sweep(hidden, weight, bias, labels, options, wanted=(False, False, False))[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        _, gradients = _sweep(hidden, weight, bias, labels, ctx.options, wanted, upstream)
        return *(None if x is None else x.to(weight.dtype) for x in gradients), None, None


class _Summed(torch.autograd.Function):
    """All tokens share one upstream gradient, so the forward pass can do all but multiply by it."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, options: _Options
    ) -> Tensor:
        wanted = ctx.needs_input_grad[:3]
        ones = hidden.new_ones(len(hidden), 1, dtype=accumulator_dtype(weight.dtype))
        upstream = ones if any(wanted) else None
        found, gradients = _sweep(hidden, weight, bias, labels, options, wanted, upstream)
        ctx.save_for_backward(*gradients)
        ctx.dtype = weight.dtype
        return found.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(x: Tensor) -> Tensor:
            # A factor with a dimension keeps its precision, where a scalar would be cast to `x`'s.
            return torch.mul(x, upstream[None], out=torch.empty_like(x, dtype=ctx.dtype))

        return *(None if x is None else scaled(x) for x in ctx.saved_tensors), None, None


@untraced
def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    options: _Options,
    wanted: Sequence[bool],
    upstream: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """The scores, and the `wanted` ones of the gradients of hidden, weight and bias."""
    wide = accumulator_dtype(weight.dtype)
    found = hidden.new_empty(len(hidden), options.softmax.columns, dtype=wide)
    d_hidden = hidden.new_empty(hidden.shape) if wanted[0] else None
    d_weight = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
    d_bias = weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None

    with torch.autocast(hidden.device.type, enabled=False):
        for first in range(0, len(hidden), options.chunk_size):
            chunk = slice(first, first + options.chunk_size)
            logits = torch.nn.functional.linear(hidden[chunk], weight, bias)
            factors = None if upstream is None else upstream[chunk]
            found[chunk] = score_chunk(
                logits, labels[chunk], options.softmax, options.chunk_size, factors
            )
            # The logits now hold the gradient of the negated scores.
            if d_hidden is not None:
                torch.mm(logits, weight, out=d_hidden[chunk]).neg_()
            if d_weight is not None:
                d_weight.sub_(logits.T @ hidden[chunk])
            if d_bias is not None:
                d_bias.sub_(logits.sum(0, dtype=wide))
            del logits  # Otherwise two chunks would be alive at once.
    return found, (d_hidden, d_weight, d_bias)


def _check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if isinstance(weight, DTensor):
        raise TypeError(
            "weight is a DTensor. Under FSDP2, call token_log_probs within the forward of the "
            "module that holds the head, where its weight is whole."
        )
    if weight.dim() != 2 or not len(weight) or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"hidden and weight have shapes {tuple(hidden.shape)} and {tuple(weight.shape)}. Pass "
            "(..., width) and (vocabulary, width)."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}. Pass ({len(weight)},).")
    dtypes = [x.dtype for x in (hidden, weight, bias) if x is not None]
    if len(set(dtypes)) > 1 or not weight.is_floating_point():
        raise TypeError(
            f"hidden and the head have dtypes {dtypes}. Pass one floating dtype, or use autocast."
        )


def _check_options(
    scale: float, softcap: float | None, reduction: str, chunk_size: int | None
) -> None:
    if isinstance(scale, Tensor) or isinstance(softcap, Tensor):
        raise TypeError("scale and softcap get no gradients. Pass them as floats, not as tensors.")
    if not math.isfinite(scale):
        raise ValueError(f"scale is {scale}. Pass a finite number.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}. Pass a positive, finite number, or None.")
    if reduction not in ("none", "sum"):
        raise ValueError(f"reduction is {reduction!r}. Pass 'none' or 'sum', and divide the sum.")
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"chunk_size is {chunk_size!r}. Pass a positive integer, or None.")


def check_scoring(temperature: Any, statistics: Any) -> None:
    """Refuse bad values of the keywords that all functions for log-probabilities share."""
    if not isinstance(temperature, Real):
        raise TypeError(f"temperature is a {type(temperature).__name__}. Pass a float.")
    if not 0 < float(temperature) < math.inf:
        raise ValueError(
            f"temperature is {temperature}. Pass a positive, finite number: 1.0 for tokens that "
            "were decoded greedily."
        )
    if not isinstance(statistics, bool):
        raise TypeError(f"statistics is {statistics!r}. Pass True for all of them, or False.")


def check_range(labels: Tensor, vocabulary: int) -> None:
    """Refuse a label that is no token, before a GPU's kernel would abort on it."""
    outside = labels[(labels < 0) | (labels >= vocabulary)]
    if len(outside):
        raise ValueError(
            f"A label is {int(outside[0])}, but the head has {vocabulary} tokens. Pass labels "
            f"from 0 to {vocabulary - 1}, or the one that is ignored."
        )
