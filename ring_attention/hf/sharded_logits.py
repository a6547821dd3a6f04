"""Whole sequences' logits for a user's function, which stay on their ranks until it reduces them.

The function sees a `(batch, length, vocabulary)` tensor. An operation that treats each token by
itself runs on this rank's tokens, and the first narrow result is gathered. Any other operation
gathers the logits first, so every function gives what it would in one process.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ring_attention.hf.batch import IGNORE
from ring_attention.ring import Ring

_SHAPE = ("shape", "ndim", "size", "dim", "numel", "__len__")
_METADATA = (*_SHAPE, "dtype", "device", "requires_grad", "is_cuda", "is_nested")
_CASTS = ("float", "double", "half", "bfloat16")
_POINTWISE = (*_CASTS, "exp", "log", "neg", "add", "sub", "mul", "div", "__rsub__", "__truediv__")
_REDUCTIONS = ("argmax", "argmin", "max", "min", "amax", "amin", "sum", "mean", "logsumexp")
# For each function that works along one dimension, the place of `dim` among its arguments.
_DIM_AT = dict.fromkeys([*_REDUCTIONS, "softmax", "log_softmax", "gather"], 1) | {"topk": 2}


@dataclass
class _Values:
    """What a tensor shares with its slices."""

    ring: Ring
    length: int  # The batch's. Any later token is padding, up to the longest batch of all rings.
    padded: int
    own: Tensor  # This rank's tokens.
    padding: Tensor
    whole: Tensor | None = None

    def gather(self) -> Tensor:
        if self.whole is None:
            self.whole = self.ring.unshard(self.own)[:, : self.length]
            if self.padded > self.length:
                self.whole = torch.cat([self.whole, self.padding], 1)
        return self.whole

    def parts(self) -> tuple[Tensor, Tensor]:
        return self.own, self.padding


class ShardedLogits(Tensor):
    """It stands for a run of the tokens of `source`, and holds no values itself."""

    source: _Values
    tokens: range

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":  # A property.
            name = func.__self__.__name__
        if name in _METADATA:
            return super().__torch_function__(func, (cls,), args, kwargs)
        if (
            args
            and isinstance(args[0], cls)
            and args[0].source.whole is None
            and "out" not in kwargs
        ):
            found = _token_by_token(func, name, args, kwargs)
            if found is not None:
                return found
        return func(*_gathered(args, name), **_gathered(kwargs, name))

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Constructors such as `torch.tensor` come here alone."""
        return func(*_gathered(args, func.__name__), **_gathered(kwargs or {}, func.__name__))


def sharded_logits(own: Tensor, ring: Ring, length: int, padded: int) -> Tensor:
    """The first `length` tokens of the ring's logits, padded as `Trainer` does up to `padded`."""
    padding = own.new_full((), IGNORE).expand(len(own), padded - length, own.shape[2])
    return _standing_for(_Values(ring, length, padded, own, padding), range(padded))


def whole(x: Tensor) -> Tensor:
    """`x` as an ordinary tensor."""
    if not isinstance(x, ShardedLogits):
        return x
    return x.source.gather()[:, x.tokens.start : x.tokens.stop]


def _standing_for(source: _Values, tokens: range) -> ShardedLogits:
    rows, _, width = source.own.shape
    x = source.own.new_empty(()).expand(rows, len(tokens), width).as_subclass(ShardedLogits)
    x.source, x.tokens = source, tokens
    return x


def _token_by_token(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """The result of `func`, or `None` if that needs the logits whole."""
    x, *rest = args
    if name in ("contiguous", "detach"):
        return x
    if name == "__getitem__":
        return _indexed(x, *rest)
    if name in _DIM_AT:
        at, default = _DIM_AT[name], -1 if name == "topk" else None
        dim = args[at] if len(args) > at else kwargs.get("dim", default)
        if not (isinstance(dim, int) and dim in (-1, 2)):
            return None
    elif name not in _POINTWISE and not (name == "to" and rest and type(rest[0]) is torch.dtype):
        return None

    # Each argument, for this rank's tokens and for the padding.
    parts = [_parts(value, x, name) for value in (*args, *kwargs.values())]
    if any(pair is None for pair in parts):
        return None
    own, padding = (
        func(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        for values in zip(*parts, strict=True)
    )
    if isinstance(own, tuple):  # Values and indices.
        return type(own)([_result(x, *pair) for pair in zip(own, padding, strict=True)])
    return _result(x, own, padding)


def _parts(value: Any, x: ShardedLogits, name: str) -> Any:
    """An argument as that of this rank's tokens and that of the padding, or else `None`."""
    source = x.source
    if not isinstance(value, Tensor):
        return value, value
    if isinstance(value, ShardedLogits):
        is_alike = value.source.ring is source.ring and value.tokens == x.tokens
        return value.source.parts() if is_alike and value.source.whole is None else None
    if name != "gather" or value.dim() != 3 or value.shape[:2] != x.shape[:2]:
        return None
    index = value.new_zeros(len(value), max(source.padded, source.ring.seq_len), value.shape[2])
    index[:, x.tokens.start : x.tokens.stop] = value
    own = source.ring.shard(index[:, : source.ring.seq_len])
    return own, index[:, source.length : source.padded]


def _indexed(x: ShardedLogits, index: Any) -> Tensor | None:
    """A run of the tokens, or a list of the words."""
    match index:
        case (rows, slice(step=None) as tokens) if _is_all(rows):
            return _standing_for(x.source, x.tokens[tokens])
        case (rows, slice(step=None) as tokens, words) if _are_all([rows], 1) and _is_all(words):
            return _standing_for(x.source, x.tokens[tokens])
        case (*before, list() | Tensor() as words) if _are_all(before, 2):
            if torch.as_tensor(words).dim() == 1:
                return _result(x, *(part[..., words] for part in x.source.parts()))
    return None


def _is_all(index: Any) -> bool:
    return isinstance(index, slice) and index == slice(None)


def _are_all(indices: list[Any], count: int) -> bool:
    """Whether `indices` take the whole of the first `count` dimensions."""
    is_dots = len(indices) == 1 and indices[0] is ...
    return is_dots or (len(indices) == count and all(map(_is_all, indices)))


def _result(x: ShardedLogits, own: Tensor, padding: Tensor) -> Tensor:
    source = x.source
    if own is source.own:
        return x
    values = _Values(source.ring, source.length, source.padded, own, padding)
    if own.shape == source.own.shape:
        return _standing_for(values, x.tokens)
    return values.gather()[:, x.tokens.start : x.tokens.stop].contiguous()


def _gathered(x: Any, name: str) -> Any:
    """The arguments `x` of the function `name`, with ordinary tensors for sharded ones."""
    if type(x) in (list, tuple):
        return type(x)(_gathered(part, name) for part in x)
    if type(x) is dict:
        return {key: _gathered(part, name) for key, part in x.items()}
    if isinstance(x, ShardedLogits) and x.source.whole is None:
        warnings.warn(
            f"preprocess_logits_for_metrics applies {name.strip('_')} to the logits, so each rank "
            "gathers all of them. To save that memory, first reduce each token's logits, as "
            "logits.argmax(-1) does.",
            stacklevel=1,
        )
    return whole(x)
